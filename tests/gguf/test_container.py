"""Headers, split files and folders, good and bad."""

import contextlib
import shutil
import struct

import gguf
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gguf_files import Type, write_gguf
from qserve.model.spec import build_spec
from qserve.model.weights import pull_weights
from qserve.source import open_source
from qserve_core import CheckpointError, QServeError, installed_plugins
from qserve_gguf.container import open_gguf
from qserve_gguf.header import Strings, parse_header
from zoo_cases import model_path

SPLIT = model_path("gguf-llama-split-q4_0")
WHOLE = model_path("gguf-llama-q4_k_m") / "llama-Q4_K_M.gguf"


def string(text):
    return struct.pack("<Q", len(text)) + text


def header(*entries, tensors=0, keys=0, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys) + b"".join(entries) + bytes(1024)


def key(kind, value, name=b"key"):
    return string(name) + struct.pack("<I", kind) + value


def array(kind, count, content=b""):
    return key(9, struct.pack("<IQ", kind, count) + content)


def tensor(shape=(32,), kind=0, offset=0, name=b"blk.0.attn_q.weight"):
    return string(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)


def test_the_header_reads_as_the_package_reads_it():
    checkpoint, reader = open_gguf(WHOLE), gguf.GGUFReader(WHOLE)
    ours = {
        name: value.decode() if isinstance(value, Strings) else value.tolist() if hasattr(value, "tolist") else value
        for name, value in checkpoint.config.items()
    }
    assert ours == {name: field.contents() for name, field in reader.fields.items() if not name.startswith("GGUF.")}
    assert checkpoint.tensors.keys() == {tensor.name for tensor in reader.tensors}
    for theirs in reader.tensors:
        stored = checkpoint.tensors[theirs.name]
        assert (stored.shape, stored.nbytes) == (tuple(theirs.shape[::-1]), theirs.n_bytes)
        np.testing.assert_array_equal(stored.read(), theirs.data)


