"""The container that the core reads: a Hugging Face folder of safetensors or pickled files."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from .checkpoint import Checkpoint, StoredTensor, mapped_array
from .errors import CheckpointError
from .files import map_file, parse_json, part_names, read_json
from .pickled import pickled_tensors

WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt")  # in order of preference
INDEX_NAMES = ("model.safetensors.index.json", "pytorch_model.bin.index.json")
MAX_HEADER_BYTES = 25 << 20
MAX_TENSORS = 100_000  # in one file
MAX_FILES = 10_000
_NOT_WEIGHTS = (".", "training_args", "optimizer", "scheduler", "rng_state", "scaler", "cal_data", "hidden_states")
_DTYPES = {
    "F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64", "BOOL": "bool",
    "I8": "int8", "I16": "int16", "I32": "int32", "I64": "int64",
    "U8": "uint8", "U16": "uint16", "U32": "uint32", "U64": "uint64",
    "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu",
}  # fmt: skip


def open_folder(path: Path) -> Checkpoint:
    """Open a folder, or one weight file (with its other parts) in a folder."""
    folder = path if path.is_dir() else path.parent
    notes: list[str] = []
    names = part_names(path.name) if path != folder else _weight_files(folder, notes)
    tensors: dict[str, StoredTensor] = {}
    for file in (folder / name for name in names):
        if file.suffix not in WEIGHT_SUFFIXES:
            raise CheckpointError(f"{file}: no installed plugin reads this kind of file")
        for tensor in _safetensors(file) if file.suffix == ".safetensors" else pickled_tensors(file, _DTYPES.values()):
            if tensor.name in tensors:
                raise CheckpointError(
                    f"{folder}: {tensors[tensor.name].file.name} and {file.name} both hold {tensor.name}; "
                    "give the path of the file to load"
                )
            tensors[tensor.name] = tensor
    if not (folder / "config.json").exists():
        raise CheckpointError(f"{folder}: config.json is missing")
    return Checkpoint(folder, tensors, read_json(folder / "config.json"), notes=notes)


def choose_weight_files(present: Collection[str], indexes: Mapping[str, Any], notes: list[str]) -> list[str]:
    """Which of the file names `present` hold the model, given the contents of the index files by name."""
    for suffix in WEIGHT_SUFFIXES:
        names = sorted(n for n in present if n.endswith(suffix) and not n.startswith(_NOT_WEIGHTS))
        if not names:
            continue
        for index, content in indexes.items():
            listed = _indexed_files(index, content)
            if not set(listed).isdisjoint(names):
                return listed
            notes.append(f"{index} names none of the weight files, and is ignored")
        if f"model{suffix}" in names and f"consolidated{suffix}" in names:
            names.remove(f"consolidated{suffix}")  # Mistral's second copy, under other tensor names
        return list(dict.fromkeys(part for name in names for part in part_names(name)))
    return []


def _indexed_files(index: str, content: Mapping[str, Any]) -> list[str]:
    files = content.get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
        raise CheckpointError(f"{index}: weight_map must map tensor names to file names")
    names = set(files.values())
    if len(names) > MAX_FILES:
        raise CheckpointError(f"{index}: it names more than {MAX_FILES} files")
    for name in names:
        if Path(name).name != name or "\\" in name:
            raise CheckpointError(f"{index}: {name!r} points outside the checkpoint's folder")
    return sorted(names)


def _weight_files(folder: Path, notes: list[str]) -> list[str]:
    present = {file.name for file in folder.iterdir()}
    names = choose_weight_files(present, {n: read_json(folder / n) for n in INDEX_NAMES if n in present}, notes)
    if not names:
        raise CheckpointError(
            f"{folder}: no weight files; if the repository keeps one bit rate per branch, download that branch"
        )
    # Where a folder holds several versions of a model, the quantizer's settings may name one.
    base = read_json(folder / "quantize_config.json").get("model_file_base_name") if len(names) > 1 else None
    named = [name for name in names if Path(name).stem == base]
    return part_names(named[0]) if named else names


def _safetensors(file: Path) -> Iterator[StoredTensor]:
    content = map_file(file)
    size = int.from_bytes(content[:8], "little")
    if size > MAX_HEADER_BYTES:
        raise CheckpointError(f"{file}: not a safetensors file: it claims a header of {size} bytes")
    if 8 + size > len(content):
        raise CheckpointError(f"{file}: the file is truncated inside its header; download it again")
    header = parse_json(content[8 : 8 + size], file)
    header.pop("__metadata__", None)
    if len(header) > MAX_TENSORS:
        raise CheckpointError(f"{file}: more than {MAX_TENSORS} tensors in one file")
    covered = 0
    for start, end, name, dtype, shape in sorted(_entry(file, name, entry) for name, entry in header.items()):
        if start < covered:
            raise CheckpointError(f"{file}: tensor {name} overlaps the one before it")
        covered, read = end, mapped_array(content, file, name, 8 + size + start, dtype, shape)
        yield StoredTensor(name, dtype, shape, end - start, file, read)


def _entry(file: Path, name: str, entry: Any) -> tuple[int, int, str, str, tuple[int, ...]]:
    try:
        kind, shape, (start, end) = str(entry["dtype"]), entry["shape"][:9], entry["data_offsets"]
        valid = len(shape) <= 8 and all(type(n) is int and 0 <= n < 2**63 for n in [start, end] + shape)  # noqa: RUF005
    except (KeyError, TypeError, ValueError):
        valid = False
    if not valid:
        raise CheckpointError(f"{file}: the header entry of tensor {name} is malformed")
    if kind not in _DTYPES:
        raise CheckpointError(f"{file}: tensor {name} has the unknown dtype {kind}")
    if end - start != math.prod(shape) * np.dtype(_DTYPES[kind]).itemsize:
        raise CheckpointError(f"{file}: tensor {name} has shape {shape}, but {end - start} bytes")
    return start, end, name, _DTYPES[kind], tuple(shape)
