"""What every part of the suite shares: its settings, its models and its report."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from qserve.bench.figures import Figure, Row, table
from qserve.bench.limits import limits
from qserve.bench.peers import PeerProcess, running_peers
from qserve.bench.shapes import kept, random_checkpoint
from qserve.bench.subjects import Ours
from qserve.model.machine import usable_cores
from qserve_core import QServeError

SMOLLM2 = "smollm2"  # the real model, where a shape may be named
Q4_K_M = "gguf:Q4_K_M"
LLAMA_CPP = "llama.cpp"


def at_least(figure: Figure | None, target: float) -> Row:
    return {"target": f"{target:.0%}" if figure and figure.unit == "%" else f"{target:g}x"} | (
        {"met": figure.value >= target} if figure else {}
    )


def under(what: str, seconds: Figure, target: float) -> Row:
    return {"what": what, "seconds": seconds, "target": target, "met": seconds.value <= target}


def decode_target(row: Row, ratio: float) -> Row:
    """Decoding cannot pass the memory's bandwidth, so nearly all of that is as good as the ratio."""
    against = row.get(f"against {LLAMA_CPP}")
    met = row["of bandwidth"].value >= 0.9 or (against and against.value >= ratio)
    return {"target": f"{ratio:g}x or 90%", "met": met}


class Suite:
    def __init__(self, config: pytest.Config) -> None:
        self._option = config.getoption
        self.cache: Path = self._option("model_cache")
        self.threads: int = self._option("threads") or usable_cores()
        self.tables: dict[str, list[Row]] = {}

    def rounds(self, usual: int) -> int:
        return self._option("rounds") or usual

    def model(self, shape: str, format_name: str = Q4_K_M) -> Path:
        if shape == SMOLLM2:
            if format_name != Q4_K_M:
                pytest.skip("the real model is made in Q4_K_M only")
            return kept(self.cache / "smollm2-Q4_K_M", _write_smollm2)
        try:
            return random_checkpoint(shape, format_name, self.cache)
        except QServeError as error:
            pytest.skip(str(error))

    def options(self, **options: Any) -> dict[str, Any]:
        return {"device": "cpu", "threads": self.threads, **options}

    def ours(self, model: Path, **options: Any) -> Ours:
        return Ours(model, **self.options(**options))

    @contextlib.contextmanager
    def peers(
        self, ours: Ours, sequences: int, context: int, model: Path | None = None
    ) -> Iterator[dict[str, PeerProcess]]:
        pythons = dict(pair.split("=", 1) for pair in self._option("peer_python"))
        with running_peers(ours, sequences, context, pythons, model) as (peers, reasons):
            rows = [{"peer": name, "version": peer.version} for name, peer in peers.items()]
            rows += [{"peer": name, "skipped": reason} for name, reason in reasons.items()]
            for row in rows:
                if row not in self.tables.get("Peers", ()):
                    self.add("Peers", row)
            yield peers

    def gpu(self) -> str:
        """The first card, or a skip."""
        import torch

        if not torch.cuda.is_available():
            pytest.skip("torch sees no GPU")
        return "cuda:0"

    def describe_host(self, device: str) -> None:
        host = limits(device, self.threads)
        row = host.hardware | {"GB/s": Figure.of([host.bandwidth() / 1e9 for _ in range(20)])}
        if host.int8_peak:
            row["int8 GOP/s"] = Figure.of([host.int8_peak() / 1e9 for _ in range(10)])
        self.add("Host", row)

    def add(self, title: str, row: Row) -> None:
        self.tables.setdefault(title, []).append(row)

    def lines(self) -> Iterator[str]:
        for title, rows in self.tables.items():
            yield from (f"### {title}", "", *table(rows), "")


def _write_smollm2(folder: Path) -> Path:
    pytest.importorskip("llama_cpp", reason="quantizing SmolLM2 needs llama-cpp-python")
    from smollm2 import write_q4_k_m

    return write_q4_k_m(folder)
