"""`Watch`: finds the rank that has died or hangs, and tells the others."""

from __future__ import annotations

import struct
import threading
from collections.abc import Callable

import numpy as np

from qserve_core import QServeError

from .fatal import die
from .mesh import Mesh

TICK = 0.25  # seconds between beats
PATIENCE = 72  # ticks, not seconds, so that suspending all ranks together does no harm
GRACE = 5.0  # seconds in which a busy rank must notice the end by itself
_BEAT = struct.Struct("<q?4096s")  # progress, whether this is the end, and its cause in UTF-8


class Watch:
    """Rank 0 swaps beats with every other rank, on threads and connections that do nothing else.

    Used as a context, it marks a wait for the other ranks. All ranks make the same waits in the same order, so the
    one that has made the fewest is the one that the others are waiting for.
    """

    def __init__(self, mesh: Mesh, on_end: Callable[[], None]) -> None:
        self._mesh, self._on_end = mesh, on_end
        self.ended = threading.Event()
        self.failure = ""
        self.busy = mesh.rank > 0  # whether the process must exit if it does not notice the end
        self._lock = threading.Lock()
        self._progress = [0] * mesh.ranks  # odd during a wait
        self._silence = dict.fromkeys([0] if mesh.rank else mesh.peers, 0)
        self._links = [threading.Thread(target=self._link, args=(peer,), daemon=True) for peer in self._silence]
        self._judge = threading.Thread(target=self._judge_ranks, daemon=True)
        for thread in (*self._links, self._judge):
            thread.start()

    def __enter__(self) -> None:
        self._progress[self._mesh.rank] += 1

    def __exit__(self, *_: object) -> None:
        self._progress[self._mesh.rank] += 1

    def end(self, failure: str = "") -> None:
        """Tell all ranks to stop. The first cause stands."""
        with self._lock:
            if not self.ended.is_set():
                self.failure = failure
                self.ended.set()

    def check(self) -> None:
        if self.ended.is_set():
            raise QServeError(self.failure or "the model has been closed")

    def close(self) -> None:
        self.end()
        if threading.current_thread() not in (self._judge, *self._links):  # the garbage collector runs on any thread
            self._judge.join(GRACE)

    def _link(self, peer: int) -> None:
        theirs = np.empty(_BEAT.size, np.uint8)
        last = ended = False
        while not last and not ended:
            last = self.ended.wait(TICK)
            ours = _BEAT.pack(self._progress[self._mesh.rank], last, self.failure.encode(errors="replace"))
            try:
                self._mesh.exchange({peer: np.frombuffer(bytearray(ours), np.uint8)}, {peer: theirs})
            except RuntimeError:
                return self.end(f"rank {peer} has died")
            self._silence[peer] = 0
            self._progress[peer], ended, cause = _BEAT.unpack(theirs.data)
            if ended:
                self.end(cause.rstrip(b"\0").decode(errors="replace"))
        return None

    def _judge_ranks(self) -> None:
        seen, stalled = list(self._progress), 0
        while not self.ended.wait(TICK):
            for peer in self._silence:
                self._silence[peer] += 1
                if self._silence[peer] > PATIENCE:
                    self.end(f"rank {peer} has not answered for {PATIENCE * TICK:.0f} s")
            waiting = self._mesh.rank == 0 and any(count % 2 for count in seen)
            seen, stalled = list(self._progress), stalled + 1 if waiting and seen == self._progress else 0
            if stalled > PATIENCE + 4:  # later than silence, which is the better evidence
                late = " and ".join(f"rank {rank}" for rank, count in enumerate(seen) if count == min(seen))
                self.end(f"a step has been stuck for {stalled * TICK:.0f} s on {late}")
        self._wind_up()

    def _wind_up(self) -> None:
        last_resort = threading.Timer(GRACE, lambda: self.busy and die(self.failure or "rank 0 has closed the model"))
        last_resort.daemon = True
        last_resort.start()
        self._on_end()
        for link, silence in zip(self._links, self._silence.values()):
            link.join(0 if silence > PATIENCE else 8 * TICK)  # for the last beat
        self._mesh.abort()
        for link in self._links:
            link.join()
