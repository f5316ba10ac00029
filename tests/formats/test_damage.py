"""Whatever is wrong with a module's tensors, the result is a weight or one line that names a tensor."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import packers
from folder_edits import copy_case, edit_tensors, load_module, pull, values
from qserve_core import CheckpointError
from qserve_kernels.columns import regular

WEIGHT = np.random.default_rng(0).standard_normal((32, 96), np.float32)
MODULES = [packers.gptq(WEIGHT, 3, act_order=True)[0], packers.exl2(WEIGHT)[0], packers.awq(WEIGHT)[0]]
CASES = {
    "gptq-llama-4bit-v2": ("qweight", "qzeros", "scales"),
    "exl2-llama-4.0bpw-h6": ("q_weight", "q_invperm", "q_groups", "q_scale", "q_scale_max"),
    "awq-llama-4bit-g128": ("qweight", "qzeros", "scales"),
    "fp16-llama-bf16": ("weight",),
}
MODULE = "model.layers.1.mlp.down_proj"
KEYS = ["bits", "group_size", "sym", "desc_act", "dynamic", "meta", "quantizer", "format", "extra_config"]
SETTINGS = st.recursive(
    st.sampled_from([None, True, 0, -1, 32, 1e99, "", "gptq_v2", ["gptqmodel:3"]]),
    lambda inner: st.dictionaries(st.sampled_from(KEYS), inner),
    max_leaves=5,
)


@st.composite
def damaged(draw):
    tensors = dict(draw(st.sampled_from(MODULES)))
    for name in draw(st.lists(st.sampled_from(sorted(tensors)), min_size=1, max_size=2, unique=True)):
        array, how = tensors.pop(name).copy(), draw(st.sampled_from(["drop", "shape", "dtype", "value"]))
        if how == "shape":
            sizes = st.sampled_from([0, 1, 2, 3, 4, 6, 9, 12, 32, 96])
            tensors[name] = np.resize(array, draw(st.lists(sizes, min_size=1, max_size=3)))
        elif how == "dtype":
            tensors[name] = array.astype(draw(st.sampled_from(["int8", "int16", "int64", "float32", "uint8", "bool"])))
        elif how == "value":
            array.flat[draw(st.integers(0, array.size - 1))] = draw(st.sampled_from([-1, 0, 1, 2, 5, 8, 95, 32767]))
            tensors[name] = array
    return tensors


@settings(derandomize=True, deadline=None, max_examples=400)
@given(damaged(), SETTINGS)
def test_fuzzed_modules(tensors, config):
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, np.errstate(all="ignore"):
        try:
            method = load_module(Path(folder), tensors, WEIGHT.shape, config)
            direct, rearranged = values(method), values(regular(method.packed()))
        except CheckpointError:
            return
    assert direct.shape == WEIGHT.shape
    np.testing.assert_array_equal(direct, rearranged)


@pytest.mark.parametrize("damage", ["missing", "misshapen"])
@pytest.mark.parametrize(("case", "suffix"), [(case, suffix) for case in CASES for suffix in CASES[case]])
def test_a_missing_or_misshapen_tensor_is_named(case, suffix, damage, tmp_path):
    folder, name = copy_case(case, tmp_path), f"{MODULE}.{suffix}"
    with edit_tensors(folder) as tensors:
        array = tensors.pop(name)
        tensors |= {name: array[..., :-1]} if damage == "misshapen" else {}
    with pytest.raises(CheckpointError, match=name):
        pull(folder)


@pytest.mark.parametrize("case", CASES)
def test_an_unknown_tensor_is_named(case, tmp_path):
    folder = copy_case(case, tmp_path)
    with edit_tensors(folder) as tensors:
        tensors[f"{MODULE}.lora\n\x1b[2J"] = np.ones(4, np.float16)
    with pytest.raises(CheckpointError) as error:
        pull(folder)
    assert rf"{MODULE}.lora\n\x1b[2J is not part of this architecture" in str(error.value)
