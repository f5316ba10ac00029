"""From what the user typed to an open checkpoint and its plugin. Only headers are read."""

from __future__ import annotations

import os
from dataclasses import dataclass

from qserve_core import Checkpoint, Detection, WeightLoader, installed_plugins

from .hub import fetch


@dataclass(frozen=True)
class Source:
    checkpoint: Checkpoint
    detection: Detection
    loader: WeightLoader


def open_source(model: str | os.PathLike[str], quant: str | None = None, revision: str | None = None) -> Source:
    registry = installed_plugins()
    checkpoint = registry.open(fetch(model, revision))
    detection = registry.detect(checkpoint, quant)
    return Source(checkpoint, detection, detection.plugin.loader(checkpoint))
