"""The sampler that `Draw` describes. It runs where the logits are, and waits only for the tokens."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ..runner import NOT_FINITE, Draw
from .arithmetic import slabs, staged

_VALUES_AT_ONCE = 1 << 22


def sample(logits: Tensor, draws: Sequence[Draw]) -> list[int]:
    """A token for each of the first len(draws) rows."""
    return sample_on_device(logits, draws).tolist() if draws else []


def sample_on_device(logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    """Nothing here may read a tensor's values, which would make the host wait for the step."""
    tokens = [_sample(logits[rows], draws[rows]) for rows in slabs(len(draws), logits.shape[1], _VALUES_AT_ONCE)]
    return torch.cat(tokens) if len(tokens) > 1 else tokens[0]


def _sample(logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    largest, tokens = logits.max(1, keepdim=True)
    if any(draw.temperature for draw in draws):
        size = logits.shape[1]
        draws = [draw._replace(top_k=draw.top_k if 0 < draw.top_k < size else size) for draw in draws]
        table = staged(torch.tensor(draws, dtype=torch.float64), logits).to(logits.device, non_blocking=True)
        temperature, top_k, top_p, min_p, uniform = table.T[:, :, None]
        weights = ((logits.double() - largest) / temperature).exp()
        weights = weights.where(weights >= min_p, 0)
        if any(draw.temperature and (draw.top_k < size or draw.top_p < 1) for draw in draws):
            weights = weights.where(weights >= _least_kept(weights, top_k.long(), top_p), 0)
        sums = weights.cumsum(1)
        # The last token with any weight passes, however the sums were rounded.
        sums = sums.where(weights > 0, 0)
        passed = sums > uniform * sums.amax(1, keepdim=True)
        tokens = tokens.where(temperature == 0, passed.byte().argmax(1, keepdim=True))
    return tokens.where(largest.isfinite(), NOT_FINITE)[:, 0]


def _least_kept(weights: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """The smallest weight of each row that passes both filters."""
    ranked = weights.sort(dim=1, descending=True).values
    kth = ranked.gather(1, top_k - 1)
    sums = ranked.where(ranked >= kth, 0).cumsum(1)
    needed = (sums < top_p * sums[:, -1:]).sum(1, keepdim=True)
    return kth.where(top_p >= 1, ranked.gather(1, needed).maximum(kth))
