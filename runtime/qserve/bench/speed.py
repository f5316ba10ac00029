"""Prefill and decode of several subjects in turns, between probes of the hardware."""

from __future__ import annotations

import functools
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from qserve_core import Array

from .figures import Figure, Row, in_turns, rested
from .subjects import Ours, Subject, Timing

OURS = "qserve"


def random_prompts(vocabulary: int, count: int, length: int) -> list[list[int]]:
    """Unseeded, so that no server's cache has seen them."""
    return [random.choices(range(3, vocabulary), k=length) for _ in range(count)]


@dataclass(frozen=True)
class Work:
    """With no steps the prompts are timed, and otherwise only the steps."""

    batch: int
    prompt: int
    steps: int = 0
    kept: Sequence[int] = ()  # tokens before the prompt, which every subject already holds

    def __str__(self) -> str:
        if not self.steps:
            return f"prefill {self.prompt:,}"
        return "decode" if self.batch == 1 else f"decode, batch {self.batch}"

    @property
    def tokens(self) -> int:
        return self.batch * (self.steps or self.prompt)

    def run(self, subject: Subject, vocabulary: int) -> Timing:
        prompts = [[*self.kept, *prompt] for prompt in random_prompts(vocabulary, self.batch, self.prompt)]
        return subject.run(prompts, self.steps, len(self.kept))

    def seconds(self, timing: Timing) -> float:
        return sum(timing.steps) if self.steps else timing.prefill


@dataclass(frozen=True)
class Comparison:
    """Its arrays have an entry for each round."""

    work: Work
    ours: Ours
    timings: Mapping[str, list[Timing]]  # by subject
    bandwidth: Array
    int8_peak: Array | None

    def rate(self, name: str = OURS) -> Array:
        """Tokens in a second."""
        return np.array([self.work.tokens / self.work.seconds(timing) for timing in self.timings[name]])

    def byte_rate(self, subject: Ours, name: str = OURS) -> Array | None:
        work = self.work
        if not (work.steps and subject.cost):
            return None
        position = len(work.kept) + work.prompt + (work.steps + 1) / 2
        return self.rate(name) / work.batch * subject.cost.step_bytes(work.batch, position)

    def ratio(self, name: str) -> Figure:
        return Figure.of(self.rate() / self.rate(name), "x")

    def row(self, *others: str) -> Row:
        """qserve's speed, as a share of the limits too, and then that of each of `others`."""
        work, cost, read = self.work, self.ours.cost, self.byte_rate(self.ours)
        row: Row = {"work": str(work), "tok/s": Figure.of(self.rate())}
        row["GB/s"] = None if read is None else Figure.of(read / 1e9).value
        row["of bandwidth"] = None if read is None else Figure.of(read / self.bandwidth, "%")
        if cost and self.int8_peak is not None:
            each = cost.operations(work.tokens, work.tokens if work.steps else work.batch) / work.tokens
            row["of int8 peak"] = Figure.of(self.rate() * each / self.int8_peak, "%")
        for name in others:
            row |= {f"{name} tok/s": Figure.of(self.rate(name)).value, f"against {name}": self.ratio(name)}
        return row


def compare(ours: Ours, others: Mapping[str, Subject], work: Work, rounds: int) -> Comparison:
    """Bandwidth is probed just before and just after qserve's turn."""
    vocabulary, limits = ours.llm.intake.vocabulary, ours.limits
    warm_up = Work(work.batch, min(work.prompt, 8), min(work.steps, 2), work.kept)
    for subject in (ours, *others.values()):
        warm_up.run(subject, vocabulary)
    turns = {name: functools.partial(work.run, subject, vocabulary) for name, subject in others.items()}

    def probed() -> tuple[Timing, float, float]:
        before, timing = limits.bandwidth(), rested(work.run, ours, vocabulary)
        after = rested(limits.bandwidth)
        return timing, (before + after) / 2, limits.int8_peak() if limits.int8_peak else 0

    sides: dict[str, Callable[[], Any]] = {OURS: probed, **turns}
    timings = in_turns(sides, rounds)
    timings[OURS], bandwidth, peak = map(list, zip(*timings[OURS]))
    return Comparison(work, ours, timings, np.array(bandwidth), np.array(peak) if limits.int8_peak else None)
