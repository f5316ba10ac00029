"""Elementary functions, and conversions to and from narrow floats, on vectors of float32."""

from __future__ import annotations

import math

from qserve_core import Activation

from .emit import F16, F32, I8, I16, I32, Kind, V, load
from .isa import Isa

LOG2_E = math.log2(math.e)
ROUNDER = 12582912.0  # adding 1.5 * 2**23 rounds to an integer, and leaves it in the low bits
ROUNDER_BITS = 0x4B400000
# A minimax fit of (2**x - 1) / x from -0.5 to 0.5, highest power first.
_EXP2 = (0.00132647273, 0.00967151305, 0.0555073375, 0.240222421, 0.693146978)
# Abramowitz and Stegun, formula 7.1.26.
_ERF = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)
# Mantissa bits, exponent bias and largest value.
_NARROW = {"float16": (10, 15, 65504.0), "fp8_e5m2": (2, 15, 57344.0), "fp8_e4m3": (3, 7, 448.0)}
STORAGE: dict[str, Kind] = {"float32": I32, "float16": I16, "bfloat16": I16, "fp8_e5m2": I8, "fp8_e4m3": I8}


def _polynomial(x: V, coefficients: tuple[float, ...]) -> V:
    total = x.like(coefficients[0])
    for coefficient in coefficients[1:]:
        total = total.fma(x, coefficient)
    return total


def exp2(x: V) -> V:
    """2**x, for x from -126 to 126. It is exactly 1 at 0, and NaN for NaN."""
    rounded = x + ROUNDER
    return _polynomial(x - (rounded - ROUNDER), (*_EXP2, 1.0)) * ((rounded.view(I32) + 127) << 23).view(F32)


def softmax_weight(x: V) -> V:
    """2**x for x up to 0, and exactly 0 where that is too small to matter, so that no subnormals arise."""
    return (x < -60.0).where(x.like(0.0), exp2(x))


def exp(x: V) -> V:
    return exp2((x * LOG2_E).max(-120.0).min(120.0))


def sigmoid(x: V) -> V:
    return x.like(1.0) / (exp(x * -1.0) + 1.0)


def soft_cap(x: V, cap: V | float) -> V:
    """cap * tanh(x / cap)."""
    return sigmoid(x * (x.like(2.0) / cap)).fma(2.0, -1.0) * cap


def activate(x: V, activation: Activation) -> V:
    if activation == "gelu":
        z = x.math("fabs") * math.sqrt(0.5)
        t = x.like(1.0) / z.fma(0.3275911, 1.0)
        tail = _polynomial(t, _ERF) * t * exp(z * z * -1.0) * 0.5
        return x * (x < 0.0).where(tail, x.like(1.0) - tail)
    argument = x if activation == "silu" else x * (x * x).fma(0.044715, 1.0) * (2 * math.sqrt(2 / math.pi))
    return x / (exp(argument * -1.0) + 1.0)


def load_narrow(isa: Isa, address: V, dtype: str, lanes: int) -> V:
    bits = load(address, STORAGE[dtype], lanes)
    if dtype == "float32":
        return bits.view(F32)
    if dtype == "bfloat16":
        return (bits.to(I32, signed=False) << 16).view(F32)
    if dtype == "fp8_e4m3":  # the same fields, placed in a float16, stand for a 256th of the value
        half = (bits.to(I16) << 7) & ~0x4000
        return _from_half(isa, half | (half + 0x80) & 0x4000) * 256.0  # all ones carries, and stays NaN
    return _from_half(isa, bits if dtype == "float16" else bits.to(I16) << 8)


def _from_half(isa: Isa, bits: V) -> V:
    if isa.halves:
        return bits.view(F16).to(F32)
    moved = (bits.to(I32) << 13) & ~0x70000000
    return (moved & 0x0F800000).eq(0x0F800000).where((moved | 0x70000000).view(F32), moved.view(F32) * 2.0**112)


def narrowed(isa: Isa, x: V, dtype: str) -> V:
    """The bits of `x` rounded to `dtype`. The 8-bit types saturate."""
    if dtype == "float32":
        return x.view(I32)
    if dtype == "bfloat16":
        return _round_off(x.view(I32), 16).to(I16)
    if dtype == "float16" and isa.halves:
        return x.to(F16).view(I16)
    mantissa, bias, largest = _NARROW[dtype]
    limit = 65536.0 if dtype == "float16" else largest  # which rounds to infinity
    magnitude = _round_off((x.math("fabs").min(limit) * 2.0 ** (bias - 127)).view(I32), 23 - mantissa)
    sign_bit: int = STORAGE[dtype].width - 1
    return (magnitude.min((1 << sign_bit) - 1) | (x.view(I32) >> 31 << sign_bit)).to(STORAGE[dtype])


def _round_off(bits: V, count: int) -> V:
    """Drop low bits, rounding to the nearest even."""
    return (bits + (bits >> count & 1) + ((1 << count - 1) - 1)) >> count
