"""`Children`: the other ranks on this host, as processes that run `__main__.py`."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from types import ModuleType

from qserve_core import QServeError, installed_plugins

from ..options import Options


class Children:
    """They meet through a file in a private folder, so nothing listens for them."""

    def __init__(self) -> None:
        self._folder = tempfile.mkdtemp(prefix="qserve-")
        self.store = os.path.join(self._folder, "store")
        self.sockets: dict[int, socket.socket] = {}  # to each child, where the system lets one inherit them
        self._processes: list[subprocess.Popen[bytes]] = []

    def start(self, model: Path, options: Options) -> None:
        plugins = {name: plugin.implementation for name, plugin in installed_plugins().plugins.items()}
        modules = {name: module.__name__ for name, module in plugins.items() if isinstance(module, ModuleType)}
        orders = {"model": model, "options": dataclasses.asdict(options), "store": self.store, "plugins": modules}
        ranks = range(options.tensor_parallel_size)
        ends: list[dict[int, socket.socket]] = [self.sockets, *({} for _ in ranks[1:])]
        for rank in ranks:
            for peer in ranks[rank + 1 :] if os.name == "posix" else ():
                ends[rank][peer], ends[peer][rank] = socket.socketpair()
            if rank:
                self._spawn(orders | {"rank": rank}, ends[rank])

    def _spawn(self, orders: dict[str, object], sockets: dict[int, socket.socket]) -> None:
        numbers = {peer: wire.fileno() for peer, wire in sockets.items()}
        command = [
            sys.executable,
            "-P",
            "-m",
            "qserve.parallel",
            json.dumps(orders | {"sockets": numbers}, default=str),
        ]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        # Nothing is written to the pipe. It closes when this process ends, however that happens.
        self._processes.append(
            subprocess.Popen(command, stdin=subprocess.PIPE, env=environment, pass_fds=list(numbers.values()))
        )
        for wire in sockets.values():
            wire.close()

    def check(self) -> None:
        for rank, process in enumerate(self._processes, 1):
            if process.poll() is not None:
                raise QServeError(f"rank {rank} has died while starting, with status {process.returncode}")

    def close(self) -> None:
        """They hold nothing that needs saving, and a hung one would heed nothing gentler."""
        for process in self._processes:
            process.kill()
        for process in self._processes:
            with contextlib.suppress(subprocess.TimeoutExpired):  # one may be stuck in a driver
                process.wait(2)
            assert process.stdin
            process.stdin.close()
        shutil.rmtree(self._folder, ignore_errors=True)
