"""Copying and changing Hugging Face folders."""

import json
import shutil
from contextlib import contextmanager

import numpy as np
from safetensors.numpy import load_file, save_file

from qserve.model.spec import build_spec
from qserve.model.weights import pull_weights
from qserve.source import open_source
from zoo_cases import model_path


def copy_case(case, tmp_path):
    folder = shutil.copytree(model_path(case), tmp_path / case, copy_function=shutil.copyfile)
    folder.chmod(0o755)
    return folder


@contextmanager
def edit_json(path):
    content = json.loads(path.read_text(encoding="utf-8"))
    yield content
    path.write_text(json.dumps(content), encoding="utf-8")


@contextmanager
def edit_tensors(folder):
    (path,) = folder.glob("*.safetensors")
    tensors = load_file(path)
    yield tensors
    path.unlink()  # an earlier load may still have it mapped
    save_file({name: np.array(array, order="C") for name, array in tensors.items()}, path, {"format": "pt"})


def pull(path, quant=None):
    loader = open_source(path, quant).loader
    return pull_weights(loader, build_spec(loader.config()))


def values(method):
    """All of a weight, on which its own dequantization and its packed form must agree."""
    own, packed = (form.dequantize(np.arange(method.rows)) for form in (method, method.packed() or method))
    np.testing.assert_array_equal(packed, own)
    return own


def matrices(path):
    return {name: values(method) for name, method in pull(path).matrices.items()}


def assert_same_matrices(got, want):
    got, want = matrices(got), matrices(want)
    assert got.keys() == want.keys()
    for name in want:
        np.testing.assert_array_equal(got[name], want[name], name)


def load_module(folder, tensors, shape, settings=None, **files):
    """The weight of a checkpoint that holds one module, `m`. `files` are JSON files by stem."""
    folder.mkdir(exist_ok=True)
    stored = {f"m.{suffix}": np.ascontiguousarray(array) for suffix, array in tensors.items()}
    save_file(stored, folder / "model.safetensors")
    for stem, content in {"config": {"quantization_config": settings}, **files}.items():
        (folder / f"{stem}.json").write_text(json.dumps(content), encoding="utf-8")
    source = open_source(folder)
    method = source.loader.linear("m", *shape)
    source.checkpoint.require_consumed()
    return method
