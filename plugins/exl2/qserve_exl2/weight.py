"""One EXL2 module: its values, and its packed form, with a segment for each run of groups of one width and size."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import numpy as np

from qserve_core import Array, Encoding, Floats, Indices, LinearMethod, PackedWeight, Segment, Slab, StoredTensor
from qserve_kernels.bits import select_columns, unpack_across, unpack_down

WIDTHS = (2, 3, 4, 5, 6, 8)
MAX_RUNS = 64  # the converter writes at most three
_SQUARES = np.arange(1, 17, dtype=np.float16) ** 2


@dataclass(eq=False)
class Exl2Weight(LinearMethod):
    """Its tensors' shapes have been checked. They may hold padding after the last of its `rows`."""

    rows: int
    columns: int
    q_weight: StoredTensor
    q_invperm: StoredTensor
    q_groups: StoredTensor
    q_scale: StoredTensor
    q_scale_max: StoredTensor

    def dequantize(self, rows: Indices) -> Floats:
        (widths, starts, sizes), words = self._groups(), select_columns(self.q_weight.read(), rows)
        groups = [
            (unpack_down(words[start:end], int(width), size) - np.float32(2 ** (width - 1))) * scales
            for width, start, end, size, scales in zip(
                widths, starts, starts[1:], sizes, self._scales(slice(None), rows)
            )
        ]
        values = np.empty((self.columns, len(rows)), np.float32)
        values[self._inputs()] = np.vstack(groups)
        return values.T

    def packed(self) -> PackedWeight:
        widths, starts, sizes = self._groups()
        nominal = sizes.copy()
        if len(sizes) > 1 and widths[-1] == widths[-2] and sizes[-1] < sizes[-2]:
            nominal[-1] = sizes[-2]  # a short last group stays in its run
        changes = np.flatnonzero((widths[1:] != widths[:-1]) | (nominal[1:] != nominal[:-1])) + 1
        if len(changes) >= MAX_RUNS:
            raise self.q_groups.error(f"changes width or group size more than {MAX_RUNS} times")
        segments = [
            self._segment(
                Encoding(int(widths[first]), int(sizes[first])),
                int(sizes[first:end].sum()),
                slice(starts[first], starts[end]),
                slice(first, end),
            )
            for first, end in itertools.pairwise([0, *changes, len(sizes)])
        ]
        return PackedWeight(self.rows, segments, self._inputs())

    def _groups(self) -> tuple[Array, Array, Array]:
        """Each group's width, its first row of `q_weight` (and the end of the last), and its number of inputs."""
        table = self.q_groups.read().view(np.uint16).astype(np.int64)
        widths, starts = table[::2], np.append(table[1::2], self.q_weight.shape[0])
        if not set(widths.tolist()) <= set(WIDTHS):
            raise self.q_groups.error(f"holds widths other than {', '.join(map(str, WIDTHS))}")
        bits = (starts[1:] - starts[:-1]) * 32
        sizes = bits // widths
        sizes[-1] = self.columns - sizes[:-1].sum()
        spare = bits - sizes * widths
        if starts[0] or sizes.min() < 1 or spare[:-1].any() or not 0 <= spare[-1] < 32 * widths[-1]:
            raise self.q_groups.error(
                f"does not divide the {starts[-1]} rows of {self.q_weight.name} among {self.columns} inputs"
            )
        return widths, starts, sizes

    def _inputs(self) -> Indices:
        places = self.q_invperm.read()
        places = places.view(np.uint16) if places.dtype == np.int16 else places
        inputs = np.full(self.columns, -1)
        if places.min() >= 0 and places.max() < self.columns:
            inputs[places] = np.arange(self.columns)
        if inputs.min() < 0:
            raise self.q_invperm.error("is not a permutation")
        return inputs

    def _segment(self, encoding: Encoding, columns: int, words: slice, groups: slice) -> Segment:
        def read(rows: Indices) -> Slab:
            codes = unpack_down(select_columns(self.q_weight.read()[words], rows), encoding.bits, columns)
            return Slab(codes.T, self._scales(groups, rows).T)

        return Segment(encoding, columns, read)

    def _scales(self, groups: slice, rows: Indices) -> Array:
        """Float16 [groups, rows]."""
        # In float16, dividing first: the quantizer chose its codes against scales that were rounded this way.
        with np.errstate(all="ignore"):
            table: Array = (self.q_scale_max.read()[groups, None] / np.float16(256)) * _SQUARES
        nibbles = unpack_across(self.q_scale.read()[groups], 4, rows)
        return table.take(nibbles + 16 * np.arange(len(table))[:, None])
