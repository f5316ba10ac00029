"""Replaying a recorded step on native threads.

A program is a table of stages, and a stage is a list of tasks that do not depend on each other. A task's kernel is
called as kernel(arguments, item, scratch) for each of its items, whose number follows from the batch.
"""

from __future__ import annotations

import ctypes
import itertools
import sys
import threading
from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from qserve_core import Array

from .compiler import as_function
from .emit import (
    I32,
    LINE,
    V,
    Var,
    assembly,
    atomic_add,
    atomic_load,
    atomic_store,
    call,
    const,
    fields,
    load,
    loop,
    prefetch,
    store,
    when,
    while_,
)  # fmt: skip
from .isa import Isa
from .memory import Arena, Field, address

F = TypeVar("F")  # a record's fields are `V` in a kernel, and `Field` while recording

SPINS = 10000  # polls, some 200 microseconds' worth, before a waiting thread starts to nap
NAPS = 100  # before a helper goes back to sleep until the next step
WARM_BYTES = 196608  # of its next weights that a waiting thread pulls into its cache
WARM_LINES = 16  # between polls
# The control block keeps what different threads write 128 bytes apart.
_ENDED, _FINISHED, _CURSORS, _APART = 128, 256, 384, 128
_NEXT = 0xFFFFFFFF  # a cursor is end << 32 | next item


class Task(NamedTuple, Generic[F]):
    kernel: F
    arguments: F
    counter: F  # the address of a number that the batch sets, such as its tokens; if it is 0, the task is skipped
    items_each: F  # items = that number * items_each + items_fixed
    items_fixed: F


class Stage(NamedTuple):
    tasks: Sequence[Task[Field]]
    weights: Sequence[Sequence[Array]] = ()  # for each thread, where it starts to stream: twice `isa.streams` places


class _StageFields(NamedTuple, Generic[F]):
    tasks: F  # 0 ends the program
    length: F
    upcoming: F  # int64 [thread, place]: addresses at which each thread will start to stream in a later stage


class _Control(NamedTuple, Generic[F]):
    threads: F
    nap: F  # a function, and its argument
    nap_length: F
    opened: F  # an `_Opened`, and then an `_OpenTask` for each of its tasks that has items


class _Opened(NamedTuple):
    following: V  # the next stage
    items: V


class _OpenTask(NamedTuple):
    end: V  # the items of this task and of those before it
    kernel: V
    arguments: V


def program(arena: Arena, stages: Sequence[Stage]) -> int:
    records, upcoming = [_StageFields[Field](0, 0, 0)], None
    for tasks, weights in reversed(stages):
        records.append(_StageFields(arena.records(tasks), len(tasks), upcoming))
        if weights:
            upcoming = arena.records(weights)
    return address(arena.records(reversed(records)))


