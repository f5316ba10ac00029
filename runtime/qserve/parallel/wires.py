"""`Wires`: a short cut for small arrays between ranks that qserve has started itself.

gloo hands every message over to a thread, and sleeps until that has it. A decode step pays for this twice in each
layer. Here the rank itself polls a socket that it has inherited, which takes a fifth of the time.
"""

from __future__ import annotations

import contextlib
import os
import select
import socket
import time
import weakref
from collections.abc import Mapping

from qserve_core import Array

SPIN_SECONDS = 0.002  # before a waiting rank sleeps


class Wires:
    def __init__(self, sockets: Mapping[int, socket.socket]) -> None:
        """A connected socket for each peer."""
        self._sockets = sockets
        for wire in sockets.values():
            wire.setblocking(False)
            weakref.finalize(self, wire.close).atexit = False  # a step may be running until the model is closed

    def exchange(self, sent: Mapping[int, Array], received: Mapping[int, Array]) -> None:
        """As `Mesh.exchange`."""
        moves = [(self._sockets[peer], select.POLLOUT, array.data.cast("B")) for peer, array in sent.items()]
        moves += [(self._sockets[peer], select.POLLIN, array.data.cast("B")) for peer, array in received.items()]
        sleepy = time.monotonic() + SPIN_SECONDS
        while moves := [(wire, way, rest) for wire, way, view in moves if (rest := view[_move(wire, way, view) :])]:
            if time.monotonic() < sleepy:
                os.sched_yield()  # ranks may outnumber cores
                continue
            poll = select.poll()
            for wire in {wire for wire, _, _ in moves}:
                poll.register(wire, sum(way for other, way, _ in moves if other is wire))
            poll.poll()

    def abort(self) -> None:
        for wire in self._sockets.values():
            with contextlib.suppress(OSError):
                wire.shutdown(socket.SHUT_RDWR)


def _move(wire: socket.socket, way: int, view: memoryview) -> int:
    """How many bytes could be moved at once."""
    try:
        if moved := wire.send(view) if way == select.POLLOUT else wire.recv_into(view):
            return moved
    except BlockingIOError:
        return 0
    except ConnectionError:
        pass
    raise RuntimeError("the connection to another rank has closed")
