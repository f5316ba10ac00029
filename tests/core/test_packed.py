"""The packed form against its definition, and the rearrangements of its columns against the packed form."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from folder_edits import values
from qserve_core import Encoding, LinearMethod, PackedWeight, Plain, PluginError, Segment, Slab
from qserve_kernels.columns import BLOCK, GROUPS, UNIT, regular, stored_bytes, take_columns, without_permutation

ROWS = 3
seeded = settings(derandomize=True, deadline=None, max_examples=150)


@st.composite
def segments(draw):
    """A segment, and its values worked out column by column."""
    rng = np.random.default_rng(draw(st.integers(0, 9)))
    columns = draw(st.sampled_from([1, 7, 32, 48, 96, 130, 256, 512]))
    kind = draw(st.sampled_from(["plain", "mid", "zero", "min", "codebook"]))
    if kind == "plain":
        plain = rng.standard_normal((ROWS, columns)).astype("bfloat16")
        return Segment(Plain("bfloat16"), columns, lambda rows: Slab(plain[rows])), plain.astype(np.float32)
    bits = draw(st.integers(1, 4 if kind == "codebook" else 8))
    group = draw(st.sampled_from([1, 8, 16, 24, 32, 128, 256]))
    blocks = [size for size in (64, 256) if columns % size == 0 == size % group and kind != "zero"]
    block = draw(st.sampled_from([0, *blocks]))
    codebook = tuple(rng.integers(-127, 128, 2**bits).tolist()) if kind == "codebook" else ()
    encoding = Encoding(bits, group, "mid" if codebook else kind, block=block, codebook=codebook)
    groups = rng.permutation(columns) // group if not block and draw(st.booleans()) else None
    of_column = np.arange(columns) // group if groups is None else groups
    count = of_column.max() + 1

    def factor():
        first = rng.standard_normal((ROWS, columns // block if block else count)).astype(np.float16)
        second = rng.integers(0, 64, (ROWS, count), np.uint8) if block else None
        if not block:
            return first, None, first[:, of_column].astype(np.float32)
        return first, second, first[:, np.arange(columns) // block].astype(np.float32) * second[:, of_column]

    codes = rng.integers(2**bits, size=(ROWS, columns), dtype=np.uint8)
    (scales, sub_scales, scale), offsets, sub_offsets = factor(), None, None
    if kind == "min":
        offsets, sub_offsets, offset = factor()
        want = scale * codes - offset
    elif kind == "zero":
        offsets = rng.integers(2**bits, size=(ROWS, count), dtype=np.uint8)
        want = scale * (codes.astype(int) - offsets[:, of_column])
    else:
        want = scale * (np.array(codebook)[codes] if codebook else codes.astype(int) - 2 ** (bits - 1))
    fields = (codes, scales, offsets, sub_scales, sub_offsets)
    segment = Segment(encoding, columns, lambda rows: Slab(*(f if f is None else f[rows] for f in fields)), groups)
    return segment, want.astype(np.float32)


@st.composite
def weights(draw):
    parts, stored = zip(*draw(st.lists(segments(), min_size=1, max_size=3)))
    stored = np.hstack(stored)
    if draw(st.booleans()):
        return PackedWeight(ROWS, parts), stored
    dead = draw(st.integers(0, min(5, stored.shape[1] - 1)))
    inputs = np.maximum(np.random.default_rng(0).permutation(stored.shape[1]) - dead, -1)
    want = np.empty((ROWS, stored.shape[1] - dead), np.float32)
    want[:, inputs[inputs >= 0]] = stored[:, inputs >= 0]
    return PackedWeight(ROWS, parts, inputs, want.shape[1]), want


def assert_regular(weight, want):
    np.testing.assert_array_equal(values(weight), want)
    for segment in weight.segments:
        assert segment.columns % UNIT == 0 and segment.groups is None
        if isinstance(encoding := segment.encoding, Encoding):
            assert encoding.group in GROUPS and segment.columns % (encoding.block or encoding.group) == 0
            assert not encoding.block or (encoding.block == BLOCK and encoding.group <= 32)


@seeded
@given(weights())
def test_values_rows_and_the_regular_form(case):
    weight, want = case
    np.testing.assert_array_equal(values(weight), want)
    np.testing.assert_array_equal(values(weight.take_rows(np.array([2, 0]))), want[[2, 0]])
    assert_regular(regular(weight), want)
    assert_regular(regular(regular(weight)), want)
    assert stored_bytes(weight) >= want.size // 8


@seeded
@given(weights(), st.data())
def test_take_columns(case, data):
    weight, want = case
    start = data.draw(st.integers(0, weight.columns - 1))
    stop = data.draw(st.integers(start + 1, weight.columns))
    assert_regular(take_columns(weight, start, stop), want[:, start:stop])


@seeded
@given(weights())
def test_without_permutation(case):
    plain, order = without_permutation(case[0])
    assert_regular(plain, case[1][:, order])
    assert plain.inputs is None or (np.diff(plain.inputs[plain.inputs >= 0]) == 1).all()


SEGMENT = Segment(Encoding(4, 2), 4, lambda rows: Slab(np.zeros((len(rows), 4), np.uint8), np.ones((len(rows), 2))))


@pytest.mark.parametrize(
    "build",
    [
        lambda: Encoding(9, 32),
        lambda: Encoding(4, 0),
        lambda: Encoding(4, 32, "zero", block=256),
        lambda: Encoding(2, 32, codebook=(1, 2, 3, 4, 5)),
        lambda: Encoding(2, 32, codebook=(128,)),
        lambda: PackedWeight(1, [SEGMENT], np.array([0, 1, 1, 2])),
        lambda: PackedWeight(1, [SEGMENT], np.array([0, 1, 1, 2]), 3),
        lambda: PackedWeight(1, [SEGMENT], np.array([0, 1, 2, -2]), 3),
        lambda: PackedWeight(1, [SEGMENT], np.array([0, 1, 2, 4])),
        lambda: PackedWeight(1, [SEGMENT], columns=3),
        lambda: PackedWeight.from_values(np.zeros((2, 2))),
        lambda: values(PackedWeight(1, [replace(SEGMENT, encoding=Encoding(4, 4))])),
        lambda: values(PackedWeight(1, [replace(SEGMENT, encoding=Encoding(4, 2, "zero"))])),
        lambda: values(LinearMethod(1, 1)),
    ],
)
def test_a_breach_of_the_contract_is_refused(build):
    with pytest.raises(PluginError):
        build()
