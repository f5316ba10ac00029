"""The conformance kit for format plugins. `qserve plugins check` runs the same checks."""

from .checks import CHECKS, Result, UncheckedWarning, assert_conforms, run_checks
from .failures import ConformanceError

__all__ = ["CHECKS", "ConformanceError", "Result", "UncheckedWarning", "assert_conforms", "run_checks"]
