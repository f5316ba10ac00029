"""The table of checks, and the two ways to run them."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

from qserve_core import QServeError

from .damage import check_damage
from .detection import check_claims, check_tensors
from .failures import ConformanceError
from .head import check_head
from .kernels import check_dtypes
from .packing import check_packed, check_sharding
from .subject import Subject

# Each returns a summary of what it found, or raises ConformanceError.
_CHECKS: dict[str, Callable[[Subject], str]] = {
    "claims": check_claims,
    "tensors": check_tensors,
    "packed": check_packed,
    "dtypes": check_dtypes,
    "head": check_head,
    "sharding": check_sharding,
    "damage": check_damage,
}
CHECKS = tuple(_CHECKS)


class UncheckedWarning(UserWarning):
    """A check passed, but there was something that it could not look at."""


class Result(NamedTuple):
    check: str
    summary: str  # what was found, or the failure's message
    failure: ConformanceError | None
    unchecked: tuple[str, ...]  # what the check could not look at, and why


def run_checks(
    plugin: str, model: str | os.PathLike[str], *checks: str, revision: str | None = None
) -> Iterator[Result]:
    """Run the named checks, or all, on an installed plugin and one of its checkpoints."""
    if unknown := [name for name in checks if name not in CHECKS]:
        raise QServeError(f"there is no check {unknown[0]}; choose from {', '.join(CHECKS)}")
    subject = Subject(plugin, model, revision)
    for name in checks or CHECKS:
        subject.gaps.clear()
        try:
            summary, failure = _CHECKS[name](subject), None
        except ConformanceError as error:
            summary, failure = str(error), error
        yield Result(name, summary, failure, tuple(subject.gaps))


def assert_conforms(plugin: str, model: str | os.PathLike[str], *checks: str, revision: str | None = None) -> None:
    """For tests: `run_checks`, raising the first failure. What could not be checked is an `UncheckedWarning`."""
    for result in run_checks(plugin, model, *checks, revision=revision):
        if result.failure:
            raise result.failure
        for gap in result.unchecked:
            warnings.warn(f"{result.check}: {gap}", UncheckedWarning, stacklevel=2)
