"""What this CPU can do at best: streaming reads, and int8 products. They run on the same threads as a model would."""

from __future__ import annotations

import itertools
import statistics
import time
from collections.abc import Hashable

import numpy as np

from qserve_core import Array

from .compiler import Kernel
from .emit import I8, I32, LANES, LINE, V, Var, const, load, loop, prefetch, store
from .isa import Isa, chosen_isa
from .recording import Recording
from .scheduler import Pool, Stage, program

ITEM_BYTES = 1 << 20
STREAMS, LEADS = (1, 2, 4), (0, 2048, 8192)  # the best pair differs from CPU to CPU
QUADS = 64  # of columns in one tile of products
RESULT_BYTES, SCRATCH_BYTES = 4096, 16384
TILES = 1024  # in an item
ITEMS_PER_THREAD = 128


def read(arguments: V, item: V, scratch: V, *, streams: int, ahead: int) -> None:
    """Kernel: add up an item's memory."""
    total, part = Var(const(0, I32, LANES)), ITEM_BYTES // streams
    base = load(arguments) + item * ITEM_BYTES
    for at in loop(base, base + part, LINE):
        for stream in range(streams):
            if ahead:
                prefetch(at + (stream * part + ahead))
            total.add(load(at + stream * part, I32, LANES))
    store(scratch, total.get())


def multiply(arguments: V, item: V, scratch: V, *, isa: Isa) -> None:
    """Kernel: multiply 4-bit codes that need no unpacking and stay in the nearest cache."""
    # Operands lie right after the results, since distant addresses can evict each other from that cache.
    data = scratch + RESULT_BYTES
    for at in loop(0, QUADS * 4 * isa.strip, LINE):
        store(data + at, load(load(arguments) + at, I8, LINE))

    def codes(quad: int) -> V:
        return load(data + quad * 4 * isa.strip, I8, 4 * isa.strip)

    def acts(quad: int, token: int) -> V:
        return load(data + 4 * (quad * isa.tile + token), I32)

    for _ in loop(0, TILES):
        for token, sums in enumerate(isa.dots([codes], acts, [None] * isa.tile, range(QUADS))[0]):
            store(scratch + token * 4 * isa.strip, sums)


class Probes:
    """Each probe takes some tens of milliseconds. `nbytes` should be far larger than the CPU's caches."""

    def __init__(self, threads: int, nbytes: int) -> None:
        isa = self.isa = chosen_isa()
        self._recording = Recording(isa, threads)
        arena = self._recording.arena
        memory = arena.zeros((nbytes // ITEM_BYTES, ITEM_BYTES))
        memory[:] = np.random.default_rng(0).integers(16, size=ITEM_BYTES, dtype=np.uint8)
        self._pool = Pool(isa, arena, threads, SCRATCH_BYTES, 1)
        self._bytes, items = memory.nbytes, ITEMS_PER_THREAD * threads
        self._operations = 2 * items * TILES * 4 * QUADS * isa.strip * isa.tile
        self._multiply = self._program(multiply, memory, items)
        reads = [
            self._program(read, memory, len(memory), streams=streams, ahead=ahead)
            for streams, ahead in itertools.product(STREAMS, LEADS)
        ]
        times = zip(*([self._seconds(each) for each in reads] for _ in range(5)))
        self._read = min(zip(map(statistics.median, times), reads))[1]

    def bandwidth(self) -> float:
        """Bytes in a second."""
        return self._bytes / min(self._seconds(self._read) for _ in range(2))  # the first wakes the threads

    def int8_peak(self) -> float:
        """Operations in a second, of which a multiply-add is two."""
        return self._operations / min(self._seconds(self._multiply) for _ in range(2))

    def close(self) -> None:
        self._pool.close()

    def _program(self, kernel: Kernel, memory: Array, items: int, **constants: Hashable) -> int:
        recording = self._recording
        task = recording.task(kernel, [memory], recording.arena.records([[1]]), items, 0, **constants)
        return program(recording.arena, [Stage([task])])

    def _seconds(self, recorded: int) -> float:
        start = time.perf_counter()
        self._pool.run(recorded)
        return time.perf_counter() - start
