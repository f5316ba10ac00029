"""Folders as they are downloaded, damaged or made up."""

import contextlib
import json
import pickle
import subprocess
import sys
import tracemalloc
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from folder_edits import assert_same_matrices, copy_case, edit_json, pull
from qserve_core import CheckpointError
from qserve_core.folder import open_folder
from zoo_cases import model_path

SHARDED, GPTQ = "fp16-gemma2-sharded", "gptq-llama-4bit-g128-actorder"
ENTRY = {"dtype": "F32", "shape": [2, 2], "data_offsets": [0, 16]}


@contextlib.contextmanager
def refused(cause):
    """An error that names its cause in one line, reached with little memory."""
    tracemalloc.start()
    try:
        with pytest.raises(CheckpointError, match=cause) as error:
            yield
        assert tracemalloc.get_traced_memory()[1] < 200 << 20
    finally:
        tracemalloc.stop()
    assert str(error.value).isprintable() and len(str(error.value)) < 5000


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    return tmp_path


def safetensors(header, size=None):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return (len(text) if size is None else size).to_bytes(8, "little") + text + bytes(16)


HOSTILE_HEADERS = {
    "claims a header": lambda: safetensors({}, 2**63),
    "truncated inside its header": lambda: safetensors({}, 1000),
    "not valid JSON": lambda: safetensors(b"[" * 100_000),
    "items of JSON": lambda: safetensors(b'{"a":[' + b"[]," * 2_000_000 + b"0]}"),
    "expected a JSON object": lambda: safetensors([]),
    "unknown dtype F4": lambda: safetensors({"t": ENTRY | {"dtype": "F4"}}),
    "but 16 bytes": lambda: safetensors({"t": ENTRY | {"shape": [2**40, 2**40]}}),
    "truncated: tensor t": lambda: safetensors({"t": ENTRY | {"shape": [2**40], "data_offsets": [0, 2**42]}}),
    "tensor t ends": lambda: safetensors({"t": ENTRY | {"shape": [0, 2**62, 2**62], "data_offsets": [0, 0]}}),
    "tensor u overlaps": lambda: safetensors({"t": ENTRY, "u": ENTRY}),
    "tensor t is malformed": lambda: safetensors({"t": ENTRY | {"shape": [-2, -2]}}),
    "tensor ttt.*ttt is malformed": lambda: safetensors({"t" * 10**6: None}),
    "empty": lambda: b"",
    "Git LFS pointer": lambda: b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n",
}


@pytest.mark.parametrize("cause", HOSTILE_HEADERS)
def test_a_false_header_is_refused(cause, folder):
    (folder / "model.safetensors").write_bytes(HOSTILE_HEADERS[cause]())
    with refused(f"model.safetensors: .*{cause}"):
        open_folder(folder)


ANY = st.recursive(st.sampled_from([None, True, 0, 2, 4, 16, -1, 2**64, 1.5, "F32", "ab", {}]), st.lists, max_leaves=4)


@settings(derandomize=True, deadline=None, max_examples=200, suppress_health_check=list(HealthCheck))
@given(st.dictionaries(st.sampled_from(list(ENTRY)), ANY).map(ENTRY.__or__) | ANY)
def test_fuzzed_header_entries(folder, entry):
    (folder / "model.safetensors").unlink(missing_ok=True)
    (folder / "model.safetensors").write_bytes(safetensors({"t": entry}))
    with contextlib.suppress(CheckpointError):
        tensor = open_folder(folder).tensors["t"]
        assert tensor.read().nbytes == tensor.nbytes


def test_a_file_cut_short_is_named(tmp_path):
    (file,) = copy_case(GPTQ, tmp_path).glob("*.safetensors")
    file.write_bytes(file.read_bytes()[:-100])
    with refused(f"{file.name}: the file is truncated"):
        pull(file.parent)


@pytest.mark.parametrize(
    ("case", "shard"),
    [
        (SHARDED, "model-00001-of-00002.safetensors"),
        ("exl2-llama-allwidths-padded", "output-00002-of-00002.safetensors"),
    ],
)
def test_a_missing_shard_is_named(case, shard, tmp_path):
    folder = copy_case(case, tmp_path)
    (folder / shard).unlink()
    with refused(f"{shard}: the file is missing"):
        pull(folder)


def test_only_indexed_files_are_read(tmp_path):
    folder = copy_case(SHARDED, tmp_path)
    for stray in ("consolidated.safetensors", "gptq_model-4bit.safetensors", "model.gguf", "training_args.bin"):
        (folder / stray).write_bytes(b"never read")
    assert_same_matrices(folder, model_path(SHARDED))


