import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import packers
from qserve_kernels.bits import pack_across, pack_down, select_columns, unpack_across, unpack_down


@pytest.mark.parametrize(
    ("width", "codes", "words"),
    [
        (3, [*range(8)] * 4, "88FAC688 C688FAC6 FAC688FA"),
        (4, range(8), "76543210"),
        (5, range(32), "8A418820 C5A92839 CA307B9A 38BDAB49 FFBBCDEB"),
        (6, range(16), "440C2040 A2481C61 3CE34C2C"),
    ],
)
def test_known_words(width, codes, words):
    column = np.array([[int(word, 16)] for word in words.split()], np.uint32).view(np.int32)
    assert unpack_down(column, width, len(codes)).ravel().tolist() == list(codes)
    assert (pack_down(np.array(codes)[:, None], width) == column).all()


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.integers(1, 8), st.sampled_from([8, 16, 32, 64]), st.integers(1, 100), st.integers(1, 5))
def test_streams_agree_with_long_integers(width, word, count, streams):
    rng = np.random.default_rng(count)
    codes, some = rng.integers(2**width, size=(streams, count)), rng.integers(count, size=9)
    words = packers.signed(packers.stream(codes, width, word))
    assert (pack_across(codes, width, f"int{word}") == words).all()
    assert (unpack_down(words.T, width, count) == codes.T).all()
    assert (unpack_across(words, width, some) == codes[:, some]).all()


def test_a_short_stream_is_refused():
    with pytest.raises(ValueError, match="do not hold"):
        unpack_down(np.zeros((1, 2), np.int32), 4, 9)


@pytest.mark.parametrize("columns", [[], [1, 2, 3], [0, 2, 1, 3], [2, 2]])
def test_select_columns(columns):
    array, columns = np.arange(12).reshape(3, 4), np.array(columns, int)
    assert select_columns(array, columns).tolist() == array[:, columns].tolist()
