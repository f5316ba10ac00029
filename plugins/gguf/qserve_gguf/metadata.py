"""Checked access to a file's metadata, which is untrusted."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from qserve_core import Array, CheckpointError

from .header import Strings

T = TypeVar("T", int, float, bool, str)


@dataclass(frozen=True)
class Metadata:
    """The keys that start with `prefix`."""

    values: Mapping[str, Any]
    file: Path
    prefix: str = ""

    def under(self, prefix: str) -> Metadata:
        return Metadata(self.values, self.file, f"{prefix}.")

    def __contains__(self, key: str) -> bool:
        return self.prefix + key in self.values

    def error(self, key: str, problem: str) -> CheckpointError:
        return CheckpointError(f"{self.file}: {self.prefix}{key} {problem}")

    def raw(self, key: str, default: object = None) -> Any:
        if default is None and key not in self:
            raise self.error(key, "is missing")
        return self.values.get(self.prefix + key, default)

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        """A single value. A number may also be stored once for each layer, if all are the same."""
        value = self.raw(key, default)
        if isinstance(value, np.ndarray) and len(value):
            if (value != value[0]).any():
                raise self.error(key, "differs from layer to layer, which is not supported")
            value = value[0].item()
        fits = type(value) is kind or (type(value) is int and kind in (float, bool))
        if not fits or (kind is float and not math.isfinite(value)):
            raise self.error(key, f"is {value!r:.60}; expected a value of type {kind.__name__}")
        return kind(value)

    def size(self, key: str, default: int | None = None, limit: int = 2**31) -> int:
        value = self.get(key, int, default)
        if not 0 < value <= limit:
            raise self.error(key, f"is {value}; expected 1 to {limit}")
        return value

    def numbers(self, key: str, length: int) -> Array:
        value = self.raw(key)
        if not isinstance(value, np.ndarray) or len(value) != length:
            raise self.error(key, f"must be an array of {length} numbers")
        return value

    def strings(self, key: str) -> list[str]:
        value = self.raw(key)
        if not isinstance(value, Strings):
            raise self.error(key, "must be an array of strings")
        return value.decode()
