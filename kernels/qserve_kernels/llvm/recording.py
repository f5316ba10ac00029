"""A step while it is being recorded: its stages, and the buffers that its values live in."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from qserve_core import Array

from .compiler import Kernel, compiled
from .emit import LANES
from .isa import Isa
from .memory import Arena, Field
from .scheduler import Stage, Task, program


@dataclass(frozen=True, eq=False)
class Extent:
    """The rows of a buffer that are in use, which change from step to step."""

    numbers: Array  # int64: how many there are, and the first of them
    capacity: int
    within: Extent | None = None  # for an expert's rows: the tokens, any number of which it may get


class Rows:
    """A value of the step: float32 [tokens, columns]. Its buffer is reused once the decoder lets go of this."""

    def __init__(self, buffer: Array, columns: int, extent: Extent) -> None:
        self.buffer, self.columns, self.extent = buffer, columns, extent

    @property
    def stride(self) -> int:
        return int(self.buffer.strides[0])


class Recording:
    def __init__(self, isa: Isa, threads: int) -> None:
        self.isa, self.threads, self.arena = isa, threads, Arena()
        self.scratch_bytes = 0
        self.most_tasks = 1
        self.pieces: list[int | Callable[[], None]] = []  # programs, and the host calls between them
        self._stages: list[Stage] = []
        self._free: dict[tuple[int, int], list[Array]] = defaultdict(list)

    def extent(self, capacity: int) -> Extent:
        return Extent(self.arena.zeros((2,), np.int64), capacity)

    def rows(self, columns: int, extent: Extent) -> Rows:
        # An odd number of cache lines keeps the rows from all falling into one cache set.
        shape = extent.capacity, (-(-columns // LANES) | 1) * LANES
        free = self._free[shape]
        rows = Rows(free.pop() if free else self.arena.zeros(shape, np.float32), columns, extent)
        weakref.finalize(rows, free.append, rows.buffer)
        return rows

    def need_scratch(self, nbytes: int) -> None:
        self.scratch_bytes = max(self.scratch_bytes, -(-nbytes // 4096) * 4096 + 4096)

    def task(
        self, kernel: Kernel, arguments: Sequence[Field], count: Array, each: int = 1, fixed: int = 0,
        **constants: Hashable,
    ) -> Task[Field]:  # fmt: skip
        return Task(compiled(self.isa, kernel, **constants), self.arena.records([arguments]), count, each, fixed)

    def stage(self, *tasks: Task[Field], weights: Sequence[Sequence[Array]] = ()) -> None:
        self._stages.append(Stage(tasks, weights))
        self.most_tasks = max(self.most_tasks, len(tasks))

    def host_call(self, function: Callable[[], None]) -> None:
        self.end_program()
        self.pieces.append(function)

    def end_program(self) -> None:
        if self._stages:
            self.pieces.append(program(self.arena, self._stages))
        self._stages = []
