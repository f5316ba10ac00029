"""`Worker`: the engine's thread, and the way from it to the event loop."""

from __future__ import annotations

import asyncio
import contextlib
import threading
import time
from collections.abc import AsyncIterator, Iterator

from ..engine.engine import Engine
from ..engine.output import Completion, Reader
from .metrics import Metrics
from .wire import HttpError

# The compute threads use every core, so each write to a socket delays a step. Streams are therefore written in
# bursts, which are further apart when there are more streams. A first token and an end go out at once.
SHORTEST_PAUSE, PAUSE_PER_STREAM, LONGEST_PAUSE = 0.02, 0.005, 0.1


class Job:
    """The sequences of one request."""

    def __init__(self, readers: list[Reader], streaming: bool) -> None:
        self.unread, self.streaming = readers, streaming
        self.news = asyncio.Event()
        self.failure: HttpError | None = None

    def due(self, burst: bool) -> list[Reader]:
        """The readers that are worth reading now."""
        return [
            reader
            for reader in self.unread
            if reader.sequence.finish_reason or (self.streaming and (burst or not reader.position) and reader.ready)
        ]

    async def parts(self) -> AsyncIterator[list[Completion]]:
        """What is new each time. Without streaming, each sequence comes once, whole."""
        while self.unread:
            await self.news.wait()
            self.news.clear()
            if self.failure:
                raise self.failure
            parts = [reader.read() for reader in self.due(burst=True)]
            self.unread = [reader for reader in self.unread if not reader.done]
            yield parts


class Worker:
    """Create and use it on the event loop's thread."""

    def __init__(self, engine: Engine, metrics: Metrics) -> None:
        self._engine, self._metrics = engine, metrics
        self._loop = asyncio.get_running_loop()
        self.death: asyncio.Future[BaseException] = self._loop.create_future()
        self._jobs: set[Job] = set()
        self._streams = 0
        self._work, self._stopping = threading.Event(), False
        self._thread = threading.Thread(target=self._run, name="qserve-engine", daemon=True)
        self._thread.start()

    def check(self) -> None:
        if self.death.done():
            raise HttpError(503, "the engine has died")

    @contextlib.contextmanager
    def running(self, readers: list[Reader], streaming: bool) -> Iterator[Job]:
        """Leaving the block, as a disconnect does, ends whatever is unfinished."""
        self.check()
        job, sequences = Job(readers, streaming), [reader.sequence for reader in readers]
        self._jobs.add(job)
        self._streams += streaming
        self._engine.add(sequences)
        self._work.set()
        try:
            yield job
        finally:
            self._jobs.remove(job)
            self._streams -= streaming
            self._engine.abort(sequences)
            self._work.set()
            self._metrics.record(sequences)

    async def complete(self, readers: list[Reader]) -> list[Completion]:
        with self.running(readers, streaming=False) as job:
            return sorted([part async for parts in job.parts() for part in parts], key=lambda part: part.index)

    def stop(self) -> None:
        self._stopping = True
        self._work.set()
        self._thread.join()

    def _run(self) -> None:
        try:
            while not self._stopping:
                while not self._work.wait(1):
                    self._engine.check()
                self._work.clear()
                self._serve()
        except BaseException as error:
            self._loop.call_soon_threadsafe(self._die, error)

    def _serve(self) -> None:
        engine, stats = self._engine, self._engine.stats
        last_burst = now = time.monotonic()
        while engine.busy and not self._stopping:
            before, generated, first, finished = now, stats.generated_tokens, stats.first_tokens, stats.finished
            engine.step()
            now, streams = time.monotonic(), self._streams
            self._metrics.record_step(now - before, stats.generated_tokens - generated - stats.first_tokens + first)
            if streams and now - last_burst > min(max(SHORTEST_PAUSE, PAUSE_PER_STREAM * streams), LONGEST_PAUSE):
                last_burst = now
                self._loop.call_soon_threadsafe(self._wake, True)
            elif stats.finished > finished or (streams and stats.first_tokens > first):
                self._loop.call_soon_threadsafe(self._wake, False)

    def _wake(self, burst: bool) -> None:
        for job in self._jobs:
            if job.due(burst):
                job.news.set()

    def _die(self, error: BaseException) -> None:
        self.death.set_result(error)
        for job in self._jobs:
            job.failure = HttpError(500, "the engine has died")
            job.news.set()
