"""A step as the integers in which it travels from rank 0 to the others."""

from __future__ import annotations

from array import array
from collections.abc import Sequence

import numpy as np

from qserve_core import Array
from qserve_kernels.runner import PAGE, Chunk


def encode(chunks: Sequence[Chunk]) -> Array:
    numbers = array("i")
    for tokens, start, pages, outputs in chunks:
        used = pages[: -(-(start + len(tokens)) // PAGE)]
        numbers.extend((len(tokens), len(used), start, outputs, *tokens))
        numbers += used
    return np.frombuffer(numbers, np.int32)


def decode(message: Array) -> list[Chunk]:
    numbers, chunks, at = array("i", message.tobytes()), [], 0
    while at < len(numbers):
        tokens, pages, start, outputs = numbers[at : at + 4]
        middle = at + 4 + tokens
        chunks.append(Chunk(numbers[at + 4 : middle], start, numbers[middle : middle + pages], outputs))
        at = middle + pages
    return chunks


def localized(chunks: Sequence[Chunk], vocabulary: range) -> list[Chunk]:
    """With the tokens as rows of a rank's table, whose last row is the blank one."""
    first, blank = vocabulary.start, len(vocabulary)
    return [
        Chunk([token - first if token in vocabulary else blank for token in tokens], start, pages, outputs)
        for tokens, start, pages, outputs in chunks
    ]
