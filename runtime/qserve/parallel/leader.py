"""`Leader`: all ranks, as the one `Runner` that the engine sees."""

from __future__ import annotations

import signal
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from qserve_core import Floats
from qserve_kernels.runner import Chunk, Draw, Runner

from .rank import Rank


class Leader(Runner):
    def __init__(self, rank: Rank) -> None:
        super().__init__(rank.backend.settings)
        self.name, self.arithmetic = rank.backend.name, rank.backend.arithmetic
        self._rank, self._backend, self._watch = rank, rank.backend, rank.group.watch
        self._close = weakref.finalize(self, _close, rank)

    def run(self, chunks: Sequence[Chunk]) -> None:
        self.check()
        with _uninterrupted():
            self._watch.busy = True
            try:
                self._rank.lead(chunks)
            except BaseException as error:  # the ranks are out of step for good
                failure = self._rank.group.fail(error)
                if failure is error:
                    raise
                raise failure from None
            finally:
                self._watch.busy = False
        self.check()  # an aborted NCCL step ends as if it had worked

    def logits(self, row: int) -> Floats:
        return self._backend.logits(row)

    def set_logits(self, row: int, values: Floats) -> None:
        self._backend.set_logits(row, values)

    def sample(self, draws: Sequence[Draw], vocabulary: int) -> list[int]:
        return self._backend.sample(draws, vocabulary)

    def check(self) -> None:
        self._watch.check()

    def close(self) -> None:
        self._close()


def _close(rank: Rank) -> None:
    rank.backend.close()  # first, as NCCL cannot end while a graph holds its collectives
    rank.group.watch.close()


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Hold Ctrl-C back until the block has ended, since the other ranks cannot leave a step half done."""
    handler = signal.getsignal(signal.SIGINT) if threading.current_thread() is threading.main_thread() else None
    if not callable(handler):
        yield
        return
    held: list[int] = []
    signal.signal(signal.SIGINT, lambda number, frame: held.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            handler(signal.SIGINT, None)
