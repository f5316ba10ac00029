"""The KV cache, the attention layers that use it, and the tables that describe a batch to them."""

from __future__ import annotations

import struct
from collections.abc import Sequence

import numpy as np

from qserve_core import Array, Rope

from ..ops import Attention
from ..runner import Chunk, Settings
from . import attention as kernels
from .attention import SPAN, TILE_TOKENS, Batch, Heads, Layer
from .compiler import compiled
from .functions import LOG2_E
from .memory import Field
from .recording import Recording, Rows

SPLIT_TOKENS = 8  # up to which a step may split long contexts between threads
ANGLE_ROWS = 1024  # positions by which the rotary tables grow


class Cache:
    def __init__(self, recording: Recording, settings: Settings) -> None:
        self._recording, self._settings, arena = recording, settings, recording.arena
        self.tokens, self.outputs = recording.extent(settings.max_tokens), recording.extent(settings.max_outputs)
        self.token_table = arena.zeros((settings.max_tokens, len(kernels.Token._fields)), np.int64)
        self.output_rows = arena.zeros((settings.max_outputs,), np.int64)
        self._tiles = arena.zeros((settings.max_tokens, 2), np.int64)
        self._batch = arena.zeros((len(Batch._fields),), np.int64)
        self._angles: dict[Rope, Array] = {}
        self._positions_with_angles = self._page_bytes = self._partial_bytes = self._head_bytes = 0
        self._kv_heads = 1

    def record(self, qkv: Rows, attention: Attention, out: Rows) -> None:
        recording, isa, rope = self._recording, self._recording.isa, attention.rope
        heads = Heads(
            attention.kv_heads, attention.heads // attention.kv_heads, attention.head_dim, self._settings.kv_dtype
        )
        pairs = len(rope.frequencies) if rope else 0
        if rope and rope not in self._angles:
            self._angles[rope] = recording.arena.zeros((self._settings.context, 2, pairs), np.float32)
        many, few = (compiled(isa, kernels.attend_span, heads=heads, rows=rows) for rows in heads.row_counts(isa))
        layer = Layer[Field](
            self._batch, qkv.buffer, qkv.stride, out.buffer, out.stride, self._page_bytes,
            self._angles[rope] if rope else None, attention.scale * LOG2_E, attention.window or self._settings.context,
            (attention.cap or 0.0) * LOG2_E, compiled(isa, kernels.store_token, heads=heads, pairs=pairs), many, few,
        )  # fmt: skip
        stores, items, merges = (self._batch[field:] for field in range(3))
        recording.need_scratch(heads.scratch_bytes(isa))
        recording.stage(recording.task(kernels.store_token, layer, stores, heads.kv, heads=heads, pairs=pairs))
        recording.stage(recording.task(kernels.attend, layer, items, heads.kv, heads=heads))
        recording.stage(recording.task(kernels.merge_splits, layer, merges, heads.kv, heads=heads))
        self._kv_heads, self._head_bytes = heads.kv, 2 * heads.half_bytes
        self._page_bytes += heads.kv * self._head_bytes
        self._partial_bytes = max(self._partial_bytes, attention.heads * heads.partial_bytes)

    def allocate(self) -> None:
        """Reserve the pages, once all layers are known."""
        arena, settings = self._recording.arena, self._settings
        if self._page_bytes and self._page_bytes // self._head_bytes % 2 == 0:
            self._page_bytes += self._head_bytes  # or one head's pages would compete for a few cache sets
        cache = arena.zeros((settings.pages, self._page_bytes))
        partials = arena.zeros((-(-settings.context // SPAN), SPLIT_TOKENS, self._partial_bytes))
        batch = Batch[Field](0, 0, 0, 1, self.token_table, self._tiles, cache, self._page_bytes, partials)
        self._batch[:] = arena.records([batch])

    def describe(self, chunks: Sequence[Chunk]) -> tuple[int, int]:
        """Fill in the tables for a step, and return how many tokens and outputs it has."""
        tokens: list[int] = []
        tiles: list[int] = []
        outputs: list[int] = []
        row = end = 0
        for ids, start, pages, wanted in chunks:
            table, count = pages.buffer_info()[0], len(ids)
            for position, token in enumerate(ids, start):
                tokens += token, position, table
            for first in range(0, count, TILE_TOKENS):
                tiles += row + first, min(TILE_TOKENS, count - first)
            row += count
            outputs += range(row - wanted, row)
            end = max(end, start + count)
        if end > self._positions_with_angles:
            self._extend_angles(end)

        tile_count, splits = len(tiles) // 2, 1
        if end > SPAN and row <= SPLIT_TOKENS:
            items, threads = tile_count * self._kv_heads, self._settings.threads
            if items % threads or (tile_count > 1 and items < 4 * threads):
                splits = min(-(-end // SPAN), -(-4 * threads // items))
        stores = 0 if splits == 1 and tile_count == len(chunks) else row  # a lone tile can store for itself
        _write(self._batch, (stores, tile_count * splits, row if splits > 1 else 0, splits))
        _write(self.token_table, tokens)
        _write(self._tiles, tiles)
        _write(self.output_rows, outputs)
        self.tokens.numbers[0], self.outputs.numbers[0] = row, len(outputs)
        return row, len(outputs)

    def _extend_angles(self, end: int) -> None:
        start, stop = self._positions_with_angles, min(self._settings.context, end + ANGLE_ROWS)
        for rope, table in self._angles.items():
            angles = np.outer(np.arange(start, stop), rope.frequencies)
            table[start:stop] = np.stack([np.cos(angles), np.sin(angles)], 1) * rope.magnitude
        self._positions_with_angles = stop


def _write(table: Array, numbers: Sequence[int]) -> None:
    struct.pack_into(f"{len(numbers)}q", table.data, 0, *numbers)
