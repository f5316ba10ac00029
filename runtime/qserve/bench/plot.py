"""Decoding speed against size, and against KL divergence where that was measured."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from .speed import OURS
from .survey import Survey

SIZE, DIVERGENCE = "size, MB", "KL divergence"
_LABELS = {SIZE: "Size of the weights, MB", DIVERGENCE: "KL divergence from the reference, nats"}
_MARKERS = "os^DvP"


def draw(surveys: Sequence[Survey], path: Path) -> None:
    """A colour for each model, and a marker for each program."""
    columns = [column for column in _LABELS if column in surveys[0].summary]
    peers = [peer["peer"] for survey in surveys for peer in survey.peers if "skipped" not in peer]
    markers = {name: _MARKERS[at % len(_MARKERS)] for at, name in enumerate(dict.fromkeys([OURS, *peers]))}
    figure = Figure(figsize=(2.5 + 4.5 * len(columns), 4.2), dpi=150, layout="constrained")
    panels = figure.subplots(1, len(columns), sharey=True, squeeze=False)[0]
    for panel, column in zip(panels, columns):
        for number, survey in enumerate(surveys):
            _points(panel, survey, column, f"C{number}", markers)
        panel.update_datalim([(0, 0)])
        panel.margins(0.08)
        panel.set(xlabel=_LABELS[column], xlim=(0, None), ylim=(0, None))
        panel.grid(alpha=0.25)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("Decode, tokens/s")
    keys = [Line2D([], [], color=f"C{number}", linewidth=6) for number in range(len(surveys))]
    keys += [Line2D([], [], **_style(name, "dimgray", markers)) for name in markers]
    legend = figure.legend(
        keys, [*(survey.model for survey in surveys), *markers], loc="outside right center", frameon=False
    )
    host = surveys[0].host
    threads = f", {host['threads']} threads" if "threads" in host else ""
    for text in (*legend.get_texts(), figure.suptitle(f"{host['hardware']}{threads}")):
        text.set_parse_math(False)
    figure.savefig(path)


def _style(program: str, colour: str, markers: dict[str, str]) -> dict[str, Any]:
    fill = "full" if program == OURS else "none"
    return {
        "color": colour,
        "marker": markers[program],
        "fillstyle": fill,
        "linestyle": "",
        "markersize": 7,
        "clip_on": False,
    }


def _points(panel: Any, survey: Survey, column: str, colour: str, markers: dict[str, str]) -> None:
    decode = next(row for row in survey.speeds if row["work"] == "decode")
    speed, x = decode["tok/s"], survey.summary[column]
    spread = [[speed.value - speed.low], [speed.high - speed.value]]
    panel.errorbar(x, speed.value, spread, **_style(OURS, colour, markers))
    for peer in survey.peers:
        if "skipped" not in peer:
            name = peer["peer"]
            panel.plot(peer.get(column, x), decode[f"{name} tok/s"], **_style(name, colour, markers))
