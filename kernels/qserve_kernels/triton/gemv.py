"""The matrix-vector kernel.

A thread owns one unit of each of a few rows. It rounds its 32 inputs to int16, with a step of their own, and sums
their products with the codes as integers. Tensors are [unit, row, word]: Triton spreads threads along dimension 0, so
nothing passes through shared memory before the last sum.
"""

from __future__ import annotations

import triton
import triton.language as tl

from .epilogue import Output, finish_product
from .hardware import dot_bytes, release_next, wait_previous
from .layout import Strip
from .unpack import UNIT, factors, fetch, load_plain, quads

RUN = tl.constexpr(8)  # 16-bit values in one load, which is also a thread's share of a row of plain values


@triton.jit
def _fetch(strip: Strip, base: tl.tensor, turn: tl.tensor, ROWS: tl.constexpr, LANES: tl.constexpr) -> tl.tuple:
    rows, lanes = tl.arange(0, ROWS)[None, :, None], turn * LANES + tl.arange(0, LANES)[:, None, None]
    if strip.GROUP == 0:
        fetched = load_plain(strip, base, rows, lanes * RUN + tl.arange(0, RUN)[None, None, :])
    else:
        fetched = fetch(strip, base, rows, lanes)
    return fetched


@triton.jit
def _inputs(x_ptr: tl.tensor, norm_ptr: tl.tensor, strip: Strip, stored: tl.tensor) -> tl.tuple:
    """A run of inputs for each lane, times the norm's weights, and the sum of their squares before that."""
    stored += tl.arange(0, RUN)[None, None, :]
    at, live = strip.start * UNIT + stored, stored < strip.units * UNIT
    x = tl.load(x_ptr + at, live, 0.0).to(tl.float32)
    squares = tl.sum(x * x, 2, keep_dims=True)
    if norm_ptr is not None:
        x *= tl.load(norm_ptr + at, live, 0.0).to(tl.float32)
    return x, squares


@triton.jit
def _int16_pairs(first: tl.tensor, second: tl.tensor, inverse_step: tl.tensor) -> tl.tuple:
    """The inputs of half a unit, as they meet bytes 0 and 1 of each quad, and bytes 2 and 3."""
    # Adding 1.5 * 2**23 leaves the nearest integer in the low bits.
    first = (first * inverse_step + 12582912.0).to(tl.int32, bitcast=True)
    second = (second * inverse_step + 12582912.0).to(tl.int32, bitcast=True)
    return tl.split(tl.reshape(first & 0xFFFF | second << 16, first.shape[0], 1, 4, 2))


@triton.jit
def _packed_products(
    x_ptr: tl.tensor, norm_ptr: tl.tensor, strip: Strip, fetched: tl.tuple, units: tl.tensor
) -> tl.tuple:
    runs: tl.tuple = ()
    squares, largest = 0.0, 1e-30
    for i in tl.static_range(UNIT // RUN):
        x, run_squares = _inputs(x_ptr, norm_ptr, strip, units * UNIT + i * RUN)
        runs += (x,)
        squares, largest = squares + run_squares, tl.maximum(largest, tl.abs(x))
    step = tl.max(largest, 2, keep_dims=True) * (1 / 32767)
    zero = tl.zeros(step.shape, tl.int32)
    products, dots, sums = 0.0, zero, zero
    for half in tl.static_range(2):
        low, high = _int16_pairs(runs[2 * half], runs[2 * half + 1], 1 / step)
        dots = dot_bytes(low, high, quads(strip, fetched, half), dots)
        sums = dot_bytes(low, high, zero + 0x01010101, sums)
        if half == 1 or strip.GROUP == 16:
            scale, offset = factors(strip, fetched, half)
            products += tl.sum(dots, 2, keep_dims=True).to(tl.float32) * scale
            products -= tl.sum(sums, 2, keep_dims=True).to(tl.float32) * offset
            dots, sums = zero, zero
    return products * tl.where(squares == squares, step, squares), squares  # integers would lose a NaN


@triton.jit
def _products(
    x_ptr: tl.tensor, norm_ptr: tl.tensor, strip: Strip, fetched: tl.tuple, turn: tl.tensor, LANES: tl.constexpr
) -> tl.tuple:
    """Each lane's share of each row's result, and of the sum of the squared inputs."""
    lanes = turn * LANES + tl.arange(0, LANES)[:, None, None]
    if strip.GROUP == 0:
        x, squares = _inputs(x_ptr, norm_ptr, strip, lanes * RUN)
        products = tl.sum(fetched.to(tl.float32) * x, 2, keep_dims=True)
    else:
        products, squares = _packed_products(x_ptr, norm_ptr, strip, fetched, lanes)
    return products, squares


@triton.jit
def gemv_kernel(
    x_ptr: tl.tensor, width: tl.tensor, norm_ptr: tl.tensor, epsilon: tl.tensor, strips: tl.tuple, bias_ptr: tl.tensor,
    out: Output, chosen_ptr: tl.tensor, member_rows: tl.tensor, FANOUT: tl.constexpr, ROWS: tl.constexpr,
    LANES: tl.constexpr, LONG: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Output row `t` is input row `t // FANOUT`, after an RMS norm, times member `chosen[t]` unless that is -1.

    LONG says whether any strip takes the lanes more than one turn.
    """
    block, token = tl.program_id(0), tl.program_id(1)
    base = block.to(tl.int64) * ROWS
    release_next(OVERLAP)
    if chosen_ptr is not None:
        wait_previous(OVERLAP)
        member = tl.load(chosen_ptr + token)
        if member < 0:
            return
        base += member.to(tl.int64) * member_rows
    fetched = _fetch(strips[0], base, 0, ROWS, LANES)
    if chosen_ptr is None:
        wait_previous(OVERLAP)

    x_ptr += token // FANOUT * width
    total, squares = tl.zeros((LANES, ROWS, 1), tl.float32), tl.zeros((LANES, 1, 1), tl.float32)
    for i in tl.static_range(len(strips)):  # each turn's loads start before the arithmetic of the turn before
        last = 0
        if LONG:
            last = (strips[i].units * (UNIT // RUN if strips[i].GROUP == 0 else 1) - 1) // LANES
            for turn in range(last):
                upcoming = _fetch(strips[i], base, turn + 1, ROWS, LANES)
                shares = _products(x_ptr, norm_ptr, strips[i], fetched, turn, LANES)
                total, squares, fetched = total + shares[0], squares + shares[1], upcoming
        current = fetched
        if i + 1 < len(strips):
            fetched = _fetch(strips[i + 1], base, 0, ROWS, LANES)
        last_shares = _products(x_ptr, norm_ptr, strips[i], current, last, LANES)
        total, squares = total + last_shares[0], squares + last_shares[1]

    y = tl.reshape(tl.sum(total, 0), 1, ROWS)
    if norm_ptr is not None:  # the norm's divisor is one number, so it can come last
        y *= tl.rsqrt(tl.sum(squares, 0) / width + epsilon)
    finish_product(out, y, token, True, bias_ptr, base, block)
