"""The kernel that picks a token from a row of logits, as `Draw` defines it."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple

from ..runner import NOT_FINITE, Draw
from .emit import F32, I32, I64, LANES, V, Var, const, fields, floats, lane_numbers, load, loop, store, when
from .functions import LOG2_E, softmax_weight
from .scheduler import F

WIDTH = 4 * LANES  # logits at a time
ONE_BITS = 0x3F800000
DRAW = struct.Struct("f4xqf4xf4xf4x")


class _DrawFields(NamedTuple):
    sharpness: V  # log2(e) / temperature, or 0 for the largest logit
    top_k: V
    top_p: V
    min_p: V
    uniform: V


def pack_request(draws: Sequence[Draw], vocabulary: int) -> bytes:
    """How many rows to sample, the size of the vocabulary, and then each row's `_DrawFields`."""
    packed = [
        DRAW.pack(
            min(LOG2_E / temperature, 1e30) if temperature else 0.0, min(top_k, vocabulary), top_p, min_p, uniform
        )
        for temperature, top_k, top_p, min_p, uniform in draws
    ]
    return struct.pack("qq", len(draws), vocabulary) + b"".join(packed)


class SampleArguments(NamedTuple, Generic[F]):
    logits: F
    stride: F
    request: F
    tokens: F


def sample(arguments: V, row: V, scratch: V) -> None:
    a = fields(SampleArguments, arguments)
    logits, size, draw = a.logits + row * a.stride, load(a.request + 8), fields(_DrawFields, a.request + 16, row)

    def each_vector(use: Callable[[V, V], None]) -> None:
        whole = size // WIDTH * WIDTH
        for at in loop(0, whole, WIDTH):
            use(at, floats(logits + at * 4, WIDTH))
        use(whole, (lane_numbers(WIDTH) < (size - whole).to(I32)).where(floats(logits + whole * 4, WIDTH), -math.inf))

    peak, place, finite = Var(const(-math.inf, F32, WIDTH)), Var(const(0, I32, WIDTH)), Var(const(1, I32, WIDTH))

    def track(at: V, values: V) -> None:
        larger = values > peak.get()
        place.set(larger.where(at.to(I32).splat(WIDTH), place.get()))
        peak.set(larger.where(values, peak.get()))
        finite.set((values < math.inf).where(finite.get(), 0))

    each_vector(track)
    largest = peak.get().fold(V.max)
    token = Var(peak.get().eq(largest).where(place.get() + lane_numbers(WIDTH), 2**31 - 1).fold(V.min).to(I64))
    usable = (finite.get().fold(V.min) > 0) & (largest > -math.inf)
    with when(usable & (draw.sharpness > 0)):
        each_vector(
            lambda at, values: store(scratch + at * 4, softmax_weight((values - largest) * draw.sharpness.as_float()))
        )
        _draw(scratch, size, draw, token)
    store(a.tokens + row * 8, usable.where(token.get(), NOT_FINITE))


def _draw(weights: V, size: V, draw: _DrawFields, token: Var) -> None:
    def kept(at: V, floor: V) -> V:
        values = floats(weights + at * 4, WIDTH)
        return (values >= floor).where(values, 0.0)

    def total(term: Callable[[V], V]) -> V:
        result = Var(const(0, F32, WIDTH))
        for at in loop(0, size, WIDTH):
            result.add(term(at))
        return result.get().sum()

    def raise_floor(enough: Callable[[V], V]) -> None:
        """Bisect for the highest floor that keeps enough. Positive floats are ordered as their bits are."""
        bits = Var(const(0, I32))
        for step in loop(0, ONE_BITS.bit_length()):
            trial = bits.get() | (const(1 << ONE_BITS.bit_length() - 1) >> step).to(I32)
            with when(enough(trial.view(F32))):
                bits.set(trial)
        floor.set(floor.get().max(bits.get().view(F32)))

    def count(trial: V) -> V:
        return total(lambda at: (floats(weights + at * 4, WIDTH) >= trial).where(const(1.0, F32, WIDTH), 0.0))

    floor = Var(draw.min_p.as_float())
    with when((draw.top_k > 0) & (draw.top_k < size)):
        raise_floor(lambda trial: count(trial) >= draw.top_k.to(F32))
    with when(draw.top_p.as_float() < 1.0):
        wanted = (total(lambda at: kept(at, floor.get())) * draw.top_p.as_float()).max(0.5)  # the largest weighs 1
        raise_floor(lambda trial: total(lambda at: kept(at, trial)) >= wanted)

    # Both searches take the last candidate that starts at or before the target, which rounding cannot overrun.
    target = total(lambda at: kept(at, floor.get())) * draw.uniform.as_float()
    running, first, before = Var(const(0, F32)), Var(const(0)), Var(const(0, F32))
    for at in loop(0, size, WIDTH):
        weight = kept(at, floor.get()).sum()
        with when((weight > 0.0) & (running.get() <= target)):
            first.set(at)
            before.set(running.get())
        running.add(weight)
    for at in loop(first.get(), first.get() + WIDTH):
        weight = load(weights + at * 4, F32)
        with when((weight > 0.0) & (weight >= floor.get()) & (before.get() <= target)):
            token.set(at)
            before.add(weight)
