"""Paged attention. The rows of a tile are tokens times the query heads of one KV head, which is so read once."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from ..ops import Attention
from ..runner import KV_BYTES, Settings
from ..torch.arithmetic import torch_dtype
from .cache import PAGE, Cache, address, decode, store_kernel
from .card import Card
from .hardware import dot, last_to_arrive, rounded, take_turn
from .rows import store_norm
from .step import SPAN, Step

LOWEST = tl.constexpr(-1e30)  # a running maximum that, unlike -inf, can be subtracted from itself
LOG2_E = tl.constexpr(1.4426950408889634)
MOST_SPLITS = 32


@triton.jit
def _merge(
    partial_ptr: tl.tensor, stats_ptr: tl.tensor, splits: tl.tensor, GROUP: tl.constexpr, PADDED_GROUP: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The attention of one token's heads, from the sums of its splits."""
    heads, dims = tl.arange(0, PADDED_GROUP)[:, None], tl.arange(0, PADDED_DIM)[None, :]
    total = tl.zeros((PADDED_GROUP, PADDED_DIM), tl.float32)
    top, mass = tl.full((PADDED_GROUP, 1), LOWEST, tl.float32), tl.zeros((PADDED_GROUP, 1), tl.float32)
    for first in range(0, splits, 4):
        for i in tl.static_range(4):  # so that several splits' loads are under way at once
            at = (first + i) * GROUP + heads
            live = (heads < GROUP) & (at < splits * GROUP)
            part = tl.load(partial_ptr + at * PADDED_DIM + dims, live, 0.0, cache_modifier=".cg")
            part_top = tl.load(stats_ptr + 2 * at, live, LOWEST, cache_modifier=".cg")
            part_mass = tl.load(stats_ptr + 2 * at + 1, live, 0.0, cache_modifier=".cg")
            new_top = tl.maximum(top, part_top)
            old, new = tl.exp2(top - new_top), tl.exp2(part_top - new_top)
            total, mass, top = total * old + part * new, mass * old + part_mass * new, new_top
    return total / tl.where(heads < GROUP, mass, 1.0)


