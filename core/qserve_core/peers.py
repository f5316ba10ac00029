"""Other programs that read a plugin's format, for benchmarks to compare with."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from .arrays import Floats


@dataclass(frozen=True)
class Peer:
    """`script` runs in a process of its own, whose Python need not have qserve, so it imports nothing of the plugin.

    It defines `load(path, device, threads, sequences, context)`, which returns a `PeerSession` or a causal language
    model of transformers. Whatever that raises is the reason why the peer is skipped.
    """

    name: str
    distribution: str  # whose version is reported
    script: Path


class PeerSession(Protocol):
    def forward(self, rows: list[list[int]], start: int) -> None:
        """Forget all positions from `start` on, and run each sequence's tokens. Return when its last logits exist."""

    def logits(self, tokens: list[int]) -> Floats:
        """[len(tokens), vocabulary], for a new sequence."""
