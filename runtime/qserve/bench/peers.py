"""The peers that plugins declare, each in a worker process."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from qserve_core import Floats, Peer, Plugin, QServeError

from ..source import open_source
from .subjects import Ours, Timing

WORKER = Path(__file__).with_name("worker.py")


class PeerError(QServeError):
    """A peer cannot run here, or cannot run this model."""


def declared_peers(plugin: Plugin) -> Sequence[Peer]:
    return plugin.call("qserve_peers") or ()


class PeerProcess:
    """A subject. The worker does the timing, of forward passes alone: a peer is not charged for sampling."""

    def __init__(
        self, peer: Peer, path: Path, device: str, threads: int, sequences: int, context: int, python: str | None = None
    ) -> None:
        self.name = peer.name
        # Huge pages make a peer's decoding faster, and qserve asks for them itself.
        tunables = ":".join(filter(None, [os.environ.get("GLIBC_TUNABLES"), "glibc.malloc.hugetlb=1"]))
        with contextlib.ExitStack() as stack:
            self._scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            with (self._scratch / "log").open("wb") as log:
                try:
                    self._process = subprocess.Popen(
                        [python or sys.executable, WORKER, peer.script, peer.distribution],
                        stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log,
                        env=os.environ | {"GLIBC_TUNABLES": tunables},
                    )  # fmt: skip
                except OSError as error:
                    raise PeerError(f"{self.name}: {python}: {error.strerror}") from None
            stack.callback(self._process.communicate)  # unlike leaving a `with`, it bears a broken pipe
            stack.callback(self._process.kill)
            self.version: str = self._ask("load", str(path), device, threads, sequences, context)
            self._stack = stack.pop_all()

    def run(self, prompts: list[list[int]], steps: int, kept: int = 0) -> Timing:
        return Timing(*self._ask("run", prompts, steps, kept))

    def logits(self, tokens: list[int]) -> Floats:
        self._ask("save_logits", tokens, str(self._scratch / "logits.npy"))
        logits: Floats = np.load(self._scratch / "logits.npy")
        return logits

    def _ask(self, *request: object) -> Any:
        process = self._process
        assert process.stdin and process.stdout
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(json.dumps(request).encode() + b"\n")
            process.stdin.flush()
        if not (line := process.stdout.readline()):
            last = (self._scratch / "log").read_text(encoding="utf-8", errors="replace").strip().rpartition("\n")[2]
            raise PeerError(f"{self.name}: its process ended with status {process.wait()}: {last:.300}")
        answer = json.loads(line)
        if "error" in answer:
            raise PeerError(f"{self.name}: {answer['error']:.300}")
        return answer["result"]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()


@contextlib.contextmanager
def running_peers(
    ours: Ours, sequences: int, context: int, pythons: Mapping[str, str], model: Path | None = None
) -> Iterator[tuple[dict[str, PeerProcess], dict[str, str]]]:
    """The peers of a model's format that can run it on qserve's device and threads, and why the others cannot.

    The model is qserve's own unless another is given.
    """
    source = open_source(model) if model else ours.llm.source
    started, reasons = {}, {}
    with contextlib.ExitStack() as stack:
        for peer in declared_peers(source.detection.plugin):
            settings = ours.settings.device, ours.settings.threads, sequences, context, pythons.get(peer.name)
            try:
                process = stack.enter_context(PeerProcess(peer, source.checkpoint.path, *settings))
                process.run([[3, 4]], 1)
                started[peer.name] = process
            except PeerError as error:
                reasons[peer.name] = str(error).removeprefix(f"{peer.name}: ")
        yield started, reasons