class _Replay:
    """Emits one thread's part in running programs.

    There is no barrier at which threads must arrive. A stage's items are dealt out as one range for each thread. A
    thread drains its own range from the front and then the others' from the back, and whoever finishes the last item
    opens the next stage. So an absent thread delays nobody.
    """

    def __init__(self, control: V, me: V, scratch: V) -> None:
        self.control, self.me, self.scratch = control, me, scratch
        self.threads, self.nap, self.nap_length, self.opened = fields(_Control, control)
        self.warm, self.warmed = Var(const(0)), Var(const(0))  # a stage's `upcoming`, and how far it was prefetched

    def cursor(self, thread: V) -> V:
        return self.control + _CURSORS + thread * _APART

    def run(self, item: V) -> None:
        entry, first = Var(self.opened + 16), Var(const(0))
        for _ in while_(lambda: load(entry.get()) <= item):
            first.set(load(entry.get()))
            entry.add(24)
        _, kernel, arguments = fields(_OpenTask, entry.get())
        call(kernel, arguments, item - first.get(), self.scratch)

    def open_from(self, first: V) -> None:
        """Run stages that are not worth sharing, then deal out the next one or end the program."""
        stage, total = Var(first), Var(const(0))
        for _ in while_(lambda: (load(stage.get()) > 0) & (total.get() < 2)):
            total.set(self._list_tasks(stage.get()))
            with when(total.get().eq(1)):
                self.run(const(0))
            stage.add(8 * len(_StageFields._fields))
        store(self.opened, stage.get())
        store(self.opened + 8, total.get())
        with when(total.get() < 2):
            atomic_store(self.control + _ENDED, const(1))
        with when(total.get() > 1):
            atomic_store(self.control + _FINISHED, const(0))
            for turn in loop(self.me + 1, self.me + 1 + self.threads):
                thread = turn % self.threads
                start, end = (total.get() * (thread + side) // self.threads for side in (0, 1))
                with when(start < end):
                    atomic_store(self.cursor(thread), end << 32 | start)

    def _list_tasks(self, stage: V) -> V:
        tasks, length, _ = fields(_StageFields, stage)
        entry, total = Var(self.opened + 16), Var(const(0))
        for index in loop(0, length):
            task = fields(Task, tasks, index)
            with when(load(task.counter) > 0):
                total.add(load(task.counter) * task.items_each + task.items_fixed)
                for at, value in enumerate(_OpenTask(total.get(), task.kernel, task.arguments)):
                    store(entry.get() + 8 * at, value)
                entry.add(24)
        return total.get()

    def drain(self) -> V:
        """Run items until none is left to take, and return how many that was."""
        done, turn = Var(const(0)), Var(const(0))

        def remains(ticket: V) -> V:
            return (ticket & _NEXT) < ticket.signed_shift(32)

        for _ in while_(lambda: turn.get() < self.threads):
            own, cursor = turn.get().eq(0), self.cursor((self.me + turn.get()) % self.threads)
            seen = atomic_load(cursor)
            with when(remains(seen)):
                # An atomic stalls the stream of weights, so the owner takes many items at first and fewer later.
                taken = own.where((((seen >> 32) - (seen & _NEXT)) // 4).max(1), 1)
                ticket = atomic_add(cursor, own.where(taken, -(1 << 32)))
                with when(remains(ticket)):  # the stage cannot close while these items are uncounted
                    first = own.where(ticket & _NEXT, (ticket >> 32) - 1)
                    for item in loop(first, (first + taken).min(ticket >> 32)):
                        self.run(item)
                        done.add(1)
            turn.add(remains(seen).where(const(0), 1))
        return done.get()

    def report(self, done: V) -> None:
        following, items = fields(_Opened, self.opened)
        upcoming = fields(_StageFields, following, -1).upcoming
        self.warmed.set(upcoming.eq(self.warm.get()).where(self.warmed.get(), 0))
        self.warm.set(upcoming)
        with when((atomic_add(self.control + _FINISHED, done) + done).eq(items)):
            self.open_from(following)

    def wait(self, isa: Isa, polls: V) -> None:
        """Keep memory busy with the next weights. After long, nap, which frees the core for a preempted thread."""
        places = 2 * isa.streams
        warming, each = (self.warm.get() > 0) & (self.warmed.get() < WARM_BYTES // places), WARM_LINES // places * LINE
        with when(warming):
            starts = [load(self.warm.get() + (self.me * places + n) * 8) + self.warmed.get() for n in range(places)]
            for at, start in itertools.product(range(0, each, LINE), starts):
                prefetch(start + at)
            self.warmed.add(each)
        with when(warming.eq(0)):
            assembly(isa.pause)
        with when(polls > SPINS):
            call(self.nap, self.nap_length.to(I32))


def replay(control: V, first_stage: V, me: V, scratch: V, *, isa: Isa) -> None:
    """Kernel: run a program (thread 0), or help with programs until idle for a while (the others)."""
    thread, polls = _Replay(control, me, scratch), Var(const(0))
    with when(me.eq(0)):
        atomic_store(control + _ENDED, const(0))
        thread.open_from(first_stage)
    for _ in while_(lambda: me.eq(0).where(atomic_load(control + _ENDED).eq(0), polls.get() < SPINS + NAPS)):
        done = thread.drain()
        polls.set((done > 0).where(const(0), polls.get() + 1))
        with when(done > 0):
            thread.report(done)
        with when(done.eq(0)):
            thread.wait(isa, polls.get())


class Pool:
    """The calling thread and its helpers. They run programs with the GIL released, and use no CPU while idle."""

    def __init__(self, isa: Isa, arena: Arena, threads: int, scratch_bytes: int, most_tasks: int) -> None:
        if sys.platform == "win32":
            nap, length = ctypes.windll.kernel32.Sleep, 0
        else:
            nap, length = ctypes.CDLL(None).usleep, 20
        control = arena.zeros(((_CURSORS + _APART * threads) // 8,), np.int64)
        opened = arena.zeros((2 + 3 * most_tasks,), np.int64)
        control[:4] = _Control(threads, ctypes.cast(nap, ctypes.c_void_p).value, length, address(opened))
        scratch: Array = arena.zeros((threads, scratch_bytes))
        self._replay, self._control, self._scratch = as_function(isa, replay), address(control), address(scratch)
        self._closed = False
        self._wakers = [threading.Event() for _ in range(1, threads)]
        self._helpers = [
            # A helper holds the arena, so that memory outlives its last poll.
            threading.Thread(target=self._help, args=(number, waker, scratch[number], arena), daemon=True)
            for number, waker in enumerate(self._wakers, 1)
        ]
        for helper in self._helpers:
            helper.start()

    def run(self, program: int) -> None:
        for waker in self._wakers:
            if not waker.is_set():
                waker.set()
        self._replay(self._control, program, 0, self._scratch)

    def close(self) -> None:
        self._closed = True
        for waker in self._wakers:
            waker.set()

    def _help(self, number: int, waker: threading.Event, scratch: Array, arena: Arena) -> None:
        while not self._closed and waker.wait():
            waker.clear()
            self._replay(self._control, 0, number, address(scratch))
