"""`Collectives`: the host calls with which the decoder joins the ranks' parts."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from qserve_core import ModelSpec
from qserve_kernels.ops import Attention, HostCall
from qserve_kernels.sharding import Shard

from .transport import Transport


class Collectives:
    def __init__(self, transport: Transport, shard: Shard, spec: ModelSpec, device: str) -> None:
        self._transport, self._shard, self._spec, self._device = transport, shard, spec, device
        self.sum = self._call(transport.sum, spec.hidden_size)

    def gather_logits(self) -> HostCall:
        """Rank 0 gets whole rows. A tied head's last column is the embedding's blank row, and is dropped."""
        shard, vocabulary = self._shard, self._spec.vocab_size
        widths = [len(Shard(rank, shard.ranks).span(vocabulary)) for rank in range(shard.ranks)]
        own = widths[shard.rank]
        return self._call(lambda x: self._transport.gather(x[:, :own], widths), own if shard.rank else vocabulary, True)

    def norm_projections(self, attention: Attention) -> HostCall:
        """Normalizes queries and keys by the statistics of all heads, wherever those are."""
        spec, norm = self._spec, attention.q_norm
        assert norm and attention.k_norm
        weights = [torch.tensor(own.weight, device=self._device) for own in (norm, attention.k_norm)]
        widths = [heads * spec.head_dim for heads in (attention.heads, attention.kv_heads, attention.kv_heads)]
        counted = self._shard.heads(spec.heads, spec.kv_heads).owns_keys
        shares = 1 / (spec.heads * spec.head_dim), counted / (spec.kv_heads * spec.head_dim)

        def means(parts: list[Tensor]) -> tuple[Tensor, ...]:
            sums = [part.sum(1) * share for part, share in zip(parts, shares)]
            return self._transport.sum(torch.stack(sums, 1)).chunk(2, 1)

        def normalize(qkv: Tensor) -> Tensor:
            *parts, values = qkv.float().split_with_sizes(widths, 1)
            if norm.centered:
                parts = [part - mean for part, mean in zip(parts, means(parts))]
            squares = means([part.square() for part in parts])
            parts = [x * (square + norm.epsilon).rsqrt() * weight for x, square, weight in zip(parts, squares, weights)]
            return torch.cat([*parts, values], 1).to(qkv.dtype)

        return self._call(normalize, sum(widths))

    def _call(self, function: Callable[[Tensor], Tensor], columns: int, precise: bool = False) -> HostCall:
        def call(x: Tensor) -> Tensor:  # all ranks have the same rows, so all skip an empty batch
            return function(x) if x.numel() else x.new_empty(0, columns)

        return HostCall(call, columns, self._transport.capturable, precise)
