"""Zero points. A v1 file stores each one less one, and its writers differ in what becomes of a true zero."""

from __future__ import annotations

import functools
from typing import Literal, TypeAlias

import numpy as np

from qserve_core import Array, Indices
from qserve_kernels.bits import pack_across, unpack_across

# "exact" is v2. "field" took one from each field, and "word" from all fields of a word at once, with borrows.
Convention: TypeAlias = Literal["exact", "field", "word"]

_RUN = 64  # this many codes of any width fill whole words of any size
_THREE_BIT_STEP = np.array([0x24924924, 0x92492492, 0x49249249], np.uint32)  # GPTQModel's "one", up to version 6


def zero_points(words: Array, width: int, convention: Convention, outputs: Indices) -> Array:
    """The true zero points of some outputs, as uint8 [groups, len(outputs)]."""
    if convention == "word" and len(outputs):
        first, per_run = int(outputs.min()) // _RUN, _RUN * width // (8 * words.itemsize)
        words = words[:, first * per_run : (int(outputs.max()) // _RUN + 1) * per_run]
        step = _THREE_BIT_STEP.view(words.dtype) if width == 3 else _constant(1, width, _RUN, words.dtype.name)
        words, outputs = words + np.resize(step, words.shape[1]), outputs - first * _RUN
    fields = unpack_across(words, width, outputs)
    return (fields + 1) & (2**width - 1) if convention == "field" else fields


def all_midpoints(words: Array, width: int, outputs: int) -> bool:
    """Whether these are the constant words of a symmetric layer, under any writer's convention."""
    whole = outputs * width // (8 * words.itemsize)  # writers fill the rest of a last word as they please
    rest = np.arange(whole * 8 * words.itemsize // width, outputs)
    for pattern in _symmetric_patterns(width, outputs, words.dtype.name):
        if (words[:, :whole] == pattern[:, :whole]).all() and (
            not len(rest) or (unpack_across(words, width, rest) == unpack_across(pattern, width, rest)).all()
        ):
            return True
    return False


def _constant(value: int, width: int, count: int, dtype: str) -> Array:
    return pack_across(np.full((1, count), value), width, dtype)


@functools.lru_cache(maxsize=64)
def _symmetric_patterns(width: int, outputs: int, dtype: str) -> list[Array]:
    v1, v2 = (_constant(2 ** (width - 1) - less, width, outputs, dtype) for less in (1, 0))
    return (
        [v1, v2, v2 - np.resize(_THREE_BIT_STEP.view(dtype), v2.shape)] if (width, dtype) == (3, "int32") else [v1, v2]
    )
