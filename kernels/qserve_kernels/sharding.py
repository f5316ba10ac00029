"""Cutting packed weights for tensor parallelism. Every format goes through here, and nothing is read until packing."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from qserve_core import Indices, PackedWeight, Segment, Slab

from .columns import clean_cuts, take_columns, without_permutation
from .ops import Linear, Mlp


class Heads(NamedTuple):
    queries: range
    keys: range
    owns_keys: bool  # of the ranks that hold copies of a KV head, one owns it


@dataclass(frozen=True)
class Shard:
    """One rank's share. Outputs that are split lie side by side, and the results of split inputs add up."""

    rank: int
    ranks: int

    def span(self, count: int) -> range:
        """This rank's run of `count` things. The first ranks get the odd ones."""
        return range(-(-count * self.rank // self.ranks), -(-count * (self.rank + 1) // self.ranks))

    def heads(self, heads: int, kv_heads: int) -> Heads:
        """Whole KV heads with their queries, or some of the queries of one. There are at most `heads` ranks."""
        group = heads // kv_heads
        if self.ranks <= kv_heads:
            keys = self.span(kv_heads)
            return Heads(range(keys.start * group, keys.stop * group), keys, True)
        key = self.rank * kv_heads // self.ranks
        holders = Shard(key, kv_heads).span(self.ranks)
        own = Shard(self.rank - holders.start, len(holders)).span(group)
        return Heads(range(key * group + own.start, key * group + own.stop), range(key, key + 1), own.start == 0)

    def inputs(self, linear: Linear[PackedWeight], span: range) -> Linear[PackedWeight]:
        """The part of the sum that comes from some inputs. Rank 0 alone adds the bias."""
        return Linear(take_columns(linear.weight, span.start, span.stop), None if self.rank else linear.bias)

    def mlp(self, mlp: Mlp[PackedWeight], turn: int = 0) -> Mlp[PackedWeight]:
        """Some of the hidden units. Parts differ in size and in bits, so they go round the ranks with `turn`."""
        down, order = without_permutation(mlp.down.weight)
        cuts, part = _cuts(down, self.ranks), (self.rank + turn) % self.ranks
        span = range(cuts[part], cuts[part + 1])
        units = order[span.start : span.stop]
        gate, up = mlp.gate and outputs(mlp.gate, units), outputs(mlp.up, units)
        return Mlp(gate, up, self.inputs(Linear(down, mlp.down.bias), span), mlp.activation)

    def table(self, embedding: PackedWeight) -> PackedWeight:
        """This rank's span of the vocabulary, and after it a row of zeros that stands for all other tokens."""
        own = embedding.take_rows(np.array(self.span(embedding.rows)))

        def extended(segment: Segment) -> Segment:
            def read(rows: Indices) -> Slab:
                slab, blank = segment.slab(rows.clip(max=own.rows - 1)), rows[:, None] == own.rows
                if not blank.any():
                    return slab
                codes, *fields = (None if part is None else np.where(blank, np.zeros_like(part), part) for part in slab)
                assert codes is not None
                return Slab(codes, *fields)

            return replace(segment, read=read)

        return PackedWeight(own.rows + 1, [extended(segment) for segment in own.segments], own.inputs, own.columns)


def outputs(linear: Linear[PackedWeight], rows: Indices) -> Linear[PackedWeight]:
    return Linear(linear.weight.take_rows(rows), None if linear.bias is None else linear.bias[rows])


def _cuts(weight: PackedWeight, parts: int) -> list[int]:
    """The edges of nearly equal runs of inputs: between blocks if there are enough, or else between groups."""
    even = np.arange(parts + 1) * weight.columns / parts
    for places in (clean_cuts(weight, blocks=True), clean_cuts(weight, blocks=False)):
        cuts = places[np.abs(places - even[:, None]).argmin(1)]
        if (np.diff(cuts) > 0).all():
            return list(map(int, cuts))
    return list(map(int, even))
