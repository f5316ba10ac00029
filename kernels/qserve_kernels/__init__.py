"""The ops, the three backends behind them, and operations on the packed form."""

from __future__ import annotations

import importlib
from typing import Any

import numpy as np

from .ops import Backend
from .runner import Settings

BACKENDS = ("triton", "llvm", "torch")


def create_backend(name: str, settings: Settings) -> Backend[Any]:
    """A backend, ready to record. Only its own libraries are imported."""
    # Freeing a large block raises glibc's threshold for giving memory back to the system. Otherwise each slab of
    # weights gets fresh pages, which costs five times as much as unpacking it.
    np.empty(16 << 20, np.uint8)
    backend: Backend[Any] = getattr(importlib.import_module(f".{name}", __name__), f"{name.title()}Backend")(settings)
    return backend
