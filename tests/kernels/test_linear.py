"""Embeddings, norms, projections and MLPs of every backend, against the reference."""

import numpy as np
import pytest

from kernel_cases import (
    ENCODINGS,
    FOUR_BIT,
    REFERENCE,
    SUBJECTS,
    assert_close,
    assert_like_reference,
    chunk,
    normal,
    random_linear,
    random_mlp,
    random_norm,
    random_segment,
    random_weight,
    recorded,
    run_op,
    run_steps,
)
from qserve_core import Encoding, PackedWeight, Plain
from qserve_kernels.ops import Linear, Mlp

pytestmark = pytest.mark.parametrize("subject", SUBJECTS)
MIXED = [(Encoding(8, 32), 32), (Encoding(5, 64), 128), (Plain("float16"), 40), (Encoding(2, 16, "zero"), 96)]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("name", ENCODINGS)
def test_every_encoding_multiplies_and_looks_up(subject, rng, name):
    encoding = ENCODINGS[name]
    columns = 512 if getattr(encoding, "block", 0) else 384
    part = random_linear(rng, 13, [(encoding, columns)])
    assert_like_reference(subject, lambda ops, x: ops.linear(x, [part]), [normal(rng, 3, columns)])
    assert_like_reference(subject, lambda ops: ops.embed(part.weight, 3.0), [], [[chunk([12, 0, 7])]])


@pytest.mark.parametrize(("permuted", "padding"), [(False, 0), (True, 0), (False, 9), (True, 9)])
def test_mixed_segments_with_permuted_and_padded_inputs(subject, rng, permuted, padding):
    part = random_linear(rng, 21, MIXED, bias=True, permuted=permuted, padding=padding)
    x, norm = normal(rng, 2, part.weight.columns), random_norm(rng, part.weight.columns)
    assert_like_reference(subject, lambda ops, x: ops.linear(x, [part], norm), [x])
    assert_like_reference(subject, lambda ops: ops.embed(part.weight), [], [[chunk([20, 3])]])


@pytest.mark.parametrize(("tokens", "rows", "columns"), [(2, 1, 32), (17, 131, 480), (70, 9, 576), (5, 70, 2080)])
def test_awkward_shapes(subject, rng, tokens, rows, columns):
    part = random_linear(rng, rows, columns, bias=True)
    assert_like_reference(subject, lambda ops, x: ops.linear(x, [part]), [normal(rng, tokens, columns)])


def test_long_rows(subject, rng):
    part = random_linear(rng, 5, [(Encoding(3, 128), 8320), (Plain("float16"), 2080), (FOUR_BIT, 64)])
    x, norm = normal(rng, 2, part.weight.columns), random_norm(rng, part.weight.columns)
    assert_like_reference(subject, lambda ops, x: ops.linear(x, [part], norm), [x])


@pytest.mark.parametrize("centered", [False, True])
def test_parts_of_like_and_unlike_layouts_lie_side_by_side(subject, rng, centered):
    shuffled = random_weight(rng, 12, 96, permuted=True)
    wider = PackedWeight(5, [random_segment(rng, Encoding(6, 32), 5, 96, 0.1)], shuffled.inputs)
    parts = [
        random_linear(rng, 19, 96, bias=True),
        random_linear(rng, 7, 96),
        random_linear(rng, 10, [(Encoding(5, 32), 96)], bias=True),
        Linear(shuffled),
        Linear(wider),
        random_linear(rng, 3, [(Encoding(6, 32), 96)], permuted=True),
        random_linear(rng, 6, [(Plain("bfloat16"), 96)]),
    ]
    norm, inputs = random_norm(rng, 96, centered), [normal(rng, 3, 96) + 1, normal(rng, 3, 62)]
    assert_like_reference(subject, lambda ops, x, base: ops.linear(x, parts, norm, base, 0.5), inputs)


@pytest.mark.parametrize("columns", [1, 80, 5000])
@pytest.mark.parametrize("kind", ["copy", "rms", "layer"])
def test_norms(subject, rng, kind, columns):
    norm = None if kind == "copy" else random_norm(rng, columns, kind == "layer")
    inputs = [normal(rng, 2, columns) + 1, normal(rng, 2, columns)]
    assert_like_reference(subject, lambda ops, x, base: ops.norm(ops.norm(x, norm), norm, base, -0.75), inputs)


def test_an_op_without_into_leaves_its_input_alone(subject, rng):
    part = random_linear(rng, 32, 32)

    def op(ops, x):
        copy = ops.norm(x, None)
        ops.linear(x, [part], into=copy)
        return ops.norm(copy, None, x, 2.0)

    assert_like_reference(subject, op, [normal(rng, 2, 32)])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"activation": "gelu", "gated": False, "bias": True},
        {"activation": "gelu_tanh", "bias": True, "encoding": Plain("float16")},
        {"permuted": True, "bias": True},
    ],
    ids=str,
)
def test_mlp_adds_to_its_own_input(subject, rng, options):
    mlp, norm = random_mlp(rng, 32, 40, **options), random_norm(rng, 32)
    assert_like_reference(subject, lambda ops, x: ops.mlp(x, mlp, norm, x, 1.5), [normal(rng, 3, 32)])


def test_mlp_whose_gate_and_up_differ(subject, rng):
    gate, up = random_linear(rng, 32, [(Encoding(3, 32), 64)]), random_linear(rng, 32, 64, bias=True)
    mlp = Mlp(gate, up, random_linear(rng, 75, 32), "silu")
    assert_like_reference(subject, lambda ops, x: ops.mlp(x, mlp), [normal(rng, 3, 64)])


def test_a_long_prompt_through_an_mlp(subject, rng, monkeypatch):
    if subject.backend == "triton":
        with subject.environment():
            monkeypatch.setattr("qserve_kernels.triton.linear.EXPANDED_VALUES", 128 * 64)
    mlp, x = random_mlp(rng, 64, 96, bias=True), normal(rng, 260, 64)
    steps = [[chunk(range(260), outputs=5)]]
    assert_like_reference(subject, lambda ops, x: ops.mlp(x, mlp, into=x), [x], steps)


def test_outliers_leave_the_other_inputs_their_precision(subject, rng):
    part, x = random_linear(rng, 16, 128), normal(rng, 2, 128)
    x[:, 5], x[:, 64:96] = 2048, 0
    assert_like_reference(subject, lambda ops, x: ops.linear(x, [part]), [x])


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_an_input_that_is_not_finite_shows_in_its_own_row_alone(subject, rng, bad):
    part, x = random_linear(rng, 8, 64), normal(rng, 2, 64)
    x[0, 40] = bad
    got = run_op(subject, lambda ops, x: ops.linear(x, [part]), [x])
    assert np.isfinite(got).any(1).tolist() == [False, True, False]


def test_a_tied_head_gives_capped_logits_for_the_wanted_rows_only(subject, rng):
    table, norm = random_weight(rng, 45, 64, permuted=True), random_norm(rng, 64)

    def record(ops):
        ops.finish(ops.linear(ops.outputs(ops.embed(table, 8.0)), [Linear(table)], norm, scale=0.5), cap=2.0)

    steps = [
        [chunk(range(12), outputs=0)],
        [chunk([44], outputs=0)],
        [chunk(range(9), outputs=2), chunk([7, 8], pages=[1], outputs=0), chunk([44, 1, 2], pages=[2])],
        [chunk([3, 4], outputs=1), chunk([5], pages=[1])],
        [chunk([30])],
    ]
    with recorded(subject, record) as backend, recorded(REFERENCE, record) as reference:
        assert_close(run_steps(backend, steps), run_steps(reference, steps), subject.tolerance)
