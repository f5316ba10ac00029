"""The suite's options, and its report. docs/benchmarks.md says how to use them."""

from pathlib import Path

import pytest

from qserve.bench.figures import write_json
from qserve.bench.shapes import SHAPES, formats
from qserve_core import QServeError
from suite import SMOLLM2, Suite

SUITE = pytest.StashKey[Suite]()
RESULTS = Path(".benchmarks")  # pytest-benchmark's folder


def pytest_addoption(parser):
    add = parser.getgroup("qserve").addoption
    add("--model-cache", type=Path, default=RESULTS / "models", help="where models are made and kept")
    add("--report-json", type=Path, default=RESULTS / "report.json", help="where the report's figures are written")
    add("--shape", action="append", choices=[*SHAPES, SMOLLM2], help="in place of each part's own; may be repeated")
    add("--format", action="append", help="PLUGIN or PLUGIN:VARIANT, with wildcards, in place of each part's own")
    add("--rounds", type=int, help="in place of each part's own number")
    add("--threads", type=int, help="for qserve and its peers; by default one for each core")
    add("--peer-python", action="append", default=[], metavar="PEER=PYTHON", help="run a peer in another environment")


def pytest_configure(config):
    config.stash[SUITE] = Suite(config)
    config.addinivalue_line("markers", "shapes(*names): the values of `shape`, unless --shape is given")
    config.addinivalue_line("markers", "variants(*patterns): the values of `format_name`, unless --format is given")


def pytest_generate_tests(metafunc):
    option, marker = metafunc.config.getoption, metafunc.definition.get_closest_marker
    if shapes := marker("shapes"):
        metafunc.parametrize("shape", option("shape") or shapes.args)
    if patterns := marker("variants"):
        try:  # a part may name a format whose plugin is absent, and is then skipped
            own = [name for each in patterns.args for name in (formats([each]) if "*" in each else [each])]
            metafunc.parametrize("format_name", formats(option("format") or ()) or own)
        except QServeError as error:
            raise pytest.Collector.CollectError(str(error)) from None


@pytest.fixture(scope="session")
def suite(pytestconfig):
    pytestconfig.stash[SUITE].describe_host("cpu")
    return pytestconfig.stash[SUITE]


def pytest_terminal_summary(terminalreporter, config):
    suite, path = config.stash[SUITE], config.getoption("report_json")
    if suite.tables:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_json(path, suite.tables)
        terminalreporter.section("medians of rounds, with their quartiles")
        for line in (*suite.lines(), f"The figures are also in {path}."):
            terminalreporter.line(line)
