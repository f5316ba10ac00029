"""Routed experts. The routes stay on the card, and only the chosen experts' weights are read."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from qserve_core import PackedWeight

from ..ops import Mlp, Routing
from ..torch.arithmetic import to_tensor
from .card import Card
from .epilogue import Output, output, write
from .hardware import take_turn
from .layout import shape_of
from .linear import FeedForward, Routes, Store

BLOCK = tl.constexpr(1024)


@triton.jit
def route_kernel(
    logits_ptr: tl.tensor, members_ptr: tl.tensor, chosen_ptr: tl.tensor, weights_ptr: tl.tensor, EXPERTS: tl.constexpr,
    PADDED: tl.constexpr, TOP_K: tl.constexpr, SCORES: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """One token's TOP_K experts, as `members` numbers them, and their weights."""
    take_turn(OVERLAP)
    token, experts = tl.program_id(0), tl.arange(0, PADDED)
    real = experts < EXPERTS
    logits = tl.load(logits_ptr + token * EXPERTS + experts, real, 0.0).to(tl.float32)
    keys = tl.where(logits == logits, logits, float("inf"))  # a NaN must still pick an expert, and shows in its weight
    ranks = tl.full((PADDED,), -1, tl.int32)
    for rank in range(TOP_K):
        free = real & (ranks < 0)
        best = tl.max(tl.where(free, keys, -float("inf")), 0)
        ranks = tl.where(experts == tl.min(tl.where(free & (keys == best), experts, PADDED), 0), rank, ranks)
    taken = ranks >= 0
    if SCORES == "sigmoid":
        weights = tl.sigmoid(logits)
    else:
        weights = tl.exp(logits - tl.max(tl.where(taken, keys, -float("inf")), 0))
        weights /= tl.sum(tl.where(real if SCORES == "softmax" else taken, weights, 0.0), 0)
    tl.store(chosen_ptr + token * TOP_K + ranks, tl.load(members_ptr + experts, real, 0), taken)
    tl.store(weights_ptr + token * TOP_K + ranks, weights, taken)


@triton.jit(do_not_specialize=["count", "capacity"])
def queue_kernel(
    chosen_ptr: tl.tensor, count: tl.tensor, queues_ptr: tl.tensor, capacity: tl.tensor, OVERLAP: tl.constexpr
) -> None:
    """One member's queue: how many rows chose it, and then those rows."""
    take_turn(OVERLAP)
    member = tl.program_id(0)
    queues_ptr += member * capacity
    length = 0
    for start in range(0, count, BLOCK):
        rows = start + tl.arange(0, BLOCK)
        own = tl.load(chosen_ptr + rows, rows < count, -1) == member
        tl.store(queues_ptr + length + tl.cumsum(own.to(tl.int32), 0), rows, own)
        length += tl.sum(own.to(tl.int32), 0)
    tl.store(queues_ptr, length)


@triton.jit
def mix_kernel(
    results_ptr: tl.tensor, weights_ptr: tl.tensor, out: Output, TOP_K: tl.constexpr, OVERLAP: tl.constexpr
) -> None:
    take_turn(OVERLAP)
    token, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for rank in tl.static_range(TOP_K):
        row = token.to(tl.int64) * TOP_K + rank
        result = tl.load(results_ptr + row * out.columns + columns, columns < out.columns, 0.0)
        total += result.to(tl.float32) * tl.load(weights_ptr + row)
    write(out, total, token, True, columns)


class Experts:
    """Experts of one shape form a bank, which takes one launch for each projection."""

    def __init__(self, card: Card, store: Store, experts: Sequence[Mlp[PackedWeight]], routing: Routing) -> None:
        self._card, self._routing = card, routing
        banks: dict[Hashable, list[int]] = {}
        for index, mlp in enumerate(experts):
            shapes = (part and shape_of(store.regular(part.weight)) for part in (mlp.gate, mlp.up, mlp.down))
            banks.setdefault((mlp.activation, *shapes), []).append(index)
        self._banks = []
        for indices in banks.values():
            members = np.full(len(experts), -1, np.int32)
            members[indices] = np.arange(len(indices))
            bank = FeedForward(card, store, [experts[index] for index in indices])
            self._banks.append((bank, to_tensor(members, card.device), len(indices)))

    def __call__(self, x: Tensor, logits: Tensor, out: Output) -> Tensor:
        card, (tokens, experts) = self._card, logits.shape
        top_k = min(self._routing.top_k, experts)
        count = tokens * top_k
        results, weights = card.empty(count, out.columns, dtype=x.dtype), card.empty(count)
        for bank, members, size in self._banks:
            chosen, queues = card.empty(count, dtype=torch.int32), None
            constants = experts, triton.next_power_of_2(experts), top_k, self._routing.scores
            card.launch(route_kernel, (tokens,), logits, members, chosen, weights, *constants, warps=1)
            if count > experts:  # below that, few experts are read twice
                queues = card.empty(size, 1 + tokens, dtype=torch.int32)
                card.launch(queue_kernel, (size,), chosen, count, queues, 1 + tokens)
            bank(x, None, output(results), Routes(chosen, queues, triton.cdiv(count, experts)))
        card.launch(mix_kernel, (tokens, triton.cdiv(out.columns, BLOCK.value)), results, weights, out, top_k)
        return out.ptr
