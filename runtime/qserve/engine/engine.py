"""`Engine`: runs steps for whichever sequences it has been given."""

from __future__ import annotations

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING, TypeAlias

from qserve_core import Floats, QServeError
from qserve_kernels.runner import NOT_FINITE, PAGE, Chunk, Draw, OverlappingRunner

from ..options import Options
from .logits import NotFiniteError, score
from .scheduler import Scheduler
from .sequence import GREEDY, FinishReason, Sequence
from .stats import Stats

if TYPE_CHECKING:
    from ..model.load import Model

_PATIENCE = 0.005  # how long a thread waits for its turn before it looks at its own sequences again

# A step that has been started: what it holds, its logits from before shaping, and a way to wait for its tokens
_Started: TypeAlias = tuple[list[Sequence], list[Chunk], dict[Sequence, Floats], Callable[[], list[int]]]


class Engine:
    """It has no thread of its own. Any thread may add, abort and step, and a step serves everybody's sequences."""

    def __init__(self, model: Model, vocabulary: int, options: Options) -> None:
        settings = model.runner.settings
        self.stats = Stats()
        self.scheduler = Scheduler(
            pages=max(settings.pages, 0 if model.paged else -(-settings.context // PAGE)),
            seats=options.max_num_seqs if model.paged else 1,
            max_tokens=settings.max_tokens,
            max_outputs=settings.max_outputs,
            caching=options.enable_prefix_caching and model.paged,
            speculation=options.speculation and model.paged,
            stats=self.stats,
        )
        self._runner, self._vocabulary = model.runner, vocabulary
        self._overlapping = model.runner if isinstance(model.runner, OverlappingRunner) else None
        self._ahead: _Started | None = None  # the next step, if the device already has it
        self._arriving: deque[Sequence] = deque()
        self._leaving: deque[Sequence] = deque()
        self._live: dict[Sequence, None] = {}  # in order of arrival
        self._changing: Sequence | None = None  # the one that an interruption would leave half updated
        self._lock = threading.RLock()  # which, unlike a plain lock, knows its owner after an interruption
        self._owner: int | None = None
        self._closed = False

    @property
    def busy(self) -> bool:
        return bool(self._live or self._arriving or self._leaving)

    @property
    def queued(self) -> int:
        return len(self._arriving) + len(self.scheduler.waiting)

    def add(self, sequences: Iterable[Sequence]) -> None:
        self._arriving.extend(sequences)

    def abort(self, sequences: Iterable[Sequence]) -> None:
        """End those that are unfinished, at the start of the next step or at `settle`."""
        self._leaving.extend([sequence for sequence in sequences if not sequence.finish_reason])

    def settle(self) -> None:
        """Free the pages of aborted sequences now."""
        # The garbage collector may close a stream in the middle of a step, and the next step then frees it.
        while self._leaving and self._owner != threading.get_ident():
            self._take_turn(self._take_mail)

    def step(self) -> None:
        """Run one step, or wait a moment while another thread does."""
        self._take_turn(self._step)

    def check(self) -> None:
        """Raise if the model has failed between steps."""
        self._runner.check()

    def close(self) -> None:
        was_closed, self._closed = self._closed, True
        with self._lock:
            if not was_closed:
                self._runner.close()

    def _take_turn(self, work: Callable[[], None]) -> None:
        try:
            if self._lock.acquire(timeout=_PATIENCE):
                self._owner = threading.get_ident()
                work()
                self._owner = None
                self._lock.release()
        except BaseException:
            if self._owner == threading.get_ident():
                self._recover()
                self._owner = None
            with contextlib.suppress(RuntimeError):  # Ctrl-C may have come while the lock was not ours
                self._lock.release()
            raise

    def _step(self) -> None:
        if self._closed:
            raise QServeError("the model has been closed")
        if self._arriving or self._leaving:
            self._take_mail()
        if self._ahead:
            started, self._ahead = self._ahead, None
        else:
            sequences, chunks = self.scheduler.schedule()
            if not chunks:
                return
            self._runner.run(chunks)
            started = self._start_sampling(sequences, chunks)
        sequences, chunks, unshaped, wait = started
        if self._overlapping and (following := self.scheduler.schedule_ahead(sequences, chunks)):
            self._overlapping.run_ahead(following[1])
            self._ahead = self._start_sampling(*following)
        sampled = iter(wait())
        for sequence, chunk in zip(sequences, chunks):
            self._changing = sequence
            try:
                self._advance(sequence, chunk, sampled, unshaped)
            except QServeError as error:
                self._finish(sequence, "error", error)
        self._changing = None

    def _start_sampling(self, sequences: list[Sequence], chunks: list[Chunk]) -> _Started:
        """Ask for the tokens of the step that the runner has just been given."""
        self.stats.steps += 1
        draws: list[Draw] = []
        unshaped: dict[Sequence, Floats] = {}
        for sequence, chunk in zip(sequences, chunks):
            if sequence.shaper or sequence.observer:
                self._prepare(sequence, chunk, len(draws), unshaped)
            after = chunk.start + len(chunk.tokens)
            if chunk.outputs == 1:
                draws.append(sequence.draw(after))
            elif after > len(sequence.tokens):
                draws += map(sequence.draw, range(len(sequence.tokens), after + 1))
            elif chunk.outputs:
                draws += [*[GREEDY] * (chunk.outputs - 1), sequence.draw(after)]
        if not draws:
            return sequences, chunks, unshaped, list
        if self._overlapping:
            return sequences, chunks, unshaped, self._overlapping.start_sampling(draws, self._vocabulary)
        return sequences, chunks, unshaped, partial(self._runner.sample, draws, self._vocabulary)

    def _take_mail(self) -> None:
        while self._arriving:
            sequence = self._arriving[0]
            if sequence not in self._live:
                self._live[sequence] = None
                self.scheduler.waiting.append(sequence)
            self._arriving.popleft()
        for _ in range(len(self._leaving)):
            sequence = self._leaving[0]
            if sequence in self._live:
                self._finish(sequence, "abort")
            elif sequence in self._arriving:  # added and aborted since the loop above
                return
            self._leaving.popleft()

    def _prepare(self, sequence: Sequence, chunk: Chunk, row: int, unshaped: dict[Sequence, Floats]) -> None:
        """Do the work on a chunk's logits that comes before sampling. A failure is kept for `_advance`."""
        after = chunk.start + len(chunk.tokens)
        self._changing = sequence
        try:
            if sequence.observer:
                for position in range(sequence.observed, min(after, sequence.prompt_length)):
                    sequence.observer(sequence, position, self._runner.logits(row + chunk.outputs - after + position))
                    sequence.observed += 1
            if sequence.shaper and len(sequence.tokens) == after < sequence.shaped_until:
                row += chunk.outputs - 1
                logits = self._runner.logits(row)
                if sequence.sampling.logprobs is not None:
                    unshaped[sequence] = logits[: self._vocabulary].copy()
                self._runner.set_logits(row, sequence.shaper.shape(logits, self._vocabulary))
        except QServeError as error:
            sequence.error = error
        self._changing = None

    def _advance(
        self, sequence: Sequence, chunk: Chunk, sampled: Iterator[int], unshaped: dict[Sequence, Floats]
    ) -> None:
        picks = [next(sampled)] if chunk.outputs == 1 else [next(sampled) for _ in range(chunk.outputs)]
        if sequence.finish_reason:
            # It ended after this step was sent. The extra position lies in a page that the prefix cache was never
            # offered, and whoever has that page next writes to it in a later step.
            return
        if sequence.error:
            raise sequence.error
        tokens, stats = sequence.tokens, self.stats
        after = chunk.start + len(chunk.tokens)
        drafted = after - len(tokens)
        reason: FinishReason | None = None
        if drafted < 0 or len(tokens) == sequence.end:
            if NOT_FINITE in picks:
                raise NotFiniteError
            sequence.computed, reason = after, None if drafted < 0 else "length"
        else:
            if not sequence.first_token:
                sequence.first_token = time.monotonic()
                stats.first_tokens += 1
            stats.drafted_tokens += drafted
            # Each row is sampled just as plain decoding would, and counts only if the guesses before it were right.
            for back in range(-1 - drafted, 0):
                token = picks[back]
                if token == NOT_FINITE:
                    raise NotFiniteError
                if unshaped and sequence in unshaped:
                    sequence.logprobs.append(score(unshaped[sequence], token, sequence.sampling.logprobs or 0))
                reason = sequence.append(token)
                stats.generated_tokens += 1
                if reason or back == -1 or token != chunk.tokens[back + 1]:
                    break
                stats.accepted_tokens += 1
            sequence.computed = len(tokens) - 1
        if sequence.computed // PAGE > sequence.published:
            self.scheduler.publish(sequence)
        if reason:
            self._finish(sequence, reason)

    def _finish(self, sequence: Sequence, reason: FinishReason, error: QServeError | None = None) -> None:
        self.scheduler.remove(sequence)
        sequence.error, sequence.finished = error, time.monotonic()
        sequence.finish_reason = reason
        del self._live[sequence]
        self.stats.finished += 1
        if not self.scheduler.running:
            self._ahead = None  # nobody is left to want its tokens

    def _recover(self) -> None:
        """After Ctrl-C or a backend's failure nothing is known about the cache, so every sequence starts it again."""
        broken, self._changing, self._ahead = self._changing, None, None
        self._live = {sequence: None for sequence in self._live if not sequence.finish_reason}
        self.scheduler.restart(list(self._live))
        if broken and broken in self._live:
            self._finish(broken, "error", QServeError("the step that served this request was interrupted"))
