"""Unpacking the block types whose codes index a codebook. Each takes [blocks, bytes] and gives flat arrays.

The grid types store an index for every four or eight values. Their grids come from the `gguf` package, and become
tables of codes with one word for each point. A code is twice its magnitude's rank, plus one if it is negative.
"""

from __future__ import annotations

import functools

import numpy as np

from qserve_core import Array, Slab

from .bits import fields, halves, merged, split


def _with_signs(*magnitudes: int) -> tuple[int, ...]:
    return tuple(value for magnitude in magnitudes for value in (magnitude, -magnitude))


IQ1_S_CODEBOOK = (-7, 1, 9)  # eighths: -1, 0 and 1, each moved up by 1/8
IQ1_M_CODEBOOK = (-7, -9, 1, -1, 9, 7)  # the same, moved up and down in turn
IQ2_CODEBOOK = _with_signs(8, 25, 43)
IQ3_XXS_CODEBOOK = _with_signs(4, 12, 20, 28, 36, 44, 52, 62)
IQ3_S_CODEBOOK = _with_signs(1, 3, 5, 7, 9, 11, 13, 15)
IQ4_CODEBOOK = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
FP4_CODEBOOK = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)

_EACH_BYTE = np.uint64(0x0101010101010101)


@functools.cache
def _grid(name: str) -> Array:
    from gguf import quants

    reference = getattr(quants, name)
    reference.init_grid()
    ranks = np.searchsorted(reference.grid_map, reference.grid).reshape(reference.grid_shape)
    table: Array = (2 * ranks).astype(np.uint8).view(f"u{ranks.shape[1]}").reshape(-1)
    return table


def _signed_points(grid: str, points: Array, signs: Array) -> Array:
    return merged(_grid(grid).take(points).view(np.uint8), np.unpackbits(signs, bitorder="little"))


def _with_parity(seven_signs: Array) -> Array:
    """The eighth sign makes the number of negative values even."""
    signs: Array = seven_signs.astype(np.uint8).reshape(-1) & 127
    return merged(signs, np.bitwise_count(signs) << 7)


def _word_fields(words: Array, bits: int) -> Array:
    """The four lowest fields of each word, with the higher bits left on."""
    return np.stack([words >> bits * place for place in range(4)], axis=1).reshape(-1)


def _nine_or_more_bits(low: Array, high: Array) -> Array:
    return merged(high.astype(np.uint16) << 8, low)


def _odd(factors: Array) -> Array:
    odd: Array = factors.astype(np.int8) * 2 + 1
    return odd


def _divided(scales: Array, divisor: int) -> Array:
    """In float32, since small float16 scales would lose their last bits."""
    return halves(scales).astype(np.float32) / divisor


def iq1_s(blocks: Array) -> Slab:
    scales, low, rest = split(blocks, 2, 32, 16)
    words = rest.view(np.uint16)
    codes = _grid("IQ1_S").take(_nine_or_more_bits(low, _word_fields(words, 3) & 7)) >> 1
    # A group that is moved down is the negative of its mirror image moved up, which saves a bit.
    down, factors = words >= 0x8000, _odd(words >> 12 & 7)
    codes = np.where(down.repeat(4), 2 * _EACH_BYTE - codes, codes)
    return Slab(codes.view(np.uint8), _divided(scales, 8), None, np.where(down, -factors, factors))


def iq1_m(blocks: Array) -> Slab:
    low, high, rest = split(blocks, 32, 16, 8)
    nibbles, words = fields(high, 4, 1), rest.view(np.uint16)
    codes = merged(_grid("IQ1_M").take(_nine_or_more_bits(low, nibbles & 7)), (nibbles >> 3) * _EACH_BYTE)
    scales = functools.reduce(merged, (words[place::4] >> 12 << 4 * place for place in range(4)))
    return Slab(codes.view(np.uint8), _divided(scales, 8), None, _odd(_word_fields(words, 3) & 7))


def _extra_small(grid: str, points: Array, words: Array, scales: Array) -> Slab:
    """Each word holds a group's 28 signs and its factor."""
    codes = _signed_points(grid, points, _with_parity(_word_fields(words, 7)))
    return Slab(codes, scales, None, _odd(words >> 28))


def iq2_xxs(blocks: Array) -> Slab:
    scales, groups = split(blocks, 2, 64)
    points, words = split(groups.reshape(-1, 8), 4, 4)
    return _extra_small("IQ2_XXS", points, words.view(np.uint32), _divided(scales, 8))


def iq2_xs(blocks: Array) -> Slab:
    scales, rest, factors = split(blocks, 2, 64, 8)
    words = rest.view(np.uint16)
    codes = _signed_points("IQ2_XS", words & 511, _with_parity(words >> 9))
    return Slab(codes, _divided(scales, 8), None, _odd(fields(factors, 4, 1)))


def iq2_s(blocks: Array) -> Slab:
    scales, low, signs, high, factors = split(blocks, 2, 32, 32, 8, 8)
    codes = _signed_points("IQ2_S", _nine_or_more_bits(low, fields(high, 2, 1)), signs)
    return Slab(codes, _divided(scales, 8), None, _odd(fields(factors, 4, 1)))


def iq3_xxs(blocks: Array) -> Slab:
    scales, points, words = split(blocks, 2, 64, 32)
    return _extra_small("IQ3_XXS", points, words.view(np.uint32), _divided(scales, 4))


def iq3_s(blocks: Array) -> Slab:
    scales, low, high, signs, factors = split(blocks, 2, 64, 8, 32, 4)
    codes = _signed_points("IQ3_S", _nine_or_more_bits(low, np.unpackbits(high, bitorder="little")), signs)
    return Slab(codes, halves(scales), None, _odd(fields(factors, 4, 1)))


def iq4_xs(blocks: Array) -> Slab:
    scales, high, low, codes = split(blocks, 2, 2, 4, 128)
    factors = merged(fields(low, 4, 1), fields(high, 2, 1, shift=4)).view(np.int8) - 32
    return Slab(fields(codes, 4, 16), halves(scales), None, factors)


def mxfp4(blocks: Array) -> Slab:
    from gguf.quants import MXFP4

    exponents, codes = split(blocks, 1, 16)
    return Slab(fields(codes, 4, 16), MXFP4.e8m0_to_fp32_half(np.arange(256, dtype=np.uint8)).take(exponents))


def nvfp4(blocks: Array) -> Slab:
    from gguf.quants import NVFP4

    scales, codes = split(blocks, 4, 32)
    return Slab(fields(codes, 4, 8), NVFP4.ue4m3_to_fp32(np.arange(256, dtype=np.uint8)).astype("f2").take(scales))