BAD_FILES = {
    "empty": b"",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n",
    "not a GGUF file": b"<!DOCTYPE html>",
    "version 1": header(version=1),
    "big-endian": header(version=3 << 24),
    "truncated inside its header": header(keys=1)[:30],
    "1152921504606846976 tensors": header(tensors=2**60),
    "1152921504606846976 keys": header(keys=2**60),
    "1099511627776 bytes in a string": header(key(8, struct.pack("<Q", 2**40)), keys=1),
    "1099511627776 strings": header(array(8, 2**40), keys=1),
    "truncated inside": header(array(8, 10**6), keys=1),
    "more than 128 MiB": header(array(6, 2**62), keys=1),
    "claims more than": header(array(8, 2, struct.pack("<Q", 2**64 - 1)), keys=1),
    "nested arrays": header(array(9, 1, struct.pack("<IQ", 9, 1) * 1000), keys=1),
    "unknown type 77": header(key(77, b""), keys=1),
    "'key' twice": header(key(0, b"a"), key(0, b"b"), keys=2),
    "power of two": header(key(4, bytes(4), b"general.alignment"), keys=1),
    "5 dimensions": header(tensor((1,) * 5), tensors=1),
    "empty shape": header(tensor((0, 2**63)), tensors=1),
    "truncated: tensor blk.0.attn_q.weight": header(tensor((2**63, 2**63)), tensors=1),
    "file is truncated: tensor": header(tensor(offset=2**63), tensors=1),
    "not a multiple of 32": header(tensor(offset=3), tensors=1),
    "not whole Q4_K blocks": header(tensor((100,), 12), tensors=1),
    "overlaps": header(tensor(), tensor(offset=32, name=b"other"), tensors=2),
    "stored twice": header(tensor(), tensor(offset=128), tensors=2),
    "blk.0.attn_q.weight has the type id 138": header(tensor(kind=138), tensors=1),
    "the type Q8_K": header(tensor((256,), 15), tensors=1),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_is_refused_with_its_name_and_the_cause(tmp_path, cause):
    (tmp_path / "bad.gguf").write_bytes(BAD_FILES[cause])
    with pytest.raises(CheckpointError, match=rf"bad\.gguf: .*{cause}"):
        open_source(tmp_path / "bad.gguf")


def test_a_download_that_was_cut_short_is_named(tmp_path):
    (tmp_path / "cut.gguf").write_bytes(WHOLE.read_bytes()[:-100])
    with pytest.raises(CheckpointError, match=r"cut\.gguf: the file is truncated"):
        open_source(tmp_path)


@pytest.mark.parametrize("case", ["gguf-gemma3-q4_k_m", "gguf-qwen3moe-iq3_xxs", "gguf-phi3-iq2_m"])
def test_a_damaged_header_gives_no_other_error_than_ours(tmp_path, case):
    (path,) = model_path(case).iterdir()
    content, reader = path.read_bytes(), gguf.GGUFReader(path)
    # Most of a header is vocabulary, so aim at the bytes after each name, which hold types, counts and values.
    fields = [*reader.fields.values(), *(tensor.field for tensor in reader.tensors)]
    spots = [field.offset + 8 + len(field.name) + step for field in fields for step in range(20)]
    changes = st.tuples(st.sampled_from(spots) | st.integers(0, int(reader.data_offset)), st.integers(0, 255))

    @settings(derandomize=True, deadline=None, max_examples=200, suppress_health_check=list(HealthCheck))
    @given(st.lists(changes, min_size=1, max_size=2))
    def load(changes):
        damaged = bytearray(content)
        for spot, byte in changes:
            damaged[spot] = byte
        (tmp_path / "fuzzed.gguf").unlink(missing_ok=True)
        (tmp_path / "fuzzed.gguf").write_bytes(damaged)
        with contextlib.suppress(QServeError):
            loader = installed_plugins().plugin("gguf").loader(open_gguf(tmp_path / "fuzzed.gguf"))
            loader.vocabulary().tokenizer.encode("A packed weight")
            pull_weights(loader, build_spec(loader.config()))

    load()


@pytest.mark.parametrize("start", ["", "llama-Q4_0-00001-of-00003.gguf", "llama-Q4_0-00003-of-00003.gguf"])
def test_a_split_model_opens_from_any_part_or_its_folder(start):
    checkpoint = open_source(SPLIT / start).checkpoint
    assert checkpoint.path.name == "llama-Q4_0-00001-of-00003.gguf"
    assert checkpoint.tensors.keys() == {t.name for part in SPLIT.iterdir() for t in gguf.GGUFReader(part).tensors}


@pytest.mark.parametrize("missing", [1, 2, 3])
def test_a_missing_part_is_named(tmp_path, missing):
    name = f"llama-Q4_0-0000{missing}-of-00003.gguf"
    shutil.copytree(SPLIT, tmp_path / "model", ignore=shutil.ignore_patterns(name))
    with pytest.raises(CheckpointError, match=f"{name}: the file is missing"):
        open_source(tmp_path / "model")


def test_a_renamed_or_misplaced_part_is_refused(tmp_path):
    first, second, third = sorted(shutil.copytree(SPLIT, tmp_path / "model").iterdir())
    with pytest.raises(CheckpointError, match="one of 3 parts"):
        open_source(shutil.copy(first, tmp_path / "renamed.gguf"))
    third.unlink()
    shutil.copy(second, third)
    with pytest.raises(CheckpointError, match="not part 3 of 3"):
        open_source(first)


def test_a_folder_of_several_models_lists_them_but_not_their_side_files(tmp_path):
    for name in ("a-Q4_0.gguf", "mmproj-F16.gguf", "._a-Q4_0.gguf"):
        write_gguf(tmp_path / name, {})
    assert open_source(tmp_path).checkpoint.path.name == "a-Q4_0.gguf"
    write_gguf(tmp_path / "a-Q8_0.gguf", {})
    with pytest.raises(CheckpointError, match=r"several models.*: a-Q4_0\.gguf, a-Q8_0\.gguf$"):
        open_source(tmp_path)


def test_a_file_is_known_by_its_content_whatever_its_name(tmp_path):
    path = write_gguf(tmp_path / "sha256-00ff", {}, {"w": (np.zeros((2, 34), np.uint8), Type.Q8_0)})
    assert open_source(path).detection.reason == "a GGUF file with matrices in Q8_0"


def test_a_gpu_prefers_bfloat16():
    assert installed_plugins().plugin("gguf").dtype_policy("cuda").resolve("auto", None) == "bfloat16"


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.binary(max_size=4) | st.text(max_size=300).map(str.encode), max_size=5))
def test_any_strings_are_read_back(texts):
    content = header(array(8, len(texts), b"".join(map(string, texts))), keys=1)
    assert parse_header(content, "x").metadata["key"].decode() == [text.decode(errors="replace") for text in texts]
