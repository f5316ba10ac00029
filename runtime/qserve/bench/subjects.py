"""What is timed: a model in qserve's hands, or in a peer's."""

from __future__ import annotations

import functools
import itertools
import math
import os
import time
from typing import Any, NamedTuple, Protocol, Self

from qserve_core import QServeError

from ..llm import LLM
from ..model.spec import UnknownArchitectureError
from ..source import open_source
from .cost import Cost
from .limits import Limits, limits

SAMPLING: dict[str, Any] = {"temperature": 1.0, "ignore_eos": True}  # with random weights, greedy output loops


class Timing(NamedTuple):
    prefill: float  # seconds until every sequence has its first token
    steps: list[float]  # seconds of each later step, which gave every sequence a token


class Subject(Protocol):
    def run(self, prompts: list[list[int]], steps: int, kept: int = 0) -> Timing:
        """The prompts have one length, and their first `kept` tokens are those of the last run."""


class _Mark(NamedTuple):
    time: float
    first_tokens: int
    tokens: int


class Ours:
    """Times `LLM.generate` by noting when each of the engine's steps ends. `kept` needs the prefix cache."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        start = time.perf_counter()
        self.llm = LLM(model, **{"speculation": False, "enable_prefix_caching": False, **options})
        self.load_seconds = time.perf_counter() - start
        self.settings, self.path = self.llm.model.runner.settings, self.llm.source.checkpoint.path
        self.file_bytes = sum(tensor.nbytes for tensor in self.llm.source.checkpoint.tensors.values())

    @functools.cached_property
    def cost(self) -> Cost | None:
        try:
            return Cost(open_source(self.path, self.llm.options.quant), self.settings.kv_dtype)
        except UnknownArchitectureError:
            return None

    @property
    def limits(self) -> Limits:
        return limits(self.settings.device, self.settings.threads)

    def run(self, prompts: list[list[int]], steps: int, kept: int = 0) -> Timing:
        batch, room = len(prompts), self.settings.max_tokens
        # The first sequences decode while the last are still being read, and must outlast them.
        tokens = batch * (len(prompts[0]) - kept)
        lead = math.ceil(tokens / max(1, room - batch)) if steps and batch > 1 and tokens > room else 0
        marks, cached = self._generate(prompts, 1 + lead + steps)
        if cached != kept * batch:
            raise QServeError(f"{cached} tokens were cached, not {kept * batch}, so the timing would be wrong")
        begun = next(at for at, mark in enumerate(marks) if mark.first_tokens == marks[0].first_tokens + batch)
        whole = [b.time - a.time for a, b in itertools.pairwise(marks[begun:]) if b.tokens - a.tokens == batch]
        if len(whole) < steps:
            raise QServeError(f"{batch} sequences cannot decode together; see max_num_seqs and the KV cache's size")
        return Timing(marks[begun].time - marks[0].time, whole[:steps])

    def _generate(self, prompts: list[list[int]], max_tokens: int) -> tuple[list[_Mark], int]:
        engine: Any = self.llm.engine
        step, stats, marks = engine.step, engine.stats, []

        def mark() -> None:
            marks.append(_Mark(time.perf_counter(), stats.first_tokens, stats.generated_tokens))

        def marked_step() -> None:
            step()
            mark()

        engine.step = marked_step
        try:
            mark()
            results = self.llm.generate(prompts, max_tokens=max_tokens, **SAMPLING)
        finally:
            del engine.step
        return marks, sum(result.cached_tokens for result in results)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.llm.close()
