"""qserve's Python API. The names load on first use, so that importing the package costs nothing."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from qserve_core import QServeError

    from .llm import LLM
    from .text.load import load_tokenizer

__all__ = ["LLM", "QServeError", "load_tokenizer"]
_HOMES = {"LLM": "qserve.llm", "QServeError": "qserve_core", "load_tokenizer": "qserve.text.load"}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("qserve-llm")
    if name not in _HOMES:
        raise AttributeError(f"module 'qserve' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
