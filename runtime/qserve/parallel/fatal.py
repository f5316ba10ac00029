"""Ending a rank from any thread, whatever its main thread is stuck in."""

from __future__ import annotations

import contextlib
import os
from typing import NoReturn

from ..cli.terminal import one_line


def die(cause: str) -> NoReturn:
    with contextlib.suppress(OSError):  # whoever read this stream may be the one who died
        os.write(2, f"qserve: error: {one_line(cause)}\n".encode())
    os._exit(1)
