"""Unpacking the block types whose codes are plain integers. Each takes [blocks, bytes] and gives flat arrays."""

from __future__ import annotations

import numpy as np

from qserve_core import Array, Slab

from .bits import fields, halves, interleave, merged, split


def q4_0(blocks: Array) -> Slab:
    scales, codes = split(blocks, 2, 16)
    return Slab(fields(codes, 4, 16), halves(scales))


def q4_1(blocks: Array) -> Slab:
    scales, lowest, codes = split(blocks, 2, 2, 16)
    return Slab(fields(codes, 4, 16), halves(scales), -halves(lowest))


def _five_bits(low: Array, high: Array) -> Array:
    fifth = np.unpackbits(high, bitorder="little")
    fifth *= 16
    return merged(fields(low, 4, 16), fifth)


def q5_0(blocks: Array) -> Slab:
    scales, high, low = split(blocks, 2, 4, 16)
    return Slab(_five_bits(low, high), halves(scales))


def q5_1(blocks: Array) -> Slab:
    scales, lowest, high, low = split(blocks, 2, 2, 4, 16)
    return Slab(_five_bits(low, high), halves(scales), -halves(lowest))


def q8_0(blocks: Array) -> Slab:
    scales, codes = split(blocks, 2, 32)
    codes ^= 128
    return Slab(codes, halves(scales))


def q2_k(blocks: Array) -> Slab:
    factors, codes, scales, offsets = split(blocks, 16, 64, 2, 2)
    return Slab(fields(codes, 2, 32), halves(scales), halves(offsets), factors & 15, factors >> 4)


def q3_k(blocks: Array) -> Slab:
    high, low, factors_low, factors_high, scales = split(blocks, 32, 64, 8, 4, 2)
    factors = merged(fields(factors_low, 4, 8), fields(factors_high, 2, 4, shift=4)).view(np.int8) - 32
    return Slab(merged(fields(low, 2, 32), fields(high, 1, 32, shift=2)), halves(scales), None, factors)


def _six_bit_factors(first: Array, last_low: Array) -> Array:
    """Eight a block: the first four lend their spare top bits to the last four."""
    return interleave(4, first & 63, last_low | (first >> 2 & 48))


def _with_k_factors(codes: Array, blocks: Array) -> Slab:
    scales, offsets, sub_scales, sub_offsets, rest = split(blocks, 2, 2, 4, 4, 4)
    sub_scales, sub_offsets = _six_bit_factors(sub_scales, rest & 15), _six_bit_factors(sub_offsets, rest >> 4)
    return Slab(codes, halves(scales), halves(offsets), sub_scales, sub_offsets)


def q4_k(blocks: Array) -> Slab:
    (codes,) = split(blocks[:, 16:], 128)
    return _with_k_factors(fields(codes, 4, 32), blocks)


def q5_k(blocks: Array) -> Slab:
    high, low = split(blocks[:, 16:], 32, 128)
    return _with_k_factors(merged(fields(low, 4, 32), fields(high, 1, 32, shift=4)), blocks)


def q6_k(blocks: Array) -> Slab:
    low, high, factors, scales = split(blocks, 128, 64, 16, 2)
    return Slab(merged(fields(low, 4, 64), fields(high, 2, 32, shift=4)), halves(scales), None, factors.view(np.int8))


def _ternary(digits: Array, scales: Array) -> Slab:
    # scale * (digit - 1) is -scale * ((3 - digit) - 2), which also holds the spare digit 3 in two bits.
    return Slab(digits ^ 3, -halves(scales).repeat(2))


def tq1_0(blocks: Array) -> Slab:
    def digits(member: Array, run: int, count: int) -> Array:
        """A byte is a fraction of 256 in base 3. Multiplying by 3 pushes its leading digit out."""
        shifted = (member * 3**place for place in range(count))
        planes = ((plane > 85).view(np.uint8) + (plane > 170) for plane in shifted)
        return interleave(run, *planes).reshape(len(blocks), run * count)

    first, second, third, scales = split(blocks, 32, 16, 4, 2)
    return _ternary(np.hstack([digits(first, 32, 5), digits(second, 16, 5), digits(third, 4, 4)]), scales)


def tq2_0(blocks: Array) -> Slab:
    digits, scales = split(blocks, 64, 2)
    return _ternary(fields(digits, 2, 32), scales)
