"""Routed experts of every backend, against the reference."""

import numpy as np
import pytest

from kernel_cases import (
    REFERENCE,
    SUBJECTS,
    assert_close,
    assert_like_reference,
    chunk,
    normal,
    random_linear,
    random_mlp,
    random_weight,
    recorded,
    run_op,
    run_steps,
)
from qserve_core import Encoding, Plain
from qserve_kernels.ops import Routing

pytestmark = pytest.mark.parametrize("subject", SUBJECTS)


def mixing(experts, routing, scale=1.0):
    return lambda ops, x, logits: ops.experts(x, logits, experts, routing, x, scale)


@pytest.mark.parametrize(
    ("count", "routing", "options"),
    [
        (5, Routing(2, "softmax"), {}),
        (3, Routing(2, "renormalized"), {"permuted": True, "bias": True}),
        (1, Routing(1, "sigmoid"), {"encoding": Plain("float16")}),
        (2, Routing(2, "softmax"), {"gated": False, "activation": "gelu"}),
    ],
    ids=["softmax", "act-order", "shared", "adapters"],
)
def test_routing(subject, count, routing, options):
    rng = np.random.default_rng(1)
    experts = [random_mlp(rng, 32, 16, **options) for _ in range(count)]
    x, logits = normal(rng, 9, 32), normal(rng, 9, count)
    logits[1] = 0.5  # the first of equals wins
    steps = [[chunk(range(9))], [chunk([1])]]
    assert_like_reference(subject, mixing(experts, routing, 2.0), [x, logits], steps)


def test_experts_of_different_layouts(subject):
    rng = np.random.default_rng(2)
    experts = [random_mlp(rng, 32, 8, encoding=Encoding(bits, 32), permuted=bits == 3) for bits in (4, 3, 4, 3)]
    inputs = [normal(rng, 4, 32), normal(rng, 4, 4)]
    assert_like_reference(subject, mixing(experts, Routing(2, "renormalized")), inputs)


def test_one_expert_may_get_every_token_and_the_others_are_never_read(subject):
    rng = np.random.default_rng(3)
    used, broken = (random_mlp(rng, 32, 32, bias=True) for _ in range(2))
    broken.down.bias[:] = np.nan
    x, logits = normal(rng, 36, 32), np.tile(np.float32([0, 0, 0, 1, 0]), (36, 1))
    got = run_op(subject, mixing([broken, broken, broken, used, broken], Routing(1, "renormalized")), [x, logits])
    assert_close(got, run_op(REFERENCE, lambda ops, x: ops.mlp(x, used, into=x), [x]), subject.tolerance)


def test_router_logits_that_are_not_finite_spoil_only_their_token(subject):
    rng = np.random.default_rng(4)
    experts = [random_mlp(rng, 32, 32) for _ in range(3)]
    logits = np.float32([[np.nan] * 3, [1, -np.inf, -np.inf], [0, 1, 2]])
    got = run_op(subject, mixing(experts, Routing(2, "softmax")), [normal(rng, 3, 32), logits], [[chunk(range(3))]])
    assert np.isfinite(got).all(1).tolist() == [False, True, True]


def test_experts_with_no_rows(subject):
    rng = np.random.default_rng(5)
    experts, routing = [random_mlp(rng, 32, 32) for _ in range(2)], Routing(1, "softmax")

    def record(ops):
        x = ops.outputs(ops.embed(table))
        ops.finish(ops.linear(ops.experts(x, ops.linear(x, [router]), experts, routing), [router]))

    table, router = random_weight(rng, 10, 32), random_linear(rng, 2, 32)
    steps = [[chunk(range(10), outputs=0)], [chunk(range(10), outputs=1)]]
    with recorded(subject, record) as backend, recorded(REFERENCE, record) as reference:
        assert_close(run_steps(backend, steps), run_steps(reference, steps), 2 * subject.tolerance)
