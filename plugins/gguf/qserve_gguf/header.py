"""The header of one GGUF file. Every count, length and offset in it is checked before it is used."""

from __future__ import annotations

import itertools
import mmap
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from qserve_core import CheckpointError, Indices

MAGIC = b"GGUF"
MAX_HEADER_BYTES = 128 << 20
MAX_KEYS = 1 << 14
MAX_TENSORS = 1 << 16
MAX_STRINGS = 1 << 21  # in all arrays together
MAX_NAME_BYTES = 1024
MAX_DIMENSIONS = 4
DEFAULT_ALIGNMENT = 32

_STRING, _ARRAY = 8, 9
_NUMBERS = {
    kind: struct.Struct(f"<{code}")
    for kind, code in {
        0: "B",
        1: "b",
        2: "H",
        3: "h",
        4: "I",
        5: "i",
        6: "f",
        7: "?",
        10: "Q",
        11: "q",
        12: "d",
    }.items()
}
_U32, _U64 = _NUMBERS[4], _NUMBERS[10]


@dataclass(frozen=True, repr=False, eq=False)
class Strings:
    """An array of strings that stays in the file until it is needed, since a vocabulary has so many."""

    content: mmap.mmap
    bounds: Indices  # where each string's length field starts, and then where the last string ends

    def __repr__(self) -> str:
        return f"<{len(self.bounds) - 1} strings>"

    def decode(self) -> list[str]:
        """All at once: each length field ends in a zero byte, which serves as the separator."""
        data = np.frombuffer(self.content, np.uint8)[self.bounds[0] : self.bounds[-1]]
        fields, kept = self.bounds[:-1] - self.bounds[0], np.ones(len(data), bool)
        for place in range(_U64.size - 1):
            kept[fields + place] = False
        strings = str(data[kept].tobytes(), "utf-8", "replace").split("\0", len(fields) + 1)[1:]
        if len(strings) == len(fields):
            return strings
        spans = itertools.pairwise(self.bounds.tolist())  # some string holds a zero byte itself
        return [self.content[start + _U64.size : stop].decode("utf-8", "replace") for start, stop in spans]


class TensorEntry(NamedTuple):
    name: str
    shape: tuple[int, ...]  # outermost first, which is the reverse of the file's order
    type_id: int
    offset: int  # from the start of the file


class Header(NamedTuple):
    metadata: dict[str, Any]  # numbers, strings, NumPy arrays of numbers, and `Strings`
    tensors: list[TensorEntry]


def parse_header(content: mmap.mmap, file: Path) -> Header:
    cursor = _Cursor(content, file)
    if content[:4] != MAGIC:
        raise cursor.error(f"not a GGUF file: it starts with {content[:4]!r}")
    cursor.skip(4)
    version = cursor.integer(_U32)
    if version not in (2, 3):
        kind = f"version {version}" if version & 0xFFFF else "big-endian"
        raise cursor.error(f"this GGUF file is {kind}; only little-endian versions 2 and 3 can be read")
    tensor_count, key_count = cursor.count(_U64, MAX_TENSORS, "tensors"), cursor.count(_U64, MAX_KEYS, "keys")
    metadata: dict[str, Any] = {}
    for _ in range(key_count):
        key = cursor.string(MAX_NAME_BYTES)
        if key in metadata:
            raise cursor.error(f"the header has the key {key!r} twice")
        metadata[key] = cursor.value(key)
    entries = [cursor.tensor() for _ in range(tensor_count)]
    alignment = metadata.get("general.alignment", DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise cursor.error(f"general.alignment is {alignment!r:.60}; expected a power of two")
    for entry in entries:
        if entry.offset % alignment:
            raise cursor.error(f"tensor {entry.name} has the offset {entry.offset}, not a multiple of {alignment}")
    data = cursor.at + -cursor.at % alignment
    return Header(metadata, [entry._replace(offset=data + entry.offset) for entry in entries])


class _Cursor:
    def __init__(self, content: mmap.mmap, file: Path) -> None:
        self.content, self.file = content, file
        self.at = 0
        self.strings_left = MAX_STRINGS

    def error(self, problem: str) -> CheckpointError:
        return CheckpointError(f"{self.file}: {problem}")

    def skip(self, size: int) -> int:
        """Move on by `size` bytes, and give the position before."""
        start, self.at = self.at, self.at + size
        if self.at > MAX_HEADER_BYTES:
            raise self.error(f"the header is damaged: it claims more than {MAX_HEADER_BYTES >> 20} MiB")
        if self.at > len(self.content):
            raise self.error("the file is truncated inside its header; download it again")
        return start

    def integer(self, layout: struct.Struct) -> int:
        return int(layout.unpack_from(self.content, self.skip(layout.size))[0])

    def count(self, layout: struct.Struct, limit: int, what: str) -> int:
        count = self.integer(layout)
        if count > limit:
            raise self.error(f"the header is damaged: it claims {count} {what}, and the limit is {limit}")
        return count

    def string(self, limit: int = MAX_HEADER_BYTES) -> str:
        start = self.skip(self.count(_U64, limit, "bytes in a string"))
        return self.content[start : self.at].decode("utf-8", "replace")

    def value(self, key: str) -> Any:
        kind = self.integer(_U32)
        if kind == _STRING:
            return self.string()
        if kind != _ARRAY:
            layout = self.number_layout(key, kind)
            return layout.unpack_from(self.content, self.skip(layout.size))[0]
        kind = self.integer(_U32)
        if kind == _STRING:
            return self.strings()
        layout, count = self.number_layout(key, kind), self.integer(_U64)
        return np.frombuffer(self.content, layout.format, count, self.skip(count * layout.size))

    def number_layout(self, key: str, kind: int) -> struct.Struct:
        if kind not in _NUMBERS:
            problem = "nested arrays" if kind == _ARRAY else f"a value of the unknown type {kind}"
            raise self.error(f"the header is damaged: {key!r} holds {problem}")
        return _NUMBERS[kind]

    def strings(self) -> Strings:
        count = self.count(_U64, self.strings_left, "strings")
        self.strings_left -= count
        content, length_at, at = self.content, _U64.unpack_from, self.at
        bounds = [at]
        try:
            bounds += [at := at + length_at(content, at)[0] + 8 for _ in range(count)]
        except (struct.error, OverflowError):
            at += 8  # past the end, which `skip` reports
        self.skip(at - self.at)
        return Strings(content, np.fromiter(bounds, np.intp, len(bounds)))

    def tensor(self) -> TensorEntry:
        name = self.string(MAX_NAME_BYTES)
        shape = [self.integer(_U64) for _ in range(self.count(_U32, MAX_DIMENSIONS, f"dimensions for {name!r}"))]
        return TensorEntry(name, tuple(reversed(shape)), self.integer(_U32), self.integer(_U64))
