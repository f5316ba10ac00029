"""The KV cache, [pages, keys or values, heads, PAGE, head_dim], and the kernel that norms, rotates and fills it.

8-bit floats are converted bit by bit, since cards before sm_89 have no e4m3.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .. import runner
from .hardware import rounded, take_turn
from .rows import StoredNorm

PAGE = tl.constexpr(runner.PAGE)


class Cache(NamedTuple):
    """One layer's cache, as a kernel argument."""

    ptr: Tensor
    DTYPE: tl.constexpr
    HEADS: tl.constexpr
    DIM: tl.constexpr
    PADDED_DIM: tl.constexpr


@triton.jit
def address(cache: Cache, page: tl.tensor, SIDE: tl.constexpr, head: tl.tensor, offset: tl.tensor) -> tl.tensor:
    """Where a key (side 0) or a value (side 1) starts."""
    return cache.ptr + (((page.to(tl.int64) * 2 + SIDE) * cache.HEADS + head) * PAGE + offset) * cache.DIM


@triton.jit
def _to_byte(x: tl.tensor, FRACTION: tl.constexpr, BIAS: tl.constexpr, LARGEST: tl.constexpr) -> tl.tensor:
    """The nearest 8-bit float with so many bits of fraction, ties to even."""
    size = tl.minimum(tl.abs(x), LARGEST)
    bits = size.to(tl.int32, bitcast=True)
    DROPPED: tl.constexpr = 23 - FRACTION
    normal = (bits + (1 << DROPPED - 1) - 1 + (bits >> DROPPED & 1) >> DROPPED) - (127 - BIAS << FRACTION)
    subnormal = (size + (1 << DROPPED + 1 - BIAS)).to(tl.int32, bitcast=True) & 127  # the sum does the rounding
    byte = tl.where(x == x, tl.where(size * (1 << BIAS - 1) < 1.0, subnormal, normal), 127)
    return (byte | x.to(tl.int32, bitcast=True) >> 24 & 128).to(tl.uint8)


@triton.jit
def _encode(cache: Cache, x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if cache.DTYPE == "fp8_e4m3":
        x = _to_byte(x, 3, 7, 448.0)
    elif cache.DTYPE == "fp8_e5m2":
        x = _to_byte(x, 2, 15, 57344.0)
    else:
        x = rounded(x, dtype)
    return x


@triton.jit
def decode(cache: Cache, x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if cache.DTYPE == "fp8_e4m3":
        x = x.to(tl.int32)
        bits = tl.where((x & 127) == 127, 0x7E00, (x & 128) << 8 | (x & 127) << 7)
        x = bits.to(tl.int16).to(tl.float16, bitcast=True) * 256.0  # the exponents' biases differ by 8
    elif cache.DTYPE == "fp8_e5m2":
        x = (x.to(tl.int16) << 8).to(tl.float16, bitcast=True)
    return rounded(x, dtype)


@triton.jit
def _mean(x: tl.tensor, HEADS: tl.constexpr, DIM: tl.constexpr, WHOLE: tl.constexpr) -> tl.tensor:
    mean = tl.sum(x, 1, keep_dims=True) / DIM
    if WHOLE:
        mean = tl.sum(mean, 0, keep_dims=True) / HEADS
    return mean


@triton.jit
def _load_heads(
    ptr: tl.tensor, cache: Cache, norm: StoredNorm, turns_ptr: tl.tensor, HALF: tl.constexpr, HEADS: tl.constexpr,
    PADDED_HEADS: tl.constexpr, WHOLE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """One token's heads, normalized and rotated, with their indices and the mask of those that exist."""
    heads, dims = tl.arange(0, PADDED_HEADS)[:, None], tl.arange(0, cache.PADDED_DIM)[None, :]
    live = (heads < HEADS) & (dims < cache.DIM)
    own = heads * cache.DIM + dims
    partner, turning = own + tl.where(dims < HALF, HALF, -HALF), dims < 2 * HALF
    x = tl.load(ptr + own, live, 0.0).to(tl.float32)
    other = tl.load(ptr + partner, live & turning, 0.0).to(tl.float32)
    if norm is not None:
        if norm.CENTERED:
            mean = _mean(x, HEADS, cache.DIM, WHOLE)
            x, other = tl.where(live, x - mean, 0.0), other - mean
        factor = tl.rsqrt(_mean(x * x, HEADS, cache.DIM, WHOLE) + norm.epsilon)
        x *= factor * tl.load(norm.weight + own, live, 0.0)
        other *= factor * tl.load(norm.weight + partner, live & turning, 0.0)
    if turns_ptr is not None:
        cos = tl.load(turns_ptr + dims % HALF, turning, 1.0)
        sin = tl.load(turns_ptr + HALF + dims % HALF, turning, 0.0)
        x = x * cos + other * tl.where(dims < HALF, -sin, sin)
    return x, heads, dims, live


@triton.jit
def _store_heads(cache: Cache, slot: tl.tensor, SIDE: tl.constexpr, loaded: tl.tuple) -> None:
    x, heads, dims, live = loaded
    ptr = address(cache, slot // PAGE, SIDE, heads, slot % PAGE) + dims
    tl.store(ptr, _encode(cache, x, ptr.dtype.element_ty), tl.where(live, slot, -1) >= 0)


@triton.jit
def store_kernel(
    qkv_ptr: tl.tensor, positions_ptr: tl.tensor, slots_ptr: tl.tensor, turns_ptr: tl.tensor, q_norm: StoredNorm,
    k_norm: StoredNorm, q_ptr: tl.tensor, cache: Cache, HALF: tl.constexpr, HEADS: tl.constexpr,
    PADDED_HEADS: tl.constexpr, PADDED_KV_HEADS: tl.constexpr, WHOLE: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Two programs for each token: one writes its queries, and one its keys and values.

    `turns` holds HALF cosines and HALF sines for each position. WHOLE takes a norm's statistics over all heads.
    """
    take_turn(OVERLAP)
    token = tl.program_id(0).to(tl.int64)
    qkv_ptr += token * ((HEADS + 2 * cache.HEADS) * cache.DIM)
    if turns_ptr is not None:
        turns_ptr += tl.load(positions_ptr + token).to(tl.int64) * (2 * HALF)
    if tl.program_id(1) == 0:
        q, heads, dims, live = _load_heads(qkv_ptr, cache, q_norm, turns_ptr, HALF, HEADS, PADDED_HEADS, WHOLE)
        tl.store(q_ptr + (token * HEADS + heads) * cache.DIM + dims, rounded(q, q_ptr.dtype.element_ty), live)
    else:
        slot, k_ptr = tl.load(slots_ptr + token), qkv_ptr + HEADS * cache.DIM
        keys = _load_heads(k_ptr, cache, k_norm, turns_ptr, HALF, cache.HEADS, PADDED_KV_HEADS, WHOLE)
        values = _load_heads(k_ptr + cache.HEADS * cache.DIM, cache, None, None, 0, cache.HEADS, PADDED_KV_HEADS, False)
        _store_heads(cache, slot, 0, keys)
        _store_heads(cache, slot, 1, values)
