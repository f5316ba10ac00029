"""Paged attention, a sequence at a time."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ..ops import Attention
from ..runner import KV_BYTES, PAGE, Chunk, Settings
from .arithmetic import normalizer, slabs, soft_cap, torch_dtype, turns


class PagedAttention:
    def __init__(self, attention: Attention, settings: Settings) -> None:
        self._attention, self._kv_dtype = attention, torch_dtype(settings.kv_dtype)
        span = None if attention.norm_projection else attention.head_dim
        self._q_norm = normalizer(attention.q_norm, settings.device, span)
        self._k_norm = normalizer(attention.k_norm, settings.device, span)
        # Bytes, which torch can index in every dtype. A slot takes no memory on the CPU until it is written.
        shape = (settings.pages * PAGE, 2, attention.kv_heads, attention.head_dim * KV_BYTES[settings.kv_dtype])
        self._cache = torch.empty(shape, dtype=torch.uint8, device=settings.device)

    def __call__(self, chunks: Sequence[Chunk], qkv: Tensor) -> Tensor:
        pieces = torch.split(qkv, [len(chunk.tokens) for chunk in chunks])
        return torch.cat([self._sequence(chunk, piece) for chunk, piece in zip(chunks, pieces)])

    def _sequence(self, chunk: Chunk, qkv: Tensor) -> Tensor:
        heads, kv_heads, dim = self._attention.heads, self._attention.kv_heads, self._attention.head_dim
        oldest = max(0, chunk.start + 1 - (self._attention.window or chunk.start + 1))
        seen = torch.arange(oldest, chunk.start + len(qkv), device=qkv.device)
        slots = torch.tensor(chunk.pages.tolist(), device=qkv.device)[seen // PAGE] * PAGE + seen % PAGE
        own = seen[-len(qkv) :]

        q, k, v = torch.split(qkv.float(), [heads * dim, kv_heads * dim, kv_heads * dim], 1)
        q, k, v = (torch.unflatten(x, 1, (-1, dim)) for x in (self._q_norm(q), self._k_norm(k), v))
        q, k = self._rotate(q, own), self._rotate(k, own)
        fresh, limits = torch.stack([k, v], 1), torch.finfo(self._kv_dtype)
        if limits.bits == 8:
            fresh = fresh.clamp(limits.min, limits.max)
        self._cache[slots[-len(qkv) :]] = fresh.to(self._kv_dtype).view(torch.uint8)

        keys, values = self._cache[slots].view(self._kv_dtype).float().unbind(1)
        runs = slabs(len(q), heads * len(seen))
        return torch.cat([self._attend(q[run], keys, values, own[run, None] - seen) for run in runs])

    def _rotate(self, x: Tensor, positions: Tensor) -> Tensor:
        rope = self._attention.rope
        if rope is None:
            return x
        cos, sin = (table[:, None] for table in turns(rope, positions))
        half = len(rope.frequencies)
        first, second, rest = x.tensor_split([half, 2 * half], 2)
        return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], 2)

    def _attend(self, q: Tensor, keys: Tensor, values: Tensor, distances: Tensor) -> Tensor:
        attention = self._attention
        scores = torch.einsum("thgd,shd->hgts", torch.unflatten(q, 1, (attention.kv_heads, -1)), keys)
        hidden = distances < 0 if attention.window is None else (distances < 0) | (distances >= attention.window)
        scores = soft_cap(scores * attention.scale, attention.cap).masked_fill(hidden, -torch.inf)
        return torch.einsum("hgts,shd->thgd", scores.softmax(3), values).flatten(1)
