"""Laying a packed weight out in strips."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from qserve_core import Array, Encoding, Indices, PackedWeight, Plain, Slab

from ..columns import UNIT, regular
from .compiler import as_function
from .emit import I8, I16, I32, I64, V, const, load, loop, store
from .isa import Isa
from .layout import QUADS, Layout, block_shape, pieces
from .memory import Arena, address

SLAB_CODES = 1 << 20
_WORDS = {1: I8, 2: I16, 4: I32}


class StripSegment(NamedTuple):
    encoding: Encoding | Plain
    columns: int
    at: int  # its first byte in a strip


@dataclass(frozen=True)
class Matrix:
    rows: int
    columns: int
    segments: tuple[StripSegment, ...]
    inputs: Indices | None
    data: Array  # uint8 [strip, byte]


def pack_matrix(weight: PackedWeight, isa: Isa, arena: Arena, workers: Executor) -> Matrix:
    weight = regular(weight)
    segments, strip_bytes = [], 0
    for segment in weight.segments:
        columns, size = block_shape(segment.encoding)
        segments.append(StripSegment(segment.encoding, segment.columns, strip_bytes))
        strip_bytes += segment.columns // columns * size * isa.strip
    data = arena.zeros((-(-weight.rows // isa.strip), strip_bytes))
    ends = [segment.at for segment in segments[1:]] + [strip_bytes]
    step = max(1, SLAB_CODES // (weight.columns * isa.strip))

    def pack_slab(first: int) -> None:
        strips = data[first : first + step]
        # The last strip is filled up with copies of the last row, whose results are not stored.
        rows = np.arange(first * isa.strip, (first + len(strips)) * isa.strip).clip(max=weight.rows - 1)
        for source, segment, end in zip(weight.segments, segments, ends):
            slab, out = source.slab(rows), strips[:, segment.at : end]
            if isinstance(source.encoding, Plain):
                _pack_values(slab.codes, out, isa)
            else:
                _pack_codes(slab, source.encoding, out, isa)

    list(workers.map(pack_slab, range(0, len(data), step)))
    return Matrix(weight.rows, weight.columns, tuple(segments), weight.inputs, data)


def _pack_values(values: Array, out: Array, isa: Isa) -> None:
    """Columns follow one another, except that bfloat16 ones go in pairs, each half of a 32-bit lane."""
    word = np.uint16 if values.dtype == np.float16 else np.uint32
    words = np.ascontiguousarray(values).view(word).reshape(len(out), isa.strip, -1)
    out.view(word).reshape(len(out), -1, isa.strip)[...] = words.transpose(0, 2, 1)


def _pack_codes(slab: Slab, encoding: Encoding, out: Array, isa: Isa) -> None:
    by_columns = slab.codes.strides[0] == 1
    codes = slab.codes if by_columns or slab.codes.strides[1] == 1 else np.ascontiguousarray(slab.codes)
    dtypes = encoding.scale_dtype, "uint8" if encoding.offset == "zero" else encoding.scale_dtype, "uint8", "uint8"
    header = [None if field is None else field.astype(dtype, "C", copy=False) for field, dtype in zip(slab[1:], dtypes)]
    quads = np.empty(UNIT * isa.strip, np.uint8)
    pack: Callable[..., None] = as_function(isa, pack_strips, encoding=encoding, by_columns=by_columns)
    pack(
        address(out), len(out), out.strides[0], codes.shape[1], address(codes), codes.strides[by_columns],
        *(0 if field is None else address(field) for field in header), address(quads),
    )  # fmt: skip


def pack_strips(
    out: V, strips: V, strip_bytes: V, columns: V, codes: V, stride: V, scales: V, offsets: V, sub_scales: V,
    sub_offsets: V, quads: V, *, isa: Isa, encoding: Encoding, by_columns: bool,
) -> None:  # fmt: skip
    """Kernel: a slab into its strips. `stride` is that of the codes' slower dimension."""
    layout, rows = Layout(encoding), isa.strip
    blocks, units = columns // layout.columns, layout.columns // UNIT
    for strip in loop(0, strips):
        for index in loop(0, blocks):
            block = out + strip * strip_bytes + index * (layout.size * rows)
            for row in loop(0, rows):
                entry = (strip * rows + row) * blocks + index
                _pack_header(block, row, entry, (scales, offsets), (sub_scales, sub_offsets), layout, rows)
            for unit in loop(0, units):
                column = index * layout.columns + unit * UNIT
                if by_columns:
                    _quads_from_columns(quads, codes + column * stride + strip * rows, stride, rows)
                else:
                    _quads_from_rows(quads, codes + strip * rows * stride + column, stride, rows)
                vectors = [const(0, I32, rows)] * encoding.bits
                for quad, parts in enumerate(pieces(encoding.bits)):
                    words = load(quads + quad * 4 * rows, I32, rows)
                    for vector, position, shift, width in parts:
                        vectors[vector] |= (words >> shift & 0x01010101 * (2**width - 1)) << position
                for vector, value in enumerate(vectors):
                    store(block + (layout.codes_at + (unit * encoding.bits + vector) * 4) * rows, value)


def _pack_header(block: V, row: V, entry: V, firsts: tuple[V, V], subs: tuple[V, V], layout: Layout, rows: int) -> None:
    for source, at, size in zip(firsts, (0, layout.offsets_at), (layout.scale_size, layout.offset_size)):
        for factor in range(layout.factors if size else 0):
            value = load(source + (entry * layout.factors + factor) * size, _WORDS[size])
            store(block + (at + factor * size) * rows + row * size, value)
    bits, pending, filled, word = layout.encoding.sub_bits, const(0), 0, 0
    for sub in range(layout.subs):
        value = load(subs[sub // layout.groups] + entry * layout.groups + sub % layout.groups, I8)
        pending, filled = pending | (value.to(I64) & (2**bits - 1)) << filled, filled + bits
        while filled >= 32 or (filled > 0 and sub == layout.subs - 1):
            store(block + (layout.subs_at + word * 4) * rows + row * 4, pending.to(I32))
            pending, filled, word = pending >> 32, filled - 32, word + 1


def _quads_from_rows(quads: V, source: V, stride: V, rows: int) -> None:
    for row in loop(0, rows):
        for quad in range(QUADS):
            store(quads + row * 4 + quad * 4 * rows, load(source + row * stride + quad * 4, I32))


def _quads_from_columns(quads: V, source: V, stride: V, rows: int) -> None:
    for quad in loop(0, QUADS):
        words = const(0, I32, rows)
        for byte in range(4):
            words |= load(source + (quad * 4 + byte) * stride, I8, rows).to(I32, signed=False) << 8 * byte
        store(quads + quad * 4 * rows, words)
