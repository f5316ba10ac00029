"""Each plugin's usual format beside the peers that it declares."""

import pytest

from qserve.bench.speed import Work, compare


@pytest.mark.shapes("135m")
@pytest.mark.variants("*")
def test_declared(suite, shape, format_name):
    model = suite.model(shape, format_name)
    with suite.ours(model, device="auto") as ours, suite.peers(ours, 1, 256) as peers:
        if not peers:
            pytest.skip("none of its plugin's peers runs here")
        for work in Work(1, 8, 4), Work(1, 128):
            result = compare(ours, peers, work, suite.rounds(3))
            for name in peers:
                speeds = {"peer": name, "against it": result.ratio(name)}
                suite.add("Each format's own peers", {"model": shape, "format": format_name} | result.row() | speeds)
