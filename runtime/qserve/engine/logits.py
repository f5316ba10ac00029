"""The work on a row of logits that a `Runner` does not do: log-probabilities, penalties and masks."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from qserve_core import Floats, QServeError, RequestError

from .grammar import Constraint
from .sampling import Sampling

LOWEST_LOGPROB = -9999.0  # stands for minus infinity, which JSON cannot hold


class NotFiniteError(QServeError):
    def __init__(self) -> None:
        super().__init__("the model's logits are not finite: its weights are damaged, or it needs --dtype float32")


class Logprobs(NamedTuple):
    """One position, under the model's own distribution: before penalties, masks and temperature."""

    token_id: int
    logprob: float
    rank: int  # 1 for the likeliest token
    top: list[tuple[int, float]]  # the likeliest tokens, in order


def score(row: Floats, token: int, top: int) -> Logprobs:
    shifted = row - _largest(row)
    logprobs = np.maximum(shifted - np.log(np.exp(shifted).sum()), LOWEST_LOGPROB)
    best = np.argpartition(logprobs, -top)[-top:] if 0 < top < len(row) else np.arange(min(top, len(row)))
    pairs = sorted(zip(best.tolist(), logprobs[best].tolist()), key=lambda pair: (-pair[1], pair[0]))
    own = float(logprobs[token]) if token < len(row) else LOWEST_LOGPROB
    return Logprobs(token, own, int(np.count_nonzero(logprobs > own)) + 1, pairs)


def _largest(row: Floats) -> np.float32:
    largest: np.float32 = row.max()
    if not np.isfinite(largest):
        raise NotFiniteError
    return largest


def penalizes(sampling: Sampling) -> bool:
    return bool(sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty != 1)


def needs_shaping(sampling: Sampling) -> bool:
    """Whether every row of a sequence passes through a `Shaper`. `min_tokens` needs only its first rows to."""
    changed = penalizes(sampling) or sampling.logit_bias or sampling.allowed_token_ids or sampling.grammar
    return bool(changed) or sampling.logprobs is not None


class Shaper:
    """Changes one sequence's logits as its sampling fields ask, in vLLM's order."""

    def __init__(
        self, sampling: Sampling, prompt: Sequence[int], stop_ids: Collection[int], constraint: Constraint | None
    ) -> None:
        self._sampling, self._constraint = sampling, constraint
        self._stop_ids = list(stop_ids)
        self._biased = np.fromiter(sampling.logit_bias, np.intp)
        self._bias = np.fromiter(sampling.logit_bias.values(), np.float32)
        self._permitted = np.array(sampling.allowed_token_ids, np.intp)
        # Every token that a penalty applies to, with the number of times that it was generated.
        self._counts = dict.fromkeys(prompt, 0) if sampling.repetition_penalty != 1 else {}
        self._generated = 0

    def shape(self, raw: Floats, vocabulary: int) -> Floats:
        _largest(raw[:vocabulary])  # a mask must not hide a NaN
        row = raw.copy()
        row[self._biased] += self._bias
        if self._counts:
            self._penalize(row)
        real = row[:vocabulary]
        allowed = self._constraint.allowed(vocabulary) if self._constraint else None
        if len(self._permitted):
            listed = np.zeros(vocabulary, bool)
            listed[self._permitted] = True
            allowed = listed if allowed is None else allowed & listed
        if allowed is not None:
            if not allowed.any():
                raise RequestError("no token is allowed next, so the constraints cannot be met")
            np.putmask(real, ~allowed, -np.inf)
        if self._generated < self._sampling.min_tokens:
            stops = real[self._stop_ids]
            real[self._stop_ids] = -np.inf
            if real.max() == -np.inf:  # nothing but the end is allowed
                real[self._stop_ids] = stops
        return row

    def accept(self, token: int, piece: bytes) -> bool:
        """Note a generated token, and tell whether it completes the grammar."""
        self._generated += 1
        if penalizes(self._sampling):
            self._counts[token] = self._counts.get(token, 0) + 1
        return bool(self._constraint and self._constraint.accept(token, piece))

    def _penalize(self, row: Floats) -> None:
        sampling = self._sampling
        ids, counts = np.fromiter(self._counts, np.intp), np.fromiter(self._counts.values(), np.float32)
        values = row[ids]
        values = np.where(values > 0, values / sampling.repetition_penalty, values * sampling.repetition_penalty)
        row[ids] = values - sampling.frequency_penalty * counts - sampling.presence_penalty * (counts > 0)