def test_any_shard_stands_for_all():
    assert_same_matrices(model_path(SHARDED) / "model-00002-of-00002.safetensors", model_path(SHARDED))


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("../outside.safetensors", "outside"),
        ("{}/outside.safetensors", "outside"),
        (r"..\outside.safetensors", "outside"),
        (7, "must map"),
        ("a\0.safetensors", "missing"),
        ("config.json", "this kind of file"),
    ],
)
def test_an_index_cannot_point_outside_its_folder(name, cause, tmp_path):
    folder = copy_case(SHARDED, tmp_path)
    (tmp_path / "outside.safetensors").write_bytes(safetensors({"extra": ENTRY}))
    with edit_json(folder / "model.safetensors.index.json") as index:
        index["weight_map"]["extra"] = name.format(tmp_path) if isinstance(name, str) else name
    with refused(cause):
        pull(folder)


def test_an_index_of_endless_files_is_refused(tmp_path):
    folder = copy_case(SHARDED, tmp_path)
    with edit_json(folder / "model.safetensors.index.json") as index:
        index["weight_map"] |= {str(number): str(number) for number in range(10_000)}
    with refused("more than 10000 files"):
        pull(folder)


def test_a_folder_without_weights_or_config_says_so(folder):
    with refused("no weight files.*branch"):
        pull(folder)
    (folder / "config.json").unlink()
    (folder / "model.safetensors").write_bytes(safetensors({"t": ENTRY}))
    with refused("config.json is missing"):
        pull(folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("case", [SHARDED, GPTQ])
def test_json_as_editors_save_it(case, encoding, tmp_path):
    folder = copy_case(case, tmp_path)
    for file in folder.glob("*.json"):
        file.write_bytes(file.read_text(encoding="utf-8").replace("\n", "\r\n").encode(encoding))
    assert_same_matrices(folder, model_path(case))


@pytest.mark.parametrize(("name", "zipped"), [("pytorch_model.bin", True), ("llama-4bit.pt", False)])
@pytest.mark.parametrize("case", [GPTQ, "fp16-llama-bf16"])
def test_pickled_state_dicts_load(case, name, zipped, tmp_path):
    folder = copy_case(case, tmp_path)
    (file,) = folder.glob("*.safetensors")
    state = {key: t.T.contiguous().T if t.ndim == 2 else t.clone() for key, t in load_file(file).items()}
    torch.save(state, folder / name, _use_new_zipfile_serialization=zipped)
    file.unlink()
    assert_same_matrices(folder, model_path(case))


class Calls:
    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickle_runs_no_code_and_claims_no_memory(zipped, folder):
    mark = folder / "ran"
    states = {
        "holds code": {"t": Calls(open, (str(mark), "w"))},
        "holds code.*bytearray": {"t": Calls(bytearray, (2**31,))},
        "not a dense tensor": {"t": torch.zeros(1).expand(2**20, 2**20)},
        "state dict of tensors": {"t": [1]},
    }
    for index, (cause, state) in enumerate(states.items()):
        torch.save(state, folder / f"{index}.bin", _use_new_zipfile_serialization=zipped)
        with refused(cause):
            open_folder(folder / f"{index}.bin")
    assert not mark.exists()


def test_damaged_and_inflating_pickles_are_refused(folder):
    torch.save({"t": torch.zeros(100)}, folder / "cut.bin")
    (folder / "cut.bin").write_bytes((folder / "cut.bin").read_bytes()[:-200])
    with refused("cut.bin: the file is truncated"):
        open_folder(folder / "cut.bin")
    with zipfile.ZipFile(folder / "bomb.bin", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("archive/data.pkl", pickle.dumps(np.zeros(10**6).tobytes()))
    with refused("compressed"):
        open_folder(folder / "bomb.bin")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"vocab_size": 7}, "embed_tokens.weight has shape"),
        ({"model_type": "x", "architectures": ["XModel"]}, "XModel"),
    ],
)
def test_the_command_gives_one_line_and_fails(settings, cause, tmp_path):
    folder = copy_case(GPTQ, tmp_path)
    with edit_json(folder / "config.json") as config:
        config |= settings
    arguments = ["generate", str(folder), "--prompt", "a", "--device", "cpu"]
    command = [sys.executable, "-m", "qserve.cli", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode != 0
    (line,) = result.stderr.splitlines()
    assert cause in line