@triton.jit
def _query_offsets(
    cache: Cache, first_row: tl.tensor, kv_head: tl.tensor, rows: tl.tensor, GROUP: tl.constexpr
) -> tl.tensor:
    heads = ((first_row + rows // GROUP).to(tl.int64) * cache.HEADS + kv_head) * GROUP + rows % GROUP
    return heads[:, None] * cache.DIM + tl.arange(0, cache.PADDED_DIM)[None, :]


@triton.jit
def attention_kernel(
    q_ptr: tl.tensor, cache: Cache, spans_ptr: tl.tensor, pages_ptr: tl.tensor, out_ptr: tl.tensor,
    partial_ptr: tl.tensor, stats_ptr: tl.tensor, counters_ptr: tl.tensor, scale: tl.tensor, cap: tl.tensor,
    window: tl.tensor, GROUP: tl.constexpr, PADDED_GROUP: tl.constexpr, BLOCKS: tl.constexpr, ROWS: tl.constexpr,
    KEYS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """One of the BLOCKS tiles of a span, for one KV head. Spans of one token may split their context too."""
    take_turn(OVERLAP)
    span, start_row = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS * ROWS
    kv_head, split = tl.program_id(1), tl.program_id(2)
    spans_ptr += 4 * span
    first_row, length, start = tl.load(spans_ptr), tl.load(spans_ptr + 1), tl.load(spans_ptr + 2)
    pages_ptr += tl.load(spans_ptr + 3)

    # Slots outside [oldest, end) may hold anything, so they are never loaded.
    oldest = 0 if window is None else tl.maximum(start + start_row // GROUP + 1 - window, 0)
    end = start + tl.minimum(length, (start_row + ROWS - 1) // GROUP + 1)
    first_turn, end_turn = oldest // KEYS, (end + KEYS - 1) // KEYS
    share = (end_turn - first_turn + tl.num_programs(2) - 1) // tl.num_programs(2)
    own_turn = first_turn + split * share
    if (start_row >= length * GROUP) | (own_turn >= end_turn):
        return

    dtype: tl.constexpr = q_ptr.dtype.element_ty
    rows, dims = start_row + tl.arange(0, ROWS), tl.arange(0, cache.PADDED_DIM)[None, :]
    live = (rows < length * GROUP)[:, None] & (dims < cache.DIM)
    at = _query_offsets(cache, first_row, kv_head, rows, GROUP)
    q, positions = tl.load(q_ptr + at, live, 0.0), start + tl.minimum(rows // GROUP, length - 1)
    total = tl.zeros((ROWS, cache.PADDED_DIM), tl.float32)
    top, mass = tl.full((ROWS,), LOWEST, tl.float32), tl.zeros((ROWS,), tl.float32)
    for turn in range(own_turn, tl.minimum(own_turn + share, end_turn)):
        seen = turn * KEYS + tl.arange(0, KEYS)
        stored = (seen >= oldest) & (seen < end)
        pages, mask = tl.load(pages_ptr + seen // PAGE, stored, 0), stored[:, None] & (dims < cache.DIM)
        keys = tl.load(address(cache, pages, 0, kv_head, seen % PAGE)[:, None] + dims, mask, 0.0)
        values = tl.load(address(cache, pages, 1, kv_head, seen % PAGE)[:, None] + dims, mask, 0.0)
        scores = dot(q, tl.trans(decode(cache, keys, dtype)), tl.zeros((ROWS, KEYS), tl.float32))
        if cap is None:
            scores *= scale * LOG2_E
        else:
            scores = (2 * tl.sigmoid(scores * (2 * scale / cap)) - 1) * (cap * LOG2_E)
        visible = seen[None, :] <= positions[:, None]
        if window is not None:
            visible &= seen[None, :] > positions[:, None] - window
        scores = tl.where(visible, scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        total = dot(rounded(weights, dtype), decode(cache, values, dtype), total * decay[:, None])
        top, mass = new_top, mass * decay + tl.sum(weights, 1)

    if partial_ptr is None:
        tl.store(out_ptr + at, rounded(total / mass[:, None], dtype), live)
    else:
        tile = span * cache.HEADS + kv_head
        first = tile * tl.num_programs(2) * GROUP
        partial_ptr, stats_ptr = partial_ptr + first * cache.PADDED_DIM, stats_ptr + first * 2
        own = split * GROUP + rows
        tl.store(partial_ptr + own[:, None] * cache.PADDED_DIM + dims, total, (rows < GROUP)[:, None])
        tl.store(stats_ptr + 2 * own, top, rows < GROUP)
        tl.store(stats_ptr + 2 * own + 1, mass, rows < GROUP)
        splits = (end_turn - first_turn + share - 1) // share
        if last_to_arrive(counters_ptr + tile, splits):
            merged = _merge(partial_ptr, stats_ptr, splits, GROUP, PADDED_GROUP, cache.PADDED_DIM)
            heads = tl.arange(0, PADDED_GROUP)
            targets = out_ptr + _query_offsets(cache, first_row, kv_head, heads, GROUP)
            tl.store(targets, rounded(merged, dtype), (heads < GROUP)[:, None] & (dims < cache.DIM))


class PagedAttention:
    def __init__(self, card: Card, attention: Attention, settings: Settings, turns: Tensor | None) -> None:
        self._card, self._attention, self._turns = card, attention, turns
        self._norms = [store_norm(norm, card.device, torch.float32) for norm in (attention.q_norm, attention.k_norm)]
        self._padded_dim = max(16, next_power_of_2(attention.head_dim))
        self._kv_bytes = KV_BYTES[settings.kv_dtype]
        dtype = torch.uint8 if self._kv_bytes == 1 else torch_dtype(settings.kv_dtype)
        pages = card.empty(settings.pages, 2, attention.kv_heads, PAGE.value, attention.head_dim, dtype=dtype)
        constants = settings.kv_dtype, attention.kv_heads, attention.head_dim, self._padded_dim
        self._cache = Cache(pages, *map(tl.constexpr, constants))

    def __call__(self, step: Step, qkv: Tensor) -> Tensor:
        card, attention = self._card, self._attention
        q, out = (card.empty(len(qkv), attention.heads * attention.head_dim, dtype=qkv.dtype) for _ in range(2))
        padded = next_power_of_2(attention.heads), next_power_of_2(attention.kv_heads)
        card.launch(
            store_kernel, (len(qkv), 2), qkv, step.positions, step.slots, self._turns, *self._norms, q, self._cache,
            len(attention.rope.frequencies) if attention.rope else 0, attention.heads, *padded,
            attention.norm_projection, warps=min(16, max(4, padded[0] * self._padded_dim // 512)),
        )  # fmt: skip
        self._attend(step, step.short_spans, 1, q, out)
        self._attend(step, step.long_spans, SPAN, q, out)
        return out

    def _attend(self, step: Step, spans: Tensor, length: int, q: Tensor, out: Tensor) -> None:
        card, attention, count = self._card, self._attention, len(spans) // 4
        if not count:
            return
        group, wide = attention.heads // attention.kv_heads, q.dtype == torch.float32
        # Float32 has no matrix units, and its operands fill the registers.
        keys = (
            16 if wide else min(64, max(16, card.tuning.attention_bytes // (self._padded_dim * max(2, self._kv_bytes))))
        )
        if length == 1:
            rows, splits = max(16, next_power_of_2(group)), card.splits(count * attention.kv_heads, MOST_SPLITS)
        else:
            rows, splits = 32 if wide else 128 if self._padded_dim <= 128 else 64, 1
        partial = stats = None
        if splits > 1:
            partial, stats = (card.empty(count, attention.heads, splits, width) for width in (self._padded_dim, 2))
        blocks = cdiv(length * group, rows)
        card.launch(
            attention_kernel, (count * blocks, attention.kv_heads, splits), q, self._cache, spans, step.pages, out,
            partial, stats, card.counters, float(attention.scale), attention.cap and float(attention.cap),
            attention.window, group, next_power_of_2(group), blocks, rows, keys,
            warps=8 if rows >= 64 or wide else 4, stages=card.tuning.attention_stages,
        )  # fmt: skip
