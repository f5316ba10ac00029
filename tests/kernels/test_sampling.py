"""Every backend's sampler, against a token-by-token reading of `Draw`."""

import contextlib
import math

import numpy as np
import pytest
from hypothesis import given, settings, strategies

from kernel_cases import SUBJECTS, chunk, recorded
from qserve_core import PackedWeight
from qserve_kernels.ops import Linear
from qserve_kernels.runner import NOT_FINITE, Draw

ROWS, WIDTH = 8, 50
pytestmark = pytest.mark.parametrize("subject", [subject for subject in SUBJECTS if "float32" not in subject.id])


def expected(logits, draw):
    logits = [float(logit) for logit in logits]
    if any(map(math.isnan, logits)) or math.isinf(max(logits)):
        return NOT_FINITE
    if not draw.temperature:
        return logits.index(max(logits))
    weights = [math.exp((logit - max(logits)) / draw.temperature) for logit in logits]
    kept = sorted((weight for weight in weights if weight >= draw.min_p), reverse=True)
    if draw.top_k:
        kept = [weight for weight in kept if weight >= kept[: draw.top_k][-1]]
    least = next(weight for count, weight in enumerate(kept, 1) if sum(kept[:count]) >= draw.top_p * sum(kept))
    sums = np.cumsum([weight * (weight >= least) for weight in weights])
    return int(np.argmax(sums > draw.uniform * sums[-1]))


@contextlib.contextmanager
def sampler(subject):
    """A function from rows of logits and their draws to tokens."""
    table = PackedWeight.from_values(np.ones((WIDTH, 32), np.float32))

    def record(ops):
        ops.finish(ops.linear(ops.outputs(ops.embed(table)), [Linear(table)]))

    def sample(rows, draws):
        rows = np.float32(rows)
        padded = np.pad(rows, ((0, 0), (0, WIDTH - rows.shape[1])), constant_values=1e9)  # spare rows of the head
        for index, row in enumerate(padded):
            backend.set_logits(index, row)
        tokens = backend.sample(draws, rows.shape[1])
        np.testing.assert_array_equal([backend.logits(index) for index in range(len(rows))], padded)
        return tokens

    with recorded(subject, record) as backend:
        backend.run([chunk(range(ROWS))])
        yield sample


def test_draws_follow_their_definition(subject):
    # Logits on a grid tie often, and the other numbers are far from any sum of their weights.
    logits = strategies.lists(strategies.sampled_from([-np.inf, -3, -1, 0, 0.5, 2]), min_size=37, max_size=37)
    draws = strategies.builds(
        Draw,
        *map(strategies.sampled_from, [(0, 1e-4, 0.7, 3), (0, 1, 5, 37, 10**6), (1, 1e-4, 0.613, 0.937), (0, 0.21, 1)]),
        strategies.sampled_from([0, 0.137, 0.529, 0.983]),
    )

    @settings(derandomize=True, deadline=None, max_examples=30, database=None)
    @given(strategies.lists(strategies.tuples(logits, draws), min_size=1, max_size=ROWS))
    def check(cases):
        assert sample(*zip(*cases)) == [expected(*case) for case in cases]

    with sampler(subject) as sample:
        check()


def test_filters_keep_every_token_that_ties_at_their_edge(subject):
    row, uniforms = [1, 3, 0, 3, 3, 2], (0, 0.4, 0.7, 1 - 2**-53)
    with sampler(subject) as sample:
        assert sample([row], [Draw()]) == [1]
        for filters in ({"top_k": 2}, {"top_p": 0.1}, {"min_p": 1.0}):
            assert sample([row] * 4, [Draw(1.0, uniform=uniform, **filters) for uniform in uniforms]) == [1, 3, 4, 4]


@pytest.mark.parametrize("draw", [Draw(), Draw(1.0, uniform=0.5), Draw(1.0, 2, 0.5, 0.1, 0.5)], ids=str)
def test_rows_that_are_not_finite_give_no_token(subject, draw):
    rows = [[0, np.nan, 1], [0, 1, np.inf], [-np.inf] * 3, [-np.inf, -1e30, -np.inf]]
    with sampler(subject) as sample:
        assert sample(rows, [draw] * 4) == [NOT_FINITE] * 3 + [1]
