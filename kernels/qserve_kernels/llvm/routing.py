"""Kernels that send tokens to their experts and bring the results back.

Each choice of an expert by a token gets a slot, which is a row of the experts' buffers. An expert's slots are
consecutive, and begin on a whole tile.
"""

from __future__ import annotations

from typing import Generic, NamedTuple

from .emit import F32, I8, LANES, V, Var, const, fields, floats, load, loop, store, when
from .functions import exp, sigmoid
from .isa import Isa
from .rowwise import write_scaled
from .scheduler import F


class Routes(NamedTuple, Generic[F]):
    tokens: F  # the address of their count
    top_k: F
    experts: F
    choices: F  # int64 [token, top_k]: the expert, and later the slot
    weights: F  # float32 [token, top_k]
    extents: F  # int64 [expert, 2]
    picks: F  # int64 [slot]: the token
    logits: F
    logits_stride: F
    results: F  # [slot, columns]
    results_stride: F
    columns: F
    out: F
    out_stride: F
    scale: F
    add: F


def choose(arguments: V, token: V, scratch: V, *, scores: str) -> None:
    """Kernel: a token's experts and their weights."""
    a = fields(Routes, arguments)
    logits, taken = a.logits + token * a.logits_stride, scratch
    choices, weights = a.choices + token * a.top_k * 8, a.weights + token * a.top_k * 4

    def logit(expert: V) -> V:
        return load(logits + expert * 4, F32)

    for expert in loop(0, a.experts):
        store(taken + expert, const(0, I8))
    for rank in loop(0, a.top_k):
        best, largest = Var(const(-1)), Var(const(0, F32))
        for expert in loop(0, a.experts):
            with when(load(taken + expert, I8).eq(0) & ((best.get() < 0) | (logit(expert) > largest.get()))):
                best.set(expert)
                largest.set(logit(expert))
        store(taken + best.get(), const(1, I8))
        store(choices + rank * 8, best.get())

    def weight(expert: V) -> V:
        return exp(logit(expert) - logit(load(choices)))

    total = Var(const(0, F32))
    for index in loop(0, a.experts if scores == "softmax" else a.top_k):
        total.add(weight(index if scores == "softmax" else load(choices + index * 8)))
    for rank in loop(0, a.top_k):
        expert = load(choices + rank * 8)
        store(weights + rank * 4, sigmoid(logit(expert)) if scores == "sigmoid" else weight(expert) / total.get())


def assign_slots(arguments: V, item: V, scratch: V, *, isa: Isa) -> None:
    """Kernel: sort all choices by expert."""
    a = fields(Routes, arguments)
    choices, first = load(a.tokens) * a.top_k, Var(const(0))

    def count_one(extent: V) -> V:
        before = load(extent)
        store(extent, before + 1)
        return before

    for expert in loop(0, a.experts):
        store(a.extents + expert * 16, const(0))
    for choice in loop(0, choices):
        count_one(a.extents + load(a.choices + choice * 8) * 16)
    for extent in loop(a.extents, a.extents + a.experts * 16, 16):
        store(extent + 8, first.get())
        first.add((load(extent) + (isa.tile - 1)) // isa.tile * isa.tile)
        store(extent, const(0))
    for choice in loop(0, choices):
        extent = a.extents + load(a.choices + choice * 8) * 16
        slot = load(extent + 8) + count_one(extent)
        store(a.choices + choice * 8, slot)
        store(a.picks + slot * 8, choice // a.top_k)


def combine(arguments: V, token: V, scratch: V) -> None:
    """Kernel: out (+)= scale * the weighted sum of a token's results."""
    a = fields(Routes, arguments)
    for column in loop(0, a.columns, LANES):
        total = Var(const(0, F32, LANES))
        for choice in loop(token * a.top_k, (token + 1) * a.top_k):
            result = floats(a.results + load(a.choices + choice * 8) * a.results_stride + column * 4)
            total.set(result.fma(load(a.weights + choice * 4, F32), total.get()))
        write_scaled(a.out + token * a.out_stride, column, total.get(), a.columns, a.scale, a.add)
