"""Paged attention of every backend, against the reference."""

import ml_dtypes
import numpy as np
import pytest

from kernel_cases import (
    ATTENTIONS,
    REFERENCE,
    SUBJECTS,
    assert_close,
    assert_like_reference,
    chunk,
    normal,
    rope,
    run_op,
)
from qserve_kernels.ops import Attention

pytestmark = pytest.mark.parametrize("subject", SUBJECTS)
PAGES = [5, 2, 9, 0, 7, 11, 3]


def attending(attention):
    return lambda ops, qkv: ops.attention(qkv, attention)


def random_qkv(attention, tokens):
    return normal(np.random.default_rng(0), tokens, (attention.heads + 2 * attention.kv_heads) * attention.head_dim)


@pytest.mark.parametrize("name", ATTENTIONS)
def test_shapes_and_options(subject, name):
    attention = ATTENTIONS[name]
    steps = [[chunk(range(10), pages=PAGES)], [chunk([10], 10, PAGES)]]
    assert_like_reference(subject, attending(attention), [random_qkv(attention, 11)], steps)


@pytest.mark.parametrize("window", [None, 70])
def test_chunks_in_mixed_batches_equal_a_whole_prompt(subject, window):
    attention = Attention(3, 1, 32, 0.3, rope(16), window)
    qkv, others = random_qkv(attention, 200), [20, 1, 30]

    def piece(start, stop, pages):
        return chunk(range(start, stop), start, pages)

    steps = [
        [piece(0, 135, PAGES), piece(0, 1, others)],
        [piece(1, 4, others), piece(135, 195, PAGES)],
        [piece(195, 197, PAGES), piece(4, 5, others)],  # padded to four tokens
        [piece(5, 6, others), piece(197, 198, PAGES), piece(0, 1, [31])],  # and again, with other pages
        [piece(198, 199, PAGES)],
        [piece(199, 200, PAGES)],
    ]
    whole = run_op(REFERENCE, attending(attention), [qkv], [[chunk(range(200))]])
    order = [token for step in steps for part in step for token in part.tokens]
    assert_close(run_op(subject, attending(attention), [qkv], steps), whole[order], subject.tolerance)


def test_a_token_after_a_long_context(subject):
    attention = Attention(1, 1, 32, 0.3, None)
    steps = [[chunk([token % 7 + token // 64 for token in range(330)], outputs=0)], [chunk([0], 330)]]
    assert_like_reference(subject, attending(attention), [random_qkv(attention, 12)], steps)


@pytest.mark.parametrize("kv_dtype", [None, "fp8_e4m3", "fp8_e5m2"])
def test_what_an_earlier_sequence_left_in_a_page_is_never_seen(subject, kv_dtype):
    attention = Attention(2, 1, 32, 0.2, None)
    qkv = random_qkv(attention, 13)
    qkv[12] = np.nan
    steps = [[chunk([12] * 32, outputs=0)], [chunk(range(9))], [chunk([9, 10], 9)], [chunk([11], 11)]]
    assert_like_reference(subject, attending(attention), [qkv], steps, kv_dtype=kv_dtype)


@pytest.mark.parametrize(("kv_dtype", "kind"), [("fp8_e4m3", "float8_e4m3fn"), ("fp8_e5m2", "float8_e5m2")])
def test_an_8_bit_cache_rounds_to_nearest_even_and_saturates(subject, kv_dtype, kind):
    """A first token attends to itself alone, so out come its values as they were stored."""
    exact = np.arange(256, dtype=np.uint8).view(kind).astype(np.float32)
    exact = np.unique(exact[np.isfinite(exact)])
    between = [exact[:-1] + np.diff(exact) * share for share in (0.375, 0.5, 0.625)]
    values = np.resize(np.concatenate([exact, *between, [61440, -61440]]), (8, 128)).astype(np.float32)
    qkv, largest = np.pad(values, ((0, 0), (256, 0))), float(ml_dtypes.finfo(kind).max)
    steps = [[chunk([token], pages=[token]) for token in range(8)]]
    got = run_op(subject, attending(Attention(1, 1, 128, 1.0, None)), [qkv], steps, kv_dtype=kv_dtype)
    np.testing.assert_array_equal(got, values.clip(-largest, largest).astype(kind).astype(np.float32))


@pytest.mark.parametrize("kv_dtype", [None, "fp8_e4m3", "fp8_e5m2"])
def test_a_nan_in_the_context_is_not_lost(subject, kv_dtype):
    attention = Attention(1, 1, 32, 0.2, None)
    qkv = random_qkv(attention, 2)
    qkv[0, 40] = np.nan
    steps = [[chunk([0], outputs=0)], [chunk([1], 1)]]
    assert np.isnan(run_op(subject, attending(attention), [qkv], steps, kv_dtype=kv_dtype)).all()


def test_each_layer_has_a_cache_of_its_own(subject):
    attention = Attention(1, 1, 32, 0.2, rope(16))

    def op(ops, first, second):
        return ops.norm(ops.attention(first, attention), None, ops.attention(second, attention))

    inputs = np.split(random_qkv(attention, 6), 2)
    assert_like_reference(subject, op, inputs, [[chunk([0, 1])], [chunk([2], 2)]])
