import ast
from pathlib import Path

import numpy as np
import pytest

import packers
import qserve_awq
import qserve_core
from folder_edits import load_module, values
from qserve_core import QServeError, Registry, installed_plugins
from zoo_cases import model_path

WEIGHT = np.random.default_rng(0).standard_normal((40, 96), np.float32)


def test_zero_points_of_every_value_decode_exactly(tmp_path):
    tensors, want = packers.awq(WEIGHT)
    np.testing.assert_array_equal(values(load_module(tmp_path, tensors, WEIGHT.shape)), want)


@pytest.mark.parametrize("version", ["Marlin", "GEMV", "gemv_fast"])
def test_other_versions_are_refused_by_name(version, tmp_path):
    tensors = {"qweight": np.zeros((6, 80), np.int32), "scales": np.ones((3, 40), np.float16)}
    with pytest.raises(QServeError, match=version.lower()):
        load_module(tmp_path, tensors, WEIGHT.shape, {"quant_method": "awq", "version": version})


def test_without_the_plugin_the_method_is_named():
    registry = Registry()
    registry.plugins = {name: plugin for name, plugin in installed_plugins().plugins.items() if name != "awq"}
    with pytest.raises(QServeError, match=r"no installed plugin reads it.*quant_method is awq"):
        registry.detect(registry.open(model_path("awq-llama-4bit-g128")))


def test_the_example_is_short_and_uses_public_names():
    (file,) = Path(qserve_awq.__file__).parent.glob("*.py")
    source = file.read_text(encoding="utf-8")
    nodes = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Attribute)]
    assert len(source.splitlines()) <= 120
    assert {node.attr for node in nodes if getattr(node.value, "id", "") == "core"} <= set(qserve_core.__all__)
    assert not [node.attr for node in nodes if node.attr.startswith("_")]
