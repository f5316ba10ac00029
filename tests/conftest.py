"""Setup shared by all tests."""

import importlib
import sys
from pathlib import Path

from qserve_core import installed_plugins

# The example plugin is a distribution of its own, which need not be installed.
if "awq" not in installed_plugins().plugins:
    sys.path.append(str(Path(__file__).parents[1] / "examples" / "qserve-awq"))
    installed_plugins().register("awq", importlib.import_module("qserve_awq"))
