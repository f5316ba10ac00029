"""A batch as the kernels see it: one array of integers, sent to the card in one copy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from qserve_core import Array

from ..runner import PAGE, Chunk
from ..torch.arithmetic import staged

SHORT_CHUNK = 8  # the tokens of a chunk up to this long attend one by one, each split over its context
SPAN = 128  # longer chunks attend in spans of this many tokens
NO_SLOT = -1


class Step(NamedTuple):
    """A span is four integers: its first row, its length, its first position, and where its pages start."""

    ids: Tensor
    positions: Tensor
    slots: Tensor  # where each token's key and value go
    outputs: Tensor  # rows
    short_spans: Tensor
    long_spans: Tensor
    pages: Tensor  # this comes last, as the only part whose length varies between steps of one padded size


def describe(chunks: Sequence[Chunk], tokens: int = 0, outputs: int = 0) -> tuple[Array, list[slice]]:
    """The fields of a `Step` end to end, and where each lies, padded to at least so many tokens and outputs.

    A padding token stores nothing, and attends to the first position of the first sequence.
    """
    fields: list[list[int]] = [[] for _ in Step._fields[:-1]]
    ids, positions, slots, wanted, short_spans, long_spans = fields
    tables, table = [], 0
    for chunk in chunks:
        row, count, end = len(ids), len(chunk.tokens), chunk.start + len(chunk.tokens)
        spans, length = (short_spans, 1) if count <= SHORT_CHUNK else (long_spans, SPAN)
        for offset in reversed(range(0, count, length)):  # those with the most to do start first
            spans += row + offset, min(length, count - offset), chunk.start + offset, table
        ids += chunk.tokens
        positions += range(chunk.start, end)
        slots += (chunk.pages[position // PAGE] * PAGE + position % PAGE for position in range(chunk.start, end))
        wanted += range(row + count - chunk.outputs, row + count)
        tables.append(np.array(chunk.pages[: -(-end // PAGE)], np.int32))
        table += len(tables[-1])
    for row in range(len(ids), tokens):
        ids.append(ids[0])
        positions.append(0)
        slots.append(NO_SLOT)
        short_spans += row, 1, 0, 0
    wanted += [0] * (outputs - len(wanted))

    numbers: list[int] = []
    places = []
    for field in fields:
        places.append(slice(len(numbers), len(numbers) + len(field)))
        numbers += field + [0] * (-len(field) % 4)  # Triton compiles a kernel anew for a pointer that is not aligned
    return np.concatenate([np.array(numbers, np.int32), *tables]), [*places, slice(len(numbers), None)]


class StepBuffer:
    """Memory on the card for steps whose fields lie alike."""

    def __init__(self, places: Sequence[slice], pages: int, device: str) -> None:
        self._numbers = torch.empty(places[-1].start + pages, dtype=torch.int32, device=device)
        self.step = Step(*(self._numbers[place] for place in places))

    def fill(self, numbers: Array, sampled: Tensor | None) -> None:
        """With `sampled`, the step's ids are places in it."""
        self._numbers[: len(numbers)].copy_(staged(torch.from_numpy(numbers), self._numbers), non_blocking=True)
        if sampled is not None:
            ids = self.step.ids
            ids.copy_(sampled.index_select(0, ids).clamp_(min=0))  # NOT_FINITE must not index the embedding
