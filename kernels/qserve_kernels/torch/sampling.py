"""The sampler that `Draw` describes."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ..runner import NOT_FINITE, Draw


def sample(logits: Tensor, draws: Sequence[Draw]) -> list[int]:
    """A token for each of the first len(draws) rows."""
    return [_draw(row, draw) for row, draw in zip(logits, draws)]


def kept_weights(logits: Tensor, draw: Draw) -> Tensor:
    """The weights of one row, with zeros for what the filters drop."""
    weights = ((logits.double() - logits.max()) / draw.temperature).exp()
    weights[weights < draw.min_p] = 0
    if 0 < draw.top_k < len(weights):
        weights[weights < weights.topk(draw.top_k).values[-1]] = 0
    if draw.top_p < 1:
        ranked = weights[weights > 0].sort(descending=True).values
        sums = ranked.cumsum(0)
        weights[weights < ranked[(sums < draw.top_p * sums[-1]).sum()]] = 0
    return weights


def _draw(logits: Tensor, draw: Draw) -> int:
    if not logits.max().isfinite():
        return NOT_FINITE
    if draw.temperature == 0:
        return int(logits.argmax())
    weights = kept_weights(logits, draw)
    (tokens,) = torch.where(weights > 0)
    sums = weights[tokens].cumsum(0)
    return int(tokens[(sums[:-1] <= draw.uniform * sums[-1]).sum()])
