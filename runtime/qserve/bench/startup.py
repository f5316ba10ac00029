"""Start-up time and memory, of the real command in a new process."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import psutil

from qserve_core import QServeError

from .figures import Figure, seconds

QSERVE = (sys.executable, "-m", "qserve.cli")


def option_variables(options: Mapping[str, Any]) -> dict[str, str]:
    """An environment in which a command takes these options of `LLM`."""
    given = {f"QSERVE_{name.upper()}": str(value) for name, value in options.items() if value is not None}
    return {**os.environ, **given}


def help_seconds(rounds: int) -> Figure:
    return Figure.of([seconds(subprocess.check_output, [*QSERVE, "--help"]) for _ in range(rounds)])


def first_token_seconds(model: Path, options: Mapping[str, Any], cold: bool = False) -> float:
    """From launch. If `cold`, no kernel has been compiled before; the checkpoint may still be in the page cache."""
    with tempfile.TemporaryDirectory() as empty:
        caches = dict.fromkeys(("QSERVE_CACHE", "TRITON_CACHE_DIR") if cold else (), empty)
        start = time.perf_counter()
        with _generating(model, "Hi", option_variables(options) | caches) as process:
            assert process.stdout
            process.stdout.read(1)
            return time.perf_counter() - start


def peak_anonymous_bytes(model: Path, options: Mapping[str, Any], prompt_bytes: int) -> list[int]:
    """Of each process, while it loads and answers. It is polled, so this run is not also timed."""
    peaks: dict[int, int] = {}
    with _generating(model, "a1" * max(1, prompt_bytes // 2), option_variables(options)) as process:
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):  # one may have just ended
                parent = psutil.Process(process.pid)
                for member in (parent, *parent.children(recursive=True)):
                    peaks[member.pid] = max(peaks.get(member.pid, 0), anonymous_bytes(member))
            time.sleep(0.002)
    return list(peaks.values())


def anonymous_bytes(process: psutil.Process) -> int:
    """Only Linux tells mapped files apart; elsewhere this is all resident memory."""
    memory = process.memory_info()
    return int(memory.rss - getattr(memory, "shared", 0))


@contextlib.contextmanager
def _generating(model: Path, prompt: str, environment: Mapping[str, str]) -> Iterator[subprocess.Popen[bytes]]:
    command = [*QSERVE, "generate", str(model.absolute()), "--prompt", prompt, "--max-tokens", "1"]
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as log:
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, env=environment) as process:
            yield process
            process.communicate()
        if process.returncode:
            log.seek(0)
            last = log.read().strip().rpartition("\n")[2]
            raise QServeError(last.removeprefix("qserve: error: ") or f"qserve ended with status {process.returncode}")
