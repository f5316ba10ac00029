"""A rank that `Children` has started."""

from __future__ import annotations

import importlib
import json
import os
import shutil
import signal
import socket
import sys
import threading
from typing import Any

from .fatal import die


def _end_with_parent(folder: str) -> None:
    os.read(0, 1)
    shutil.rmtree(folder, ignore_errors=True)
    die("rank 0 has died")


def _follow(orders: dict[str, Any]) -> None:
    from torch.distributed import FileStore

    from qserve_core import QServeError, installed_plugins

    from ..options import Options
    from .group import Group
    from .rank import follow
    from .torchrun import Assignment

    options, registry = Options(**orders["options"]), installed_plugins()
    for name, module in orders["plugins"].items():
        if name not in registry.plugins and module != "__main__":
            registry.register(name, importlib.import_module(module))
    unknown = f"the {options.quant} plugin must be installed, or registered as a module that other ranks can import"
    rank, ranks = orders["rank"], options.tensor_parallel_size
    sockets = {int(peer): socket.socket(fileno=number) for peer, number in orders["sockets"].items()}
    try:
        group = Group(FileStore(orders["store"], -1), Assignment(rank, ranks, rank, ranks), sockets=sockets)
        follow(group, orders["model"], options, "" if options.quant in registry.plugins else unknown)
    except QServeError as error:
        threading.Event().wait(2)  # if rank 0 can, it ends this process and reports the cause itself
        shutil.rmtree(os.path.dirname(orders["store"]), ignore_errors=True)
        die(str(error))


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a terminal sends it to every rank
    _orders = json.loads(sys.argv[1])
    threading.Thread(target=_end_with_parent, args=(os.path.dirname(_orders["store"]),), daemon=True).start()
    _follow(_orders)
