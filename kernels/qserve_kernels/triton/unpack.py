"""Reading the layout inside a kernel.

`rows` and `units` are index tensors of three dimensions, one of them along dimension 0 and the other along 1.
Dimension 2 is that of a unit's four words. `base` is a row, a multiple of 8, from which `rows` count.
"""

from __future__ import annotations

import triton
import triton.language as tl

from .. import columns
from . import layout
from .hardware import pick_bytes, rounded
from .layout import Strip

UNIT, BLOCK, BAND = tl.constexpr(columns.UNIT), tl.constexpr(columns.BLOCK), tl.constexpr(layout.BAND)


@triton.jit
def _load_plane(
    ptr: tl.tensor, strip: Strip, base: tl.tensor, rows: tl.tensor, units: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    at = (rows * strip.units + units) * WIDTH + tl.arange(0, WIDTH)[None, None, :]
    # Without the hint, a thread would take a 1-bit plane's words from several units, unlike those of other planes.
    return tl.load(tl.max_contiguous(ptr + base * strip.units * WIDTH + at, [1, 1, WIDTH]), units < strip.units, 0)


@triton.jit
def _load_field(
    ptr: tl.tensor, strip: Strip, base: tl.tensor, rows: tl.tensor, units: tl.tensor, SPAN: tl.constexpr,
    HALF: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The entries that cover one half of each unit, where there is one for every SPAN columns."""
    if SPAN < UNIT:
        count, entry = strip.units * 2, units * 2 + HALF
    else:
        count, entry = strip.units // (SPAN // UNIT), units // (SPAN // UNIT)
    at = (rows // BAND * count + entry) * BAND + rows % BAND
    return tl.load(ptr + base // BAND * count * BAND + at, units < strip.units, 0)


@triton.jit
def fetch(strip: Strip, base: tl.tensor, rows: tl.tensor, units: tl.tensor) -> tl.tuple:
    """All the loads for some units, and no arithmetic on them. Units past the end are worth zero."""
    planes: tl.tuple = ()
    blocks: tl.tuple = ()
    groups: tl.tuple = ()
    for i in tl.static_range(len(strip.planes)):
        planes += (_load_plane(strip.planes[i], strip, base, rows, units, strip.WIDTHS[i]),)
    BLOCKS: tl.constexpr = (len(strip.fields) + 1) // 2 if strip.TWO_LEVEL else 0
    for i in tl.static_range(BLOCKS):
        blocks += (_load_field(strip.fields[i], strip, base, rows, units, BLOCK, 0),)
    for half in tl.static_range(2 if strip.GROUP == 16 else 1):
        for i in tl.static_range(BLOCKS, len(strip.fields)):
            groups += (_load_field(strip.fields[i], strip, base, rows, units, strip.GROUP, half),)
    return planes, blocks, groups


@triton.jit
def _look_up(quad: tl.tensor, CODEBOOK: tl.tuple) -> tl.tensor:
    choices = pick_bytes(quad | quad >> 4, 0, 0x4420)  # a code in each nibble
    low = pick_bytes(CODEBOOK[0], CODEBOOK[1], choices & 0x7777)
    high = pick_bytes(CODEBOOK[2], CODEBOOK[3], choices & 0x7777)
    return pick_bytes(low, high, choices >> 1 & 0x4444 | 0x3210)


@triton.jit
def _plane_bits(words: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    A: tl.constexpr = words.shape[0]
    B: tl.constexpr = words.shape[1]
    WIDTH: tl.constexpr = words.shape[2]
    if WIDTH == 2:
        words = tl.reshape(tl.permute(tl.join(words, words >> 2), 0, 1, 3, 2), A, B, 4)
    elif WIDTH == 1:
        words = words >> tl.arange(0, 4)[None, None, :]
    return words >> 4 * HALF & (2**WIDTH - 1) * 0x01010101


@triton.jit
def quads(strip: Strip, fetched: tl.tuple, HALF: tl.constexpr) -> tl.tensor:
    """The four quads of one half of each unit. Their bytes are unsigned."""
    planes = fetched[0]
    quad = _plane_bits(planes[len(planes) - 1], HALF)
    for i in tl.static_range(len(planes) - 2, -1, -1):
        quad = quad << strip.WIDTHS[i] | _plane_bits(planes[i], HALF)
    if len(strip.CODEBOOK) > 0:
        quad = _look_up(quad, strip.CODEBOOK)
    return quad


@triton.jit
def factors(strip: Strip, fetched: tl.tuple, HALF: tl.constexpr) -> tl.tuple:
    """The scale and offset of one half of each unit, whose values are then scale * byte - offset."""
    blocks, groups = fetched[1], fetched[2]
    AT: tl.constexpr = HALF * len(groups) // 2 if strip.GROUP == 16 else 0
    if len(strip.fields) == 3:
        scale, offset = (groups[AT] & 15).to(tl.float32), (groups[AT] >> 4).to(tl.float32)
    elif strip.MIDDLE > 0:
        scale, offset = groups[AT].to(tl.float32), strip.MIDDLE
    else:
        scale, offset = groups[AT].to(tl.float32), groups[AT + 1].to(tl.float32)
    if strip.TWO_LEVEL:
        scale *= blocks[0].to(tl.float32)
    if strip.MIDDLE > 0 or strip.ZERO_POINTS:
        offset *= scale
    elif strip.TWO_LEVEL:
        offset *= blocks[1].to(tl.float32)
    return scale, offset


@triton.jit
def _half_values(strip: Strip, fetched: tl.tuple, HALF: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """[rows, units, c, e, m], in the terms of the layout."""
    quad = quads(strip, fetched, HALF)
    scale, offset = factors(strip, fetched, HALF)
    values: tl.tuple = ()
    for i in tl.static_range(4):
        # 2**23 + byte, put together bit by bit, costs less than a conversion.
        byte = (quad >> 8 * i & 255 | 0x4B000000).to(tl.float32, bitcast=True) - 8388608.0
        values += (rounded(byte * scale - offset, dtype),)
    return tl.join(tl.join(values[0], values[2]), tl.join(values[1], values[3]))


@triton.jit
def load_plain(strip: Strip, base: tl.tensor, rows: tl.tensor, stored: tl.tensor) -> tl.tensor:
    width = strip.units * UNIT
    return tl.load(strip.planes[0] + base * width + (rows * width + stored), stored < width, 0.0)


@triton.jit
def tile_values(
    strip: Strip, base: tl.tensor, rows: tl.tensor, unit: tl.tensor, COLUMNS: tl.constexpr, dtype: tl.constexpr
) -> tl.tensor:
    """The [rows, COLUMNS] values from a unit on. Here `rows` has one dimension."""
    if strip.GROUP == 0:
        values = rounded(load_plain(strip, base, rows[:, None], unit * UNIT + tl.arange(0, COLUMNS)[None, :]), dtype)
    else:
        fetched = fetch(strip, base, rows[:, None, None], unit + tl.arange(0, COLUMNS // UNIT)[None, :, None])
        values = tl.join(_half_values(strip, fetched, 0, dtype), _half_values(strip, fetched, 1, dtype))
        values = tl.reshape(tl.permute(values, 0, 1, 5, 4, 2, 3), rows.shape[0], COLUMNS)
    return values
