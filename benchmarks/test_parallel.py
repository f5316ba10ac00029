"""Two ranks of one thread each, against one process with two."""

import pytest

from qserve.bench.figures import Figure
from qserve.bench.speed import Work, compare
from qserve.bench.startup import peak_anonymous_bytes
from suite import Q4_K_M, at_least

WHOLE, SPLIT = {"threads": 2}, {"threads": 1, "tensor_parallel_size": 2}


@pytest.mark.shapes("1b")
@pytest.mark.variants(Q4_K_M)
def test_two_ranks(suite, shape, format_name):
    model, names = suite.model(shape, format_name), {"model": shape, "format": format_name}
    with suite.ours(model, **WHOLE) as whole, suite.ours(model, **SPLIT) as split:
        result = compare(whole, {"split": split}, Work(1, 4, 16), suite.rounds(9))
        weights = split.llm.model.weight_bytes / whole.llm.model.weight_bytes
    share = Figure.of(result.rate("split") / result.rate(), "%")
    speeds = {"one process, tok/s": Figure.of(result.rate()), "two ranks, tok/s": Figure.of(result.rate("split"))}
    suite.add("Decoding on two ranks", names | speeds | {"share": share} | at_least(share, 0.7))

    def held(options):
        """The largest process's peak, less what it needs for next to no model."""
        large, small = (
            max(peak_anonymous_bytes(path, suite.options(**options), 2))
            for path in (model, suite.model("tiny", format_name))
        )
        return (large - small) / 1e6

    sizes = {"one process's peak, MB": held(WHOLE), "a rank's peak, MB": held(SPLIT)}
    verdict = {
        "a rank's share of the weights": Figure.of([weights], "%"),
        "target": "at most 60%",
        "met": weights <= 0.6,
    }
    suite.add("Memory on two ranks", names | sizes | verdict)
