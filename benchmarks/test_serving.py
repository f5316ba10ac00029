"""What serving over HTTP costs and gains. The server is a process of its own, and its clients share its cores."""

import numpy as np
import pytest

from over_http import report_streaming, serving
from qserve.bench.figures import Figure
from suite import SMOLLM2, at_least

CLIENTS, PROMPT, NEW, PREFIX = 16, 128, 64, 2000


@pytest.mark.shapes("1b", SMOLLM2)
def test_clients(suite, shape):
    with serving(suite, suite.model(shape)) as served, suite.peers(served.ours, CLIENTS, 256) as peers:
        report_streaming(suite, shape, served, (1, PROMPT, NEW), 15 if shape == SMOLLM2 else 5, {})
        report_streaming(suite, shape, served, (CLIENTS, PROMPT, NEW), 11 if shape == SMOLLM2 else 3, peers)


@pytest.mark.shapes(SMOLLM2)
def test_prefix(suite, shape):
    with serving(suite, suite.model(shape)) as (endpoint, _, fresh):
        prefixes = fresh(suite.rounds(5), PREFIX)
        times = [[endpoint.load([prefix + tail], 1).seconds for tail in fresh(2, 16)] for prefix in prefixes]
    new, cached = np.transpose(times) * 1e3
    gain = Figure.of(new / cached, "x")
    row = {"model": shape, "new, ms": Figure.of(new), "cached, ms": Figure.of(cached), "gain": gain}
    suite.add(f"The first token after a prefix of {PREFIX:,}", row | at_least(gain, 10))
