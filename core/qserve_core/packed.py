"""The packed form: the one description of quantized weights that plugins hand over and backends lay out."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from .arrays import FLOAT_NAMES, Array, FloatName, Floats, Indices
from .errors import PluginError
from .linear import LinearMethod


@dataclass(frozen=True)
class Encoding:
    """How integer codes become values.

    | `offset` | value                                                         |
    |----------|---------------------------------------------------------------|
    | `"mid"`  | scale * (code - 2**(bits - 1)), or scale * codebook[code]     |
    | `"zero"` | scale * (code - offset), with an integer offset from 0 to 255 |
    | `"min"`  | scale * code - offset                                         |

    With `block`, scales have two levels: a group's scale is its block's scale times an integer of `sub_bits` bits,
    and likewise its "min" offset. Those integers are unsigned under "min" and signed under "mid".
    """

    bits: int
    group: int  # consecutive columns that share a scale; the last group may be short
    offset: Literal["mid", "zero", "min"] = "mid"
    scale_dtype: FloatName = "float16"  # in which backends keep scales and "min" offsets
    block: int = 0  # columns that share a first-level scale
    sub_bits: int = 8
    codebook: tuple[int, ...] = ()  # up to 16 integers from -127 to 127

    def __post_init__(self) -> None:
        if not (1 <= self.bits <= 8 and 1 <= self.sub_bits <= 8 and self.group > 0):
            raise PluginError(f"{self}: widths run from 1 to 8 bits, and a group cannot be empty")
        if self.offset not in ("mid", "zero", "min") or self.scale_dtype not in FLOAT_NAMES:
            raise PluginError(f"{self}: unknown offset or scale_dtype")
        if self.block and (self.block % self.group or self.offset == "zero"):
            raise PluginError(f"{self}: a block holds whole groups, and has no zero points")
        if self.codebook and (self.offset != "mid" or self.bits > 4 or len(self.codebook) > 2**self.bits):
            raise PluginError(f"{self}: a codebook has no offsets, and codes of at most 4 bits must reach all of it")
        if any(abs(entry) > 127 for entry in self.codebook):
            raise PluginError(f"{self}: codebook entries run from -127 to 127")


@dataclass(frozen=True)
class Plain:
    """The encoding of unquantized values."""

    dtype: FloatName


class Slab(NamedTuple):
    """Some rows of a segment. Every array is [rows, n], in any memory order."""

    codes: Array  # uint8, one per column; under `Plain`, the values themselves
    scales: Array | None = None  # floats, one per group, or per block if there are blocks
    offsets: Array | None = None  # like `scales`; integers under "zero"
    sub_scales: Array | None = None  # integers, one per group
    sub_offsets: Array | None = None

    def group_factors(self, encoding: Encoding) -> tuple[Floats, Floats | None]:
        """Each group's scale and offset, with the two levels multiplied out."""

        def flat(first: Array, second: Array | None) -> Floats:
            values = first.astype(np.float32)
            return values if second is None else values.repeat(encoding.block // encoding.group, 1) * second

        assert self.scales is not None
        offsets = None if self.offsets is None else flat(self.offsets, self.sub_offsets)
        return flat(self.scales, self.sub_scales).astype(np.float32, copy=False), offsets


@dataclass(frozen=True, eq=False)
class Segment:
    """A run of stored columns with one encoding. `read(rows)` is called a slab at a time, from several threads."""

    encoding: Encoding | Plain
    columns: int
    read: Callable[[Indices], Slab]
    groups: Indices | None = None  # each column's group, where groups are not runs of `encoding.group` columns

    def group_of_columns(self) -> Indices:
        assert isinstance(self.encoding, Encoding)
        return np.arange(self.columns) // self.encoding.group if self.groups is None else self.groups

    def slab(self, rows: Indices) -> Slab:
        """`read(rows)`, checked against the encoding, since kernels check no bounds."""
        slab, encoding = self.read(rows), self.encoding
        widths = {"codes": self.columns}
        if isinstance(encoding, Encoding):
            groups = -(-self.columns // encoding.group) if self.groups is None else int(self.groups.max()) + 1
            for name in ("scales",) if encoding.offset == "mid" else ("scales", "offsets"):
                widths[name] = groups * encoding.group // encoding.block if encoding.block else groups
                if encoding.block:
                    widths[f"sub_{name}"] = groups
        expected = {name: (len(rows), width) for name, width in widths.items()}
        found = {name: array.shape for name, array in slab._asdict().items() if array is not None}
        dtype = encoding.dtype if isinstance(encoding, Plain) else "uint8"
        if found != expected or slab.codes.dtype != dtype:
            raise PluginError(f"{encoding} needs {dtype} codes and shapes {expected}, not {slab.codes.dtype} {found}")
        return slab

    def dequantize(self, rows: Indices) -> Floats:
        slab, encoding = self.slab(rows), self.encoding
        if isinstance(encoding, Plain):
            return slab.codes.astype(np.float32)
        groups, (scales, offsets) = self.group_of_columns(), slab.group_factors(encoding)
        codes = np.array(encoding.codebook or range(256), np.float32)[slab.codes]
        if offsets is None:
            return (codes if encoding.codebook else codes - 2 ** (encoding.bits - 1)) * scales[:, groups]
        if encoding.offset == "zero":
            return (codes - offsets[:, groups]) * scales[:, groups]
        return codes * scales[:, groups] - offsets[:, groups]


def _names_each_once(order: Indices, stored: int, columns: int) -> bool:
    if order.shape != (stored,) or order.min(initial=0) < -1 or order.max(initial=0) >= columns:
        return False
    seen = np.zeros(columns + 1, bool)
    seen[order] = True
    return bool(seen[:-1].all()) and np.count_nonzero(order >= 0) == columns


class PackedWeight(LinearMethod):
    """Segments side by side. Stored column `j` multiplies input `inputs[j]`, or nothing if that is -1."""

    def __init__(
        self, rows: int, segments: Sequence[Segment], inputs: Indices | None = None, columns: int | None = None
    ) -> None:
        """`columns`, the number of inputs, is that of the stored columns unless some of them are padding."""
        stored = sum(segment.columns for segment in segments)
        super().__init__(rows, stored if columns is None else columns)
        order = None if inputs is None else np.asarray(inputs, np.intp)
        if not (stored == self.columns if order is None else _names_each_once(order, stored, self.columns)):
            raise PluginError(f"inputs must name each of {self.columns} inputs once, over {stored} stored columns")
        if any(segment.columns < 1 for segment in segments):
            raise PluginError("a segment cannot be empty")
        self.segments = tuple(segments)
        self.inputs = None if order is None or np.array_equal(order, np.arange(stored)) else order

    @classmethod
    def from_values(cls, values: Array) -> PackedWeight:
        """An unquantized float16, bfloat16 or float32 matrix."""
        dtype = next((name for name in FLOAT_NAMES if name == values.dtype), None)
        if dtype is None:
            raise PluginError(f"plain weights are {', '.join(FLOAT_NAMES)}, not {values.dtype}")
        return cls(len(values), [Segment(Plain(dtype), values.shape[1], lambda rows: Slab(values[rows]))])

    def packed(self) -> PackedWeight:
        return self

    def dequantize(self, rows: Indices) -> Floats:
        stored = np.hstack([segment.dequantize(rows) for segment in self.segments])
        return stored if self.inputs is None else stored[:, np.argsort(self.inputs)[-self.columns :]]

    def take_rows(self, rows: Indices) -> PackedWeight:
        def taken(segment: Segment) -> Segment:
            return replace(segment, read=lambda wanted: segment.read(rows[wanted]))

        return PackedWeight(len(rows), [taken(segment) for segment in self.segments], self.inputs, self.columns)
