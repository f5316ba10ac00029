"""One GPTQ module in the packed form."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import cast

import numpy as np

from qserve_core import Array, Encoding, FloatName, Indices, LinearMethod, PackedWeight, Segment, Slab, StoredTensor
from qserve_kernels.bits import select_columns, unpack_down

from .settings import Settings
from .zeros import all_midpoints, zero_points

WIDTHS = (2, 3, 4, 8)


@dataclass(eq=False)
class GptqWeight(LinearMethod):
    """Its tensors' shapes have been checked. They may hold padding after the last of its `rows`."""

    rows: int
    columns: int
    width: int
    qweight: StoredTensor
    qzeros: StoredTensor
    scales: StoredTensor
    groups: StoredTensor | int  # g_idx, or the group size
    settings: Settings

    def packed(self) -> PackedWeight:
        size, groups = self._grouping()
        used = -(-self.columns // size) if groups is None else int(groups.max()) + 1
        qweight, qzeros, scales = self.qweight.read(), self.qzeros.read()[:used], self.scales.read()[:used]
        # One group is enough to tell, if the settings agree. The others are checked when the weight is read.
        symmetric = all_midpoints(qzeros[:1], self.width, self.rows) and (self.settings.symmetric or self._symmetric)
        convention = None if symmetric else self.settings.convention(self.qzeros, self.width)

        def read(rows: Indices) -> Slab:
            if symmetric and not self._symmetric:
                raise self.qzeros.error("holds zero points that vary, though the settings say sym: true")
            zeros = convention and zero_points(qzeros, self.width, convention, rows).T
            return Slab(_codes(qweight, self.width, self.columns, rows), select_columns(scales, rows).T, zeros)

        encoding = Encoding(self.width, size, "mid" if symmetric else "zero", cast(FloatName, self.scales.dtype))
        return PackedWeight(self.rows, [Segment(encoding, self.columns, read, groups)])

    @functools.cached_property
    def _symmetric(self) -> bool:
        return all_midpoints(self.qzeros.read(), self.width, self.rows)

    def _grouping(self) -> tuple[int, Indices | None]:
        """The size of the largest group, and each input's group unless groups are runs of that size."""
        if isinstance(self.groups, int):
            return self.groups, None
        groups, count = self.groups.read(), self.scales.shape[0]
        if groups.min() < 0 or groups.max() >= count:
            raise self.groups.error(f"names groups from {groups.min()} to {groups.max()}, and there are {count}")
        size = int(np.bincount(groups).max())
        in_runs = (groups[1:] >= groups[:-1]).all() and np.array_equal(groups, np.arange(self.columns) // size)
        return size, None if in_runs else groups


def ungrouped_weight(
    columns: int, width: int, qweight: StoredTensor, zeros: StoredTensor, scales: StoredTensor
) -> PackedWeight:
    """The layout of March 2023, with a float scale and a float offset for each output."""

    def read(rows: Indices) -> Slab:
        return Slab(_codes(qweight.read(), width, columns, rows), scales.read()[rows], zeros.read()[rows])

    return PackedWeight(scales.shape[0], [Segment(Encoding(width, columns, "min", "float32"), columns, read)])


def _codes(qweight: Array, width: int, columns: int, rows: Indices) -> Array:
    return unpack_down(select_columns(qweight, rows), width, columns).T
