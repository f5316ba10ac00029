"""From a file or folder to a `Checkpoint`: finding the parts of a model, and mapping their tensors."""

from __future__ import annotations

import math
import mmap
from collections.abc import Iterator
from pathlib import Path

from qserve_core import Checkpoint, CheckpointError, StoredTensor, map_file, mapped_array, part_names

from .header import MAGIC, Header, TensorEntry, parse_header
from .metadata import Metadata
from .tensor_types import BLOCK_TYPES, FLOAT_TYPES

CONTAINER = "gguf"
SUFFIX = ".gguf"
SIDE_FILES = ("mmproj", "imatrix.gguf")  # vision towers and importance matrices, which lie beside models
_BLOCK_NAMES = {kind.id: name for name, kind in BLOCK_TYPES.items()}


def open_gguf(path: Path) -> Checkpoint | None:
    file = _only_model(path) if path.is_dir() else path if _is_gguf(path) else None
    if file is None:
        return None
    parts = _parts(file)
    tensors: dict[str, StoredTensor] = {}
    for part, content, header in parts:
        for tensor in _tensors(part, content, header):
            if tensors.setdefault(tensor.name, tensor) is not tensor:
                raise tensor.error("is stored twice")
    first, _, header = parts[0]
    expected = Metadata(header.metadata, first).get("split.tensors.count", int, 0)
    if len(parts) > 1 and expected not in (0, len(tensors)):
        raise CheckpointError(f"{first}: the parts hold {len(tensors)} of {expected} tensors; are they of one model?")
    return Checkpoint(first, tensors, header.metadata, CONTAINER)


def _is_gguf(path: Path) -> bool:
    """By its name, or else by its content, since some tools name files by their hash."""
    return path.suffix.lower() == SUFFIX or (path.is_file() and map_file(path)[:4] == MAGIC)


def _only_model(folder: Path) -> Path | None:
    names = sorted(file.name for file in folder.iterdir() if file.suffix.lower() == SUFFIX)
    models = {
        part_names(name)[0]: name
        for name in reversed(names)
        if not name.startswith(".") and not any(word in name.lower() for word in SIDE_FILES)
    }
    if len(models) > 1:
        raise CheckpointError(f"{folder} holds several models; give the path of one: {', '.join(sorted(models))}")
    return next((folder / name for name in models.values()), None)


def _parts(file: Path) -> list[tuple[Path, mmap.mmap, Header]]:
    def read(part: Path) -> tuple[Path, mmap.mmap, Header]:
        content = map_file(part)
        return part, content, parse_header(content, part)

    given = read(file)
    count = Metadata(given[2].metadata, file).get("split.count", int, 0)
    if count <= 1:
        return [given]
    names = part_names(file.name)
    if len(names) != count:
        raise CheckpointError(
            f"{file}: this is one of {count} parts, which must be named NAME-00001-of-{count:05}.gguf"
        )
    parts = [given if name == file.name else read(file.with_name(name)) for name in names]
    for number, (part, _, header) in enumerate(parts):
        metadata = Metadata(header.metadata, part)
        if (metadata.get("split.no", int), metadata.get("split.count", int)) != (number, count):
            raise CheckpointError(f"{part}: its header says that it is not part {number + 1} of {count}")
    return parts


def _tensors(file: Path, content: mmap.mmap, header: Header) -> Iterator[StoredTensor]:
    end = 0
    for entry in sorted(header.tensors, key=lambda entry: entry.offset):
        tensor = _tensor(file, content, entry)
        if entry.offset < end:  # shared bytes would let a small file fill any amount of memory
            raise tensor.error("overlaps the tensor before it")
        end = entry.offset + tensor.nbytes
        yield tensor


def _tensor(file: Path, content: mmap.mmap, entry: TensorEntry) -> StoredTensor:
    name, shape, type_id, offset = entry
    if not shape or not math.prod(shape):
        raise CheckpointError(f"{file}: tensor {name} has the empty shape {list(shape)}")
    dtype: str
    if type_id in FLOAT_TYPES:
        dtype = FLOAT_TYPES[type_id]
        read = mapped_array(content, file, name, offset, dtype, shape)
    elif type_id in _BLOCK_NAMES:
        dtype = _BLOCK_NAMES[type_id]
        kind = BLOCK_TYPES[dtype]
        if shape[-1] % kind.values:
            raise CheckpointError(f"{file}: tensor {name} has rows of {shape[-1]}, which are not whole {dtype} blocks")
        read = mapped_array(content, file, name, offset, "uint8", (*shape[:-1], shape[-1] // kind.values * kind.nbytes))
    else:
        raise CheckpointError(f"{file}: tensor {name} has {_describe_type(type_id)}, which cannot be read")
    return StoredTensor(name, dtype, shape, read().nbytes, file, read)


def _describe_type(type_id: int) -> str:
    from gguf import GGMLQuantizationType

    name = {kind.value: kind.name for kind in GGMLQuantizationType}.get(type_id)
    return f"the type {name} (id {type_id})" if name else f"the type id {type_id} (withdrawn, or of a llama.cpp fork)"
