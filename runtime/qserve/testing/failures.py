"""How a check fails: with the name of the hook or method to fix."""

from __future__ import annotations

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from qserve_core import QServeError


class ConformanceError(AssertionError):
    """A plugin failed a check. `hook` is the hook or method to fix."""

    def __init__(self, hook: str, problem: str) -> None:
        super().__init__(f"fix {hook}: {problem}")
        self.hook = hook


def require(condition: object, hook: str, problem: str) -> None:
    if not condition:
        raise ConformanceError(hook, problem)


@contextmanager
def blamed(hook: str, situation: str, passing: type[Exception] = ConformanceError) -> Iterator[None]:
    """Turn whatever is raised, unless it is a `passing`, into a failure of `hook`."""
    try:
        yield
    except (ConformanceError, passing):
        raise
    except QServeError as error:
        raise ConformanceError(hook, f"{situation}: {error}") from error
    except Exception as error:  # a plugin can raise anything
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = f"{Path(frame.filename).name}:{frame.lineno}"
        raise ConformanceError(hook, f"{situation}: {type(error).__name__} at {place}: {error}") from error
