"""`Mesh`: arrays sent between ranks over gloo."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from qserve_core import Array

from .wires import Wires

SMALL_BYTES = 1 << 16  # up to which a message costs more for being one than for its size
NEVER = timedelta(days=3650)  # a rank waits for a step as long as it takes; `Watch` tells when another has failed
_DATA, _UNUSED = range(2)  # tags


class Mesh:
    """It is no part of torch's default process group, so a program may have its own, and several models."""

    def __init__(self, store: dist.Store, rank: int, ranks: int, address: str | None, timeout: timedelta) -> None:
        """It listens on `address`, or else on the interface in GLOO_SOCKET_IFNAME. `timeout` is for connecting."""
        self.rank, self.ranks = rank, ranks
        self.wires: Wires | None = None
        self.peers = [peer for peer in range(ranks) if peer != rank]

        def connect() -> Any:
            # gloo's thread spins on a lock that a sender holds, so it must not take the sender's core when it wakes.
            # It inherits this policy, under which an exchange is ten times faster when all cores are in use.
            if sys.platform == "linux":
                with contextlib.suppress(OSError):
                    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            gloo: Any = dist.ProcessGroupGloo
            where = {"hostname": address} if address else {"interface": os.environ["GLOO_SOCKET_IFNAME"].split(",")[0]}
            options = gloo._Options()
            options._devices, options._timeout, options._threads = [gloo.create_device(**where)], timeout, 1
            return gloo(store, rank, ranks, options)

        with ThreadPoolExecutor(1) as thread:
            self._gloo = thread.submit(connect).result()

    def exchange(self, sent: Mapping[int, Array], received: Mapping[int, Array]) -> None:
        """Send and fill contiguous arrays, by peer. A broken connection is a RuntimeError."""
        works = []
        small: tuple[dict[int, Array], dict[int, Array]] = {}, {}
        for arrays, start, wired in ((received, self._gloo.recv, small[1]), (sent, self._gloo.send, small[0])):
            for peer, array in arrays.items():
                if self.wires and array.nbytes <= SMALL_BYTES:
                    wired[peer] = array
                else:
                    works.append(start([torch.from_numpy(array)], peer, _DATA))
        if self.wires:
            self.wires.exchange(*small)
        for work in works:
            work.wait(NEVER)

    def everyones(self, own: Array) -> list[Array]:
        """Each rank's array of this shape, in order."""
        arrays = {peer: np.empty_like(own) for peer in self.peers}
        self.exchange(dict.fromkeys(self.peers, own), arrays)
        return [arrays.get(rank, own) for rank in range(self.ranks)]

    def abort(self) -> None:
        """Fail all exchanges, in any thread. gloo closes its connections on a timeout, and has no other means."""
        if self.wires:
            self.wires.abort()
        for peer in self.peers:
            with contextlib.suppress(RuntimeError):
                self._gloo.recv([torch.empty(1)], peer, _UNUSED).wait(timedelta(milliseconds=1))
