"""The ops, the three backends behind them, and operations on the packed form."""

from __future__ import annotations

import importlib
from typing import Any

from .ops import Backend
from .runner import Settings

BACKENDS = ("triton", "llvm", "torch")


def create_backend(name: str, settings: Settings) -> Backend[Any]:
    """A backend, ready to record. Only its own libraries are imported."""
    backend: Backend[Any] = getattr(importlib.import_module(f".{name}", __name__), f"{name.title()}Backend")(settings)
    return backend
