"""`Sandbox`: starts worker.py when it is first needed, and again after it has ended."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable

from .worker import MAX_SECONDS


class SandboxError(Exception):
    """The work failed or passed a limit."""


def _end(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(OSError), process:
        process.kill()


class Sandbox:
    """`job` names a module of this package, whose `prepare` is given what `setup` returns. Threads take turns."""

    def __init__(self, job: str, setup: Callable[[], object]) -> None:
        self._job, self._setup = job, setup
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        self.close: Callable[[], object] = lambda: None

    def ask(self, question: str) -> str:
        """The job's answer to a question, which is one line of JSON."""
        line = b""
        with self._lock:
            try:
                with contextlib.suppress(BrokenPipeError):
                    line = self._exchange(question)
            finally:
                if not line.endswith(b"\n"):  # it ended, or we were interrupted and the next caller would get this
                    self.close()
        if not line.endswith(b"\n"):
            raise SandboxError(f"it did not finish within {MAX_SECONDS} s and the limits on memory and depth")
        answer: dict[str, str] = json.loads(line)
        if "error" in answer:
            raise SandboxError(answer["error"])
        return answer["text"]

    def _exchange(self, question: str) -> bytes:
        if not self._process or self._process.poll() is not None:
            self.close()
            question = f"{json.dumps(self._setup())}\n{question}"
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "qserve.sandbox.worker", self._job],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "RAYON_NUM_THREADS": "1"},
            )
            self.close = weakref.finalize(self, _end, self._process)
        assert self._process.stdin and self._process.stdout
        self._process.stdin.write(question.encode() + b"\n")
        self._process.stdin.flush()
        return self._process.stdout.readline()
