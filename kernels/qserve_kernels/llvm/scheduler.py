"""Replaying a recorded step on native threads.

A program is a table of stages, and a stage is a list of tasks that do not depend on each other. A task's kernel is
called as kernel(arguments, item, scratch) for each of its items, whose number follows from the batch.
"""

from __future__ import annotations

import ctypes
import sys
import threading
from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from qserve_core import Array

from .compiler import as_function
from .emit import (
    I32,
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
    store,
    when,
    while_,
)
from .isa import Isa
from .memory import Arena, Field, address

F = TypeVar("F")  # a record's fields are `V` in a kernel, and `Field` while recording

SPINS = 6000  # polls, some 150 microseconds' worth, before a waiting thread starts to nap
NAPS = 100  # before a helper goes back to sleep until the next step
# The control block keeps what different threads write 128 bytes apart.
_ENDED, _FINISHED, _CURSORS, _APART = 128, 256, 384, 128


class Task(NamedTuple, Generic[F]):
    kernel: F
    arguments: F
    counter: F  # the address of a number that the batch sets, such as its tokens; if it is 0, the task is skipped
    items_each: F  # items = that number * items_each + items_fixed
    items_fixed: F


class _Stage(NamedTuple, Generic[F]):
    tasks: F  # 0 ends the program
    length: F


class _Control(NamedTuple, Generic[F]):
    threads: F
    nap: F  # a function, and its argument
    nap_length: F
    opened: F  # where the open stage is described: its address, its items, then an `_Open` for each task with any


class _Open(NamedTuple):
    end: V  # the items of this task and of those before it
    kernel: V
    arguments: V


def program(arena: Arena, stages: Sequence[Sequence[Task[Field]]]) -> int:
    return address(arena.records([*(_Stage(arena.records(tasks), len(tasks)) for tasks in stages), _Stage(0, 0)]))


def replay(control: V, first_stage: V, me: V, scratch: V, *, isa: Isa) -> None:
    """Kernel: run a program (thread 0), or help with programs until idle for a while (the others).

    There is no barrier at which threads must arrive. A stage's items are dealt out as one range for each thread. A
    thread drains its own range and then the others', and whoever finishes the last item opens the next stage. So an
    absent thread delays nobody, and one that has waited long naps, which frees its core for a preempted one.
    """
    threads, nap, nap_length, opened = fields(_Control, control)

    def cursor(thread: V) -> V:  # holds end << 32 | next item
        return control + _CURSORS + thread * _APART

    def remains(ticket: V) -> V:
        return (ticket & 0xFFFFFFFF) < (ticket >> 32)

    def run(item: V) -> None:
        entry, first = Var(opened + 16), Var(const(0))
        for _ in while_(lambda: load(entry.get()) <= item):
            first.set(load(entry.get()))
            entry.add(24)
        _, kernel, arguments = fields(_Open, entry.get())
        call(kernel, arguments, item - first.get(), scratch)

    def list_tasks(stage: V) -> V:
        tasks, count = fields(_Stage, stage)
        entry, total = Var(opened + 16), Var(const(0))
        for index in loop(0, count):
            task = fields(Task, tasks, index)
            with when(load(task.counter) > 0):
                total.add(load(task.counter) * task.items_each + task.items_fixed)
                for at, value in enumerate((total.get(), task.kernel, task.arguments)):
                    store(entry.get() + 8 * at, value)
                entry.add(24)
        return total.get()

    def open_from(first: V) -> None:
        stage, total = Var(first), Var(const(0))
        for _ in while_(lambda: (load(stage.get()) > 0) & (total.get() < 2)):
            total.set(list_tasks(stage.get()))
            with when(total.get().eq(1)):  # not worth sharing
                run(const(0))
            stage.add(16)
        store(opened, stage.get())
        store(opened + 8, total.get())
        with when(total.get() < 2):
            atomic_store(control + _ENDED, const(1))
        with when(total.get() > 1):
            atomic_store(control + _FINISHED, const(0))
            for turn in loop(me + 1, me + 1 + threads):
                thread = turn % threads
                start, end = total.get() * thread // threads, total.get() * (thread + 1) // threads
                with when(start < end):
                    atomic_store(cursor(thread), end << 32 | start)

    with when(me.eq(0)):
        atomic_store(control + _ENDED, const(0))
        open_from(first_stage)
    idle = Var(const(0))
    for _ in while_(lambda: me.eq(0).where(atomic_load(control + _ENDED).eq(0), idle.get() < SPINS + NAPS)):
        done = Var(const(0))
        for turn in loop(me, me + threads):
            at = cursor(turn % threads)
            for _ in while_(lambda at=at: remains(atomic_load(at))):  # type: ignore[misc]
                ticket = atomic_add(at, const(1))
                with when(remains(ticket)):  # the stage cannot close while this item is uncounted
                    run(ticket & 0xFFFFFFFF)
                    done.add(1)
        idle.add(1)
        with when(done.get() > 0):
            idle.set(const(0))
            following, total = load(opened), load(opened + 8)
            with when((atomic_add(control + _FINISHED, done.get()) + done.get()).eq(total)):
                open_from(following)
        with when(idle.get() > 0):
            assembly(isa.pause)
        with when(idle.get() > SPINS):
            call(nap, nap_length.to(I32))


class Pool:
    """The calling thread and its helpers. They run programs with the GIL released, and use no CPU while idle."""

    def __init__(self, isa: Isa, arena: Arena, threads: int, scratch_bytes: int, most_tasks: int) -> None:
        nap, length = (ctypes.windll.kernel32.Sleep, 0) if sys.platform == "win32" else (ctypes.CDLL(None).usleep, 20)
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
