"""The hardware's own limits, against which a speed is judged."""

from __future__ import annotations

import functools
import itertools
import platform
import re
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from .figures import Row, seconds

PROBE_BYTES = 1 << 30


class Limits(NamedTuple):
    """Each probe measures anew when it is called."""

    hardware: Row
    bandwidth: Callable[[], float]  # bytes in a second
    int8_peak: Callable[[], float] | None = None  # operations in a second


@functools.cache
def limits(device: str, threads: int) -> Limits:
    return _cpu_limits(threads) if device == "cpu" else _gpu_limits(device)


def graph_seconds(run: Callable[[], object], device: str, repeats: int) -> float:
    """The median time of `run` as a CUDA graph, by the card's clock. On a CPU, that of plain calls."""
    import torch

    run()
    if device == "cpu":
        return statistics.median(seconds(run) for _ in range(repeats))
    with torch.cuda.device(device):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            run()
        event: Any = torch.cuda.Event
        marks = [event(enable_timing=True) for _ in range(2 + repeats)]
        for mark in marks:
            graph.replay()
            mark.record()
        torch.cuda.synchronize()
    return float(statistics.median(start.elapsed_time(stop) for start, stop in itertools.pairwise(marks[1:]))) / 1e3


def _cpu_limits(threads: int) -> Limits:
    from qserve_kernels.llvm.probes import Probes

    probes, listing = Probes(threads, PROBE_BYTES), Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", listing.read_text()) if listing.exists() else None
    name = named[1] if named else platform.processor() or platform.machine()
    hardware = {"hardware": name, "instruction set": probes.isa.name, "threads": threads}
    return Limits(hardware, probes.bandwidth, probes.int8_peak)


def _gpu_limits(device: str) -> Limits:
    import torch

    def bandwidth() -> float:
        """Of a copy: bytes read plus bytes written."""
        source, target = torch.rand(2, PROBE_BYTES // 8, device=device)
        return PROBE_BYTES / graph_seconds(lambda: torch.neg(source, out=target), device, 5)

    return Limits({"hardware": torch.cuda.get_device_name(device), "torch": str(torch.__version__)}, bandwidth)
