"""Timing in turns, and the figures and tables that come of it."""

from __future__ import annotations

import dataclasses
import json
import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import numpy as np

T = TypeVar("T")
K = TypeVar("K")
Row: TypeAlias = dict[str, Any]  # cells by column


@dataclass(frozen=True)
class Figure:
    """The median of some rounds, and their quartiles."""

    value: float
    low: float
    high: float
    unit: str = ""  # "x" for a ratio, and "%" for a share, whose values are fractions

    @classmethod
    def of(cls, samples: Any, unit: str = "") -> Figure:
        low, value, high = map(float, np.percentile(samples, (25, 50, 75)))
        return cls(value, low, high, unit)

    def __str__(self) -> str:
        scale = 100 if self.unit == "%" else 1
        value, low, high = (_number(number * scale) for number in (self.value, self.low, self.high))
        return f"{value}{self.unit}" + (f" ({low}-{high})" if low != high else "")


def rested(function: Callable[..., T], *arguments: object) -> T:
    """Call a function once the threads of whatever ran before have stopped spinning."""
    time.sleep(0.015)
    return function(*arguments)


def in_turns(sides: Mapping[K, Callable[[], T]], rounds: int) -> dict[K, list[T]]:
    """Each side's result in each round. A machine's speed drifts, so only results of one round can be compared."""
    results: dict[K, list[T]] = {name: [] for name in sides}
    for _ in range(rounds):
        for name, side in sides.items():
            results[name].append(rested(side))
    return results


def seconds(function: Callable[..., object], *arguments: object, **keywords: object) -> float:
    start = time.perf_counter()
    function(*arguments, **keywords)
    return time.perf_counter() - start


def percentiles(name: str, times: Iterable[float]) -> Row:
    milliseconds = [each * 1e3 for each in times]
    return {f"{name} p{rank}, ms": float(np.percentile(milliseconds, rank)) for rank in (50, 90, 99) if milliseconds}


def table(rows: Sequence[Row]) -> list[str]:
    """Lines of Markdown, with every column that some row fills."""
    names = dict.fromkeys(name for row in (max(rows, key=len), *rows) for name in row)  # the fullest sets the order
    columns = [name for name in names if any(row.get(name) is not None for row in rows)]
    cells = [columns, *([_cell(row.get(name)) for name in columns] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells)]
    cells.insert(1, ["-" * width for width in widths])
    return ["| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in cells]


def write_json(path: Path, report: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(report, indent=2, default=dataclasses.asdict) + "\n", encoding="utf-8")


def _number(value: float) -> str:
    """At least three significant digits."""
    return f"{value:,.{max(0, 2 - math.floor(math.log10(abs(value)))) if value else 0}f}"


def _cell(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "NO"
    return "" if value is None else _number(value) if isinstance(value, float) else str(value)
