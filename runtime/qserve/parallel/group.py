"""`Group`: the ranks of one model, from their meeting to their end."""

from __future__ import annotations

import itertools
import os
import socket
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta

import torch.distributed as dist

from qserve_core import QServeError
from qserve_kernels.sharding import Shard

from ..model.placement import Seat
from .mesh import Mesh
from .torchrun import Assignment
from .watch import GRACE, Watch
from .wires import Wires

LOOPBACK = "127.0.0.1"
ARRIVAL = timedelta(seconds=120)  # for a process to start and import torch
CONNECTION = timedelta(seconds=20)
_meetings = itertools.count()


class Group:
    def __init__(
        self, store: dist.Store, assigned: Assignment, address: str | None = LOOPBACK,
        sockets: Mapping[int, socket.socket] | None = None, check_peers: Callable[[], None] = lambda: None,
    ) -> None:  # fmt: skip
        """`sockets` lead to the other ranks. `check_peers` may raise while those are awaited."""
        self.store, self.shard = store, Shard(assigned.rank, assigned.ranks)
        self.seat = Seat(assigned.local_rank, assigned.local_ranks)
        self.on_end: list[Callable[[], object]] = []  # called from another thread, last first
        with _joining(check_peers):
            self._await_peers(check_peers)
            self.mesh, beats = (
                Mesh(dist.PrefixStore(name, store), assigned.rank, assigned.ranks, address, CONNECTION)
                for name in ("steps", "beats")
            )
        self.mesh.wires = Wires(sockets) if sockets else None
        self.on_end.append(self.mesh.abort)
        self.watch = Watch(beats, self._release)

    def fail(self, error: BaseException) -> BaseException:
        """End all ranks because of an error on this one, and return what to raise here."""
        watch = self.watch
        if isinstance(error, RuntimeError):  # gloo's errors are, and they may be an echo of another rank's failure
            watch.ended.wait(GRACE / 2)
        if watch.ended.is_set() and isinstance(error, Exception):
            return QServeError(watch.failure or "the model has been closed")
        cause = str(error) if isinstance(error, QServeError) else f"{type(error).__name__}: {error}"
        watch.end(f"rank {self.shard.rank} failed: {cause.removesuffix(': ')}")
        return error

    def _await_peers(self, check_peers: Callable[[], None]) -> None:
        self.store.set(f"arrived/{self.shard.rank}", "1")
        deadline = time.monotonic() + ARRIVAL.total_seconds()
        for rank in range(self.shard.ranks):
            while not self.store.check([f"arrived/{rank}"]):
                check_peers()
                if time.monotonic() > deadline:
                    raise QServeError(f"rank {rank} has not started within {ARRIVAL.seconds} s")
                time.sleep(0.02)

    def _release(self) -> None:
        while self.on_end:
            self.on_end.pop()()


def join_torchrun(assigned: Assignment) -> Group:
    with _joining():
        store, _, _ = next(dist.rendezvous("env://", timeout=ARRIVAL))
        address = LOOPBACK if assigned.local_ranks == assigned.ranks else _own_address()
    # torchrun's store outlives the ranks that it restarts.
    prefix = f"qserve/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{next(_meetings)}"
    return Group(dist.PrefixStore(prefix, store), assigned, address)


def _own_address() -> str | None:
    """The address from which this host reaches the first one. A host's own name often stands for loopback."""
    if os.environ.get("GLOO_SOCKET_IFNAME"):
        return None
    family, kind, _, _, master = socket.getaddrinfo(
        os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"], type=socket.SOCK_DGRAM
    )[0]
    with socket.socket(family, kind) as probe:
        probe.connect(master)  # this picks a route, and sends nothing
        return str(probe.getsockname()[0])


@contextmanager
def _joining(check_peers: Callable[[], None] = lambda: None) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, OSError) as error:
        check_peers()
        cause = str(error).partition("\n")[0]
        raise QServeError(f"the ranks cannot reach each other: {cause}") from None
