"""Kernels for rotary embedding, the paged KV cache and attention.

A page holds, for each layer and KV head, keys as [dimension][position] and then values as [position][dimension].
Attention is defined span by span: each span of positions gives a partial result, and those are merged in order. So
a token's result is the same whether it is in a tile or alone, and whether one thread takes all spans or many do.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, NamedTuple

from ..runner import KV_BYTES, PAGE, KvDtype
from .emit import (
    F32,
    I32,
    I64,
    LANES,
    LINE,
    V,
    Var,
    call,
    const,
    fields,
    floats,
    lane_numbers,
    load,
    loop,
    prefetch,
    store,
    when,
    while_,
)
from .functions import STORAGE, load_narrow, narrowed, soft_cap, softmax_weight
from .isa import Isa
from .scheduler import F

SPAN = 256  # positions
TILE_TOKENS = 12  # of one sequence in a work item
_HIDDEN = -1e30  # the score of a position that a token does not see


@dataclass(frozen=True)
class Heads:
    kv: int
    share: int  # query heads for each KV head
    dim: int
    dtype: KvDtype

    @property
    def half_bytes(self) -> int:
        """Of one head's keys, or values, in a page."""
        return PAGE * self.dim * KV_BYTES[self.dtype]

    @property
    def partial_bytes(self) -> int:
        """Of a query's partial result: its largest score and its sum of weights in one line, then its values."""
        return LINE + -(-self.dim // 32) * 128

    def row_counts(self, isa: Isa) -> tuple[int, int]:
        """The two sizes of a register tile of queries: for several tokens, and for the rest."""
        return isa.queries, max(rows for rows in range(1, isa.queries + 1) if self.share % rows == 0)

    def scratch_bytes(self, isa: Isa) -> int:
        return isa.queries * (4 * SPAN + self.partial_bytes) + TILE_TOKENS * self.share * (
            4 * self.dim + self.partial_bytes
        )


class Token(NamedTuple, Generic[F]):
    id: F
    position: F
    pages: F


class Batch(NamedTuple, Generic[F]):
    """What all layers share in a step."""

    stores: F  # tokens whose keys and values a stage of its own stores; with none, attention stores them
    items: F  # tiles * splits
    merges: F  # tokens whose spans are split over several items
    splits: F
    tokens: F  # an array of `Token`
    tiles: F  # int64 [tile, 2]: the first token, and how many
    cache: F
    page_bytes: F
    partials: F  # [span][token][head]


class Layer(NamedTuple, Generic[F]):
    batch: F
    qkv: F
    qkv_stride: F
    out: F
    out_stride: F
    at: F  # in a page
    angles: F  # float32 [position, 2, pairs]: cosines, then sines
    scale: F  # of the scores, to base 2
    window: F
    cap: F  # to base 2; 0 for none
    store: F  # kernels
    attend_many: F
    attend_few: F


def _head_in_page(layer: Layer[V], batch: Batch[V], heads: Heads, pages: V, page: V, head: V) -> V:
    return batch.cache + load(pages + page * 4, I32).to(I64) * batch.page_bytes + layer.at + head * 2 * heads.half_bytes


def store_token(arguments: V, item: V, scratch: V, *, heads: Heads, pairs: int, isa: Isa) -> None:
    """Kernel, for a token and a KV head: rotate its queries and key in place, and put key and value in the cache."""
    layer = fields(Layer, arguments)
    batch, dim, size = fields(Batch, layer.batch), heads.dim, KV_BYTES[heads.dtype]
    index, head = item // heads.kv, item % heads.kv
    token, row = fields(Token, batch.tokens, index), layer.qkv + index * layer.qkv_stride
    key = row + (head + heads.kv * heads.share) * (4 * dim)
    if pairs:
        angles = layer.angles + token.position * (8 * pairs)
        cos, sin = floats(angles, pairs), floats(angles + 4 * pairs, pairs)
        for query in loop(0, heads.share + 1):
            at = (query < heads.share).where(row + (head * heads.share + query) * (4 * dim), key)
            low, high = floats(at, pairs), floats(at + 4 * pairs, pairs)
            store(at, low * cos - high * sin)
            store(at + 4 * pairs, high * cos + low * sin)
    page, slot = _head_in_page(layer, batch, heads, token.pages, token.position // PAGE, head), token.position % PAGE
    store(
        page + heads.half_bytes + slot * (dim * size), narrowed(isa, floats(key + heads.kv * 4 * dim, dim), heads.dtype)
    )
    store(scratch, narrowed(isa, floats(key, dim), heads.dtype))
    for d in loop(0, dim):
        store(page + (d * PAGE + slot) * size, load(scratch + d * size, STORAGE[heads.dtype]))


def attend_span(
    arguments: V,
    head: V,
    token: V,
    first_row: V,
    start: V,
    queries: V,
    scratch: V,
    *,
    heads: Heads,
    rows: int,
    isa: Isa,
) -> None:
    """Kernel: the partial results of `rows` queries for the span at `start`, left at the beginning of `scratch`.

    The queries of a tile are numbered from its first `token` on, and `queries` holds those from `first_row` on.
    """
    layer = fields(Layer, arguments)
    batch, dim, size, width = fields(Batch, layer.batch), heads.dim, KV_BYTES[heads.dtype], isa.strip
    _, position, pages = fields(Token, batch.tokens, token)
    weights = scratch + isa.queries * heads.partial_bytes

    def position_of(row: V | int) -> V:
        own: V = position + (first_row + row) // heads.share
        return own

    def page_at(at: V) -> V:
        return _head_in_page(layer, batch, heads, pages, at // PAGE, head)

    def products(totals: list[Var], vector: V, scalar: Callable[[int], V]) -> None:
        for row, total in enumerate(totals):
            total.set(vector.fma(load(scalar(row), F32), total.get()))

    last = position_of(rows - 1)
    low, high = (position_of(0) + 1 - layer.window).max(start), (last + 1).min(start + SPAN)
    first = low // PAGE * PAGE
    for at in loop(first, high, width):
        keys, totals = page_at(at) + at % PAGE * size, [Var(const(0, F32, width)) for _ in range(rows)]
        for d in loop(0, dim):
            prefetch(keys + d * (PAGE * size) + heads.half_bytes)
            vector = load_narrow(isa, keys + d * (PAGE * size), heads.dtype, width)
            products(totals, vector, lambda row, d=d: queries + (d + row * dim) * 4)  # type: ignore[misc]
        for row, total in enumerate(totals):
            store(weights + (at - start + row * SPAN) * 4, total.get())

    for index in loop(0, rows):
        scores, partial = weights + (index * SPAN - start) * 4, scratch + index * heads.partial_bytes
        _softmax(layer, scores, first, high, position_of(index), partial, width)

    def weigh_values(column: V | int, lanes: int) -> None:
        totals = [Var(const(0, F32, lanes)) for _ in range(rows)]
        for page in loop(first, high, PAGE):
            values = page_at(page) + heads.half_bytes + column * size
            upcoming = page_at((page + SPAN).min(last)) + column * size
            # Slots that were never written are left alone, since even a weight of 0 does not undo a NaN.
            for slot in loop((low - page).max(0), (high - page).min(PAGE)):
                prefetch(upcoming + slot * (dim * size))
                vector = load_narrow(isa, values + slot * (dim * size), heads.dtype, lanes)
                at = weights + (page - start + slot) * 4
                products(totals, vector, lambda row, at=at: at + row * SPAN * 4)  # type: ignore[misc]
        for row, total in enumerate(totals):
            store(scratch + column * 4 + (row * heads.partial_bytes + LINE), total.get())

    for column in loop(0, dim - dim % width, width):
        weigh_values(column, width)
    if dim % width:
        weigh_values(dim - dim % width, width)  # the surplus lanes are never used


def _softmax(layer: Layer[V], scores: V, first: V, high: V, position: V, partial: V, width: int) -> None:
    """Turn a query's scores into weights, and note their largest score and their sum."""
    peak, total = Var(const(_HIDDEN / 10, F32, width)), Var(const(0, F32, width))
    with when(layer.cap > 0):
        for at in loop(first, high, width):
            store(scores + at * 4, soft_cap(floats(scores + at * 4, width), layer.cap.as_float()))
    for at in loop(first, high, width):
        with when((at + (width - 1) > position) | (at <= position - layer.window)):
            behind = (position - at).to(I32).splat(width) - lane_numbers(width)
            seen = (behind >= 0) & (behind < layer.window.to(I32))
            store(scores + at * 4, seen.where(floats(scores + at * 4, width), _HIDDEN))
        peak.set(peak.get().max(floats(scores + at * 4, width)))
    largest = peak.get().fold(V.max)
    for at in loop(first, high, width):
        weight = softmax_weight(floats(scores + at * 4, width) - largest)
        store(scores + at * 4, weight)
        total.add(weight)
    store(partial, largest)
    store(partial + 4, total.get().sum())


def _clear(state: V, heads: Heads) -> None:
    store(state, const(0, F32, heads.partial_bytes // 4))
    store(state, const(_HIDDEN / 10, F32))


def _merge(state: V, partial: V, heads: Heads) -> None:
    ours, theirs = load(state, F32), load(partial, F32)
    largest = ours.max(theirs)
    kept, added = softmax_weight(ours - largest), softmax_weight(theirs - largest)
    store(state, largest)
    store(state + 4, load(partial + 4, F32).fma(added, load(state + 4, F32) * kept))
    for at in range(LINE, LINE + 4 * heads.dim, 4 * LANES):
        store(state + at, floats(partial + at).fma(added, floats(state + at) * kept))


def _write_result(layer: Layer[V], token: V, query_head: V, state: V, heads: Heads) -> None:
    result = floats(state + LINE, heads.dim) * (const(1.0, F32) / load(state + 4, F32))
    store(layer.out + token * layer.out_stride + query_head * (4 * heads.dim), result)


def _partial(batch: Batch[V], start: V, token: V, query_head: V, heads: Heads) -> V:
    index: V = (start // SPAN * batch.merges + token) * (heads.kv * heads.share) + query_head
    return batch.partials + index * heads.partial_bytes


def _first_span(layer: Layer[V], position: V) -> V:
    return (position + 1 - layer.window).max(0) // SPAN


def attend(arguments: V, item: V, scratch: V, *, heads: Heads, isa: Isa) -> None:
    """Kernel: a tile of tokens, for the query heads of one KV head, over all their spans or one split of them."""
    layer = fields(Layer, arguments)
    batch, share, dim = fields(Batch, layer.batch), heads.share, heads.dim
    head, tile, split = item // batch.items, item % batch.items // batch.splits, item % batch.splits
    token, count = load(batch.tiles + tile * 16), load(batch.tiles + tile * 16 + 8)
    position, rows = fields(Token, batch.tokens, token).position, count * share
    states = scratch + isa.queries * (4 * SPAN + heads.partial_bytes)
    queries = states + TILE_TOKENS * share * heads.partial_bytes

    for index in loop(token, batch.stores.eq(0).where(token + count, 0)):
        call(layer.store, arguments, index * heads.kv + head, scratch)
    for row in loop(0, rows):
        source = layer.qkv + (token + row // share) * layer.qkv_stride + (head * share + row % share) * (4 * dim)
        store(queries + row * (4 * dim), floats(source, dim) * layer.scale.as_float())
        _clear(states + row * heads.partial_bytes, heads)

    first = _first_span(layer, position)
    spans, (many, few) = (position + count - 1) // SPAN + 1 - first, heads.row_counts(isa)
    low, high = first + spans * split // batch.splits, first + spans * (split + 1) // batch.splits
    for start in loop(low * SPAN, high * SPAN, SPAN):
        done = Var(const(0))
        for _ in while_(lambda done=done: done.get() < rows):  # type: ignore[misc]
            whole = done.get() < rows - rows % math.lcm(many, few)
            kernel, taken = whole.where(layer.attend_many, layer.attend_few), whole.where(const(many), few)
            call(kernel, arguments, head, token, done.get(), start, queries + done.get() * (4 * dim), scratch)
            for index in loop(0, taken):
                row, partial = done.get() + index, scratch + index * heads.partial_bytes
                with when(batch.merges.eq(0)):
                    _merge(states + row * heads.partial_bytes, partial, heads)
                with when(batch.merges > 0):
                    target = _partial(batch, start, token + row // share, head * share + row % share, heads)
                    store(target, floats(partial, heads.partial_bytes // 4))
            done.add(taken)
    for row in loop(0, batch.merges.eq(0).where(rows, 0)):
        _write_result(
            layer, token + row // share, head * share + row % share, states + row * heads.partial_bytes, heads
        )


def merge_splits(arguments: V, item: V, scratch: V, *, heads: Heads) -> None:
    """Kernel, for a token and a KV head: merge the partial results that several items left."""
    layer = fields(Layer, arguments)
    batch = fields(Batch, layer.batch)
    token, head = item // heads.kv, item % heads.kv
    position = fields(Token, batch.tokens, token).position
    for query_head in loop(head * heads.share, (head + 1) * heads.share):
        _clear(scratch, heads)
        for start in loop(_first_span(layer, position) * SPAN, position + 1, SPAN):
            _merge(scratch, _partial(batch, start, token, query_head, heads), heads)
        _write_result(layer, token, query_head, scratch, heads)
