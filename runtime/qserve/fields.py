"""`Fields`: checked reading of a request's fields, whether they came as JSON or as keyword arguments."""

from __future__ import annotations

import difflib
import math
import numbers
from collections.abc import Mapping
from typing import Any, TypeVar

from qserve_core import RequestError

T = TypeVar("T")
D = TypeVar("D")
_KINDS: dict[type, str] = {bool: "true or false", str: "a string", list: "a list", dict: "an object"}


def is_integer(value: object) -> bool:
    return type(value) is int or (isinstance(value, numbers.Integral) and not isinstance(value, bool))


class Fields:
    """A field that is `None` counts as absent. Errors name the field and never quote a value."""

    def __init__(self, values: object, name: str = "") -> None:
        if not isinstance(values, Mapping):
            raise RequestError(f"{name or 'the request'} must be an object", name or None)
        self.values: dict[str, Any] = {key: value for key, value in values.items() if value is not None}
        self._given = values
        self._prefix = f"{name}." if name else ""
        self._read: set[str] = set()

    def error(self, name: str, problem: str) -> RequestError:
        return RequestError(f"{self._prefix}{name} {problem}", self._prefix + name)

    def is_null(self, name: str) -> bool:
        """Whether a field was given as `None`, for the few where that differs from leaving it out."""
        return name in self._given and name not in self.values

    def any(self, name: str, default: Any = None) -> Any:
        self._read.add(name)
        return self.values.get(name, default)

    def get(self, name: str, kind: type[T], default: D) -> T | D:
        return self.required(name, kind) if self.any(name) is not None else default

    def required(self, name: str, kind: type[T]) -> T:
        value = self.any(name)
        value = list(value) if isinstance(value, tuple) else value
        if not isinstance(value, kind):
            raise self.error(name, "is required" if value is None else f"must be {_KINDS[kind]}")
        return value

    def section(self, name: str) -> Fields:
        return Fields(self.any(name, {}), self._prefix + name)

    def integer(self, name: str, default: D, low: int, high: int = 2**31 - 1) -> int | D:
        value = self.any(name)
        if value is None:
            return default
        if not (is_integer(value) and low <= value <= high):
            raise self.error(name, f"must be an integer from {low} to {high}")
        return int(value)

    def number(self, name: str, default: float, low: float, high: float, above: bool = False) -> float:
        """A number from `low` to `high`, or above `low` if that is excluded."""
        value = self.any(name, default)
        real: Any = value if isinstance(value, numbers.Real) and not isinstance(value, bool) else math.nan
        if not low <= real <= high or (above and real == low):
            bounds = f"above {low:g} and at most {high:g}" if above else f"from {low:g} to {high:g}"
            raise self.error(name, f"must be a number {bounds}")
        return float(real)

    def token_ids(self, name: str, vocabulary: int) -> list[int]:
        return checked_ids(self.get(name, list, []), vocabulary, self._prefix + name)

    def refuse(self, neutral: Mapping[str, tuple[object, ...]]) -> None:
        """Refuse fields that would not be honoured, unless they have one of the values that ask for nothing."""
        for name in neutral.keys() & self.values.keys():
            if self.any(name) not in neutral[name]:
                raise self.error(name, "is not supported")

    def refuse_unread(self) -> None:
        for name in self.values.keys() - self._read:
            near = difflib.get_close_matches(str(name)[:100], self._read, 1)
            raise self.error(f"{name!s:.100}", "is not a known field" + (f"; did you mean {near[0]}?" if near else ""))


def checked_ids(ids: list[Any], vocabulary: int, name: str) -> list[int]:
    if not all(map(is_integer, ids)) or (ids and not 0 <= min(ids) <= max(ids) < vocabulary):
        raise RequestError(f"{name} must hold token ids from 0 to {vocabulary - 1}", name)
    return list(map(int, ids))
