"""How weights lie on the card. `unpack.py` reads what this writes.

A unit is 32 consecutive stored columns of one row. Its codes form eight quads of four bytes: byte `m + 2 * e` of quad
`c + 4 * half` is column `16 * half + 8 * m + 2 * c + e`, which is how matrix units spread a tile over threads. Codes
are cut into planes of 4, 2 and 1 bits. In a plane of width w, a unit is w words, and quad j is in word `j % w`,
`w * (j // w)` bits up. Scales and offsets are [rows / 8, groups, 8], so that one load serves eight rows.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from qserve_core import Encoding, PackedWeight, Plain

from ..columns import UNIT
from ..torch.arithmetic import slabs, to_tensor, torch_dtype
from ..torch.weights import field_dtypes, read_fields

ROW_STEP = 128  # rows are padded to a multiple of this, which every tile divides, so that kernels need no row masks
BAND = 8  # rows whose scales lie together


class Strip(NamedTuple):
    """A segment, as a kernel argument. Sizes are not compiled in, so that few weights need a kernel of their own."""

    planes: tuple[Tensor, ...]  # or, alone, the plain values
    fields: tuple[Tensor, ...]  # in a slab's order; 4-bit sub-scales and sub-offsets share their bytes
    start: int  # in units, among the stored columns
    units: int
    WIDTHS: tuple[tl.constexpr, ...] = ()  # of the planes, lowest first
    CODEBOOK: tuple[tl.constexpr, ...] = ()  # four words, whose bytes are the entries plus MIDDLE
    GROUP: tl.constexpr = tl.constexpr(0)  # 0 for plain values
    MIDDLE: tl.constexpr = tl.constexpr(0)  # the code that is worth zero, if there are no offsets
    ZERO_POINTS: tl.constexpr = tl.constexpr(False)  # whether offsets count in codes
    TWO_LEVEL: tl.constexpr = tl.constexpr(False)


def shape_of(weight: PackedWeight) -> Hashable:
    """Equal for regular weights whose rows can share a matrix."""
    return weight.columns, weight.inputs is None, tuple((part.encoding, part.columns) for part in weight.segments)


def same_inputs(first: PackedWeight, second: PackedWeight) -> bool:
    if first.inputs is None or second.inputs is None:
        return first.inputs is second.inputs
    return np.array_equal(first.inputs, second.inputs)


class Matrix:
    """Regular weights of one shape. Each member, such as an expert, has its parts stacked, or else interleaved."""

    def __init__(self, members: Sequence[Sequence[PackedWeight]], interleave: bool, device: str, threads: int) -> None:
        parts = members[0]
        first = parts[0]
        self.rows = sum(part.rows for part in parts)
        self.member_rows = -(-self.rows // ROW_STEP) * ROW_STEP
        ends = accumulate(part.rows for part in parts)
        self.places = [  # the rows of a member that each part takes
            np.arange(index, self.rows, len(parts)) if interleave else np.arange(end - part.rows, end)
            for index, (part, end) in enumerate(zip(parts, ends))
        ]
        *starts, self.stored_columns = accumulate((segment.columns for segment in first.segments), initial=0)
        self.strips = tuple(
            _empty_strip(segment.encoding, len(members) * self.member_rows, start, segment.columns, device)
            for segment, start in zip(first.segments, starts)
        )
        self.inputs = None  # [members, stored columns], with padding just past the last input
        if first.inputs is not None:
            inputs = np.array([member[0].inputs for member in members], np.int32)
            self.inputs = to_tensor(np.where(inputs < 0, first.columns, inputs), device)

        def fill(job: tuple[int, PackedWeight, slice, np.ndarray]) -> None:
            member, part, rows, places = job
            targets = to_tensor(member * self.member_rows + places[rows], device)
            for strip, segment in zip(self.strips, part.segments):
                _write(strip, targets, *read_fields(segment, rows, device).values())

        jobs = [
            (index, part, rows, places)
            for index, member in enumerate(members)
            for part, places in zip(member, self.places)
            for rows in slabs(part.rows, self.stored_columns)
        ]
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(fill, jobs))


def plain_strip(values: Tensor, start: int = 0) -> Strip:
    return Strip((values,), (), start // UNIT, values.shape[1] // UNIT)


def _empty_strip(encoding: Encoding | Plain, rows: int, start: int, columns: int, device: str) -> Strip:
    def zeros(dtype: str, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=torch_dtype(dtype), device=device)

    if isinstance(encoding, Plain):
        return plain_strip(zeros(encoding.dtype, rows, columns), start)
    bits, units = encoding.bits, columns // UNIT
    widths = (4,) * (bits // 4) + tuple(width for width in (2, 1) if bits & width)
    spans = {"scales": encoding.block, "offsets": encoding.block}
    dtypes = field_dtypes(encoding)
    if encoding.sub_bits <= 4:
        dtypes.pop("sub_offsets", None)
    fields = tuple(
        zeros(dtype, rows // BAND, columns // (spans.get(name) or encoding.group), BAND)
        for name, dtype in dtypes.items()
    )
    middle, codebook = 2 ** (bits - 1) if encoding.offset == "mid" else 0, ()
    if encoding.codebook:
        middle, entries = 128, np.pad(encoding.codebook, (0, 16 - len(encoding.codebook)))
        codebook = tuple((entries + middle).astype(np.uint8).view("<i4").tolist())
    lists = tuple(map(tl.constexpr, widths)), tuple(map(tl.constexpr, codebook))
    constants = encoding.group, middle, encoding.offset == "zero", bool(encoding.block)
    planes = tuple(zeros("int32", rows, units * width) for width in widths)
    return Strip(planes, fields, start // UNIT, units, *lists, *map(tl.constexpr, constants))


def _write(strip: Strip, rows: Tensor, codes: Tensor, *fields: Tensor) -> None:
    if not fields:
        strip.planes[0][rows] = codes
        return
    quads = codes.view(len(rows), -1, 2, 2, 4, 2).permute(0, 1, 2, 4, 5, 3).reshape(len(rows), -1, UNIT)
    for plane, width in zip(strip.planes, (width.value for width in strip.WIDTHS)):
        words, *runs = (quads & 2**width - 1).chunk(8 // width, 2)
        for index, run in enumerate(runs, 1):
            words = words | run << width * index
        plane[rows] = words.flatten(1).view(torch.int32)
        quads = quads >> width
    if len(fields) > len(strip.fields):
        fields = *fields[:2], fields[2] | fields[3] << 4
    for stored, field in zip(strip.fields, fields):
        stored[rows // BAND, :, rows % BAND] = field
