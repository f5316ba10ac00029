"""Claiming the port, which happens before the model loads."""

from __future__ import annotations

import os
import socket

from qserve_core import QServeError


def claim(host: str, port: int) -> socket.socket:
    """A bound socket. It does not listen yet, so a client is refused, not left waiting, while the model loads."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    try:
        reuse_address(listener, True)  # the last run's closed connections must not block the port
        listener.bind((host, port))
        reuse_address(listener, False)  # but a second server must not bind it beside us
    except (OSError, TypeError) as error:
        listener.close()
        raise QServeError(f"cannot listen on {host}:{port}: {getattr(error, 'strerror', None) or error}") from None
    return listener


def reuse_address(listener: socket.socket, reuse: bool) -> None:
    if os.name == "posix":  # on Windows the option would let us take a port that is in use
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, reuse)


def url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
