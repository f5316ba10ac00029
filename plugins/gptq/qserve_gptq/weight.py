"""One GPTQ module: its values, and its packed form."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import cast

import numpy as np

from qserve_core import (
    Array,
    Encoding,
    FloatName,
    Floats,
    Indices,
    LinearMethod,
    PackedWeight,
    Segment,
    Slab,
    StoredTensor,
)
from qserve_kernels.bits import select_columns, unpack_down

from .settings import Settings
from .zeros import Convention, all_midpoints, zero_points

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

    def dequantize(self, rows: Indices) -> Floats:
        size, groups = self._grouping()
        groups = np.arange(self.columns) // size if groups is None else groups
        codes = _codes(self.qweight.read(), self.width, self.columns, rows).astype(np.float32)
        zeros = self._zeros(self._convention(), rows)
        codes -= 2 ** (self.width - 1) if zeros is None else zeros[:, groups]
        return codes * self.scales.read()[:, rows].T.astype(np.float32)[:, groups]

    def packed(self) -> PackedWeight:
        size, groups = self._grouping()
        used = -(-self.columns // size) if groups is None else int(groups.max()) + 1
        qweight, scales, convention = self.qweight.read(), self.scales.read()[:used], self._convention()

        def read(rows: Indices) -> Slab:
            codes, zeros = _codes(qweight, self.width, self.columns, rows), self._zeros(convention, rows)
            return Slab(codes, select_columns(scales, rows).T, None if zeros is None else zeros[:, :used])

        encoding = Encoding(self.width, size, "zero" if convention else "mid", cast(FloatName, self.scales.dtype))
        return PackedWeight(self.rows, [Segment(encoding, self.columns, read, groups)])

    def _convention(self) -> Convention | None:
        """How the zero points are stored, or `None` if all are the midpoint."""
        # One group is enough to tell, if the settings agree. The others are checked when the weight is read.
        first = all_midpoints(self.qzeros.read()[:1], self.width, self.rows)
        symmetric = first and (self.settings.symmetric or self._symmetric)
        return None if symmetric else self.settings.convention(self.qzeros, self.width)

    def _zeros(self, convention: Convention | None, rows: Indices) -> Array | None:
        if not convention and not self._symmetric:
            raise self.qzeros.error("holds zero points that vary, though the settings say sym: true")
        return convention and zero_points(self.qzeros.read(), self.width, convention, rows).T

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


@dataclass(eq=False)
class UngroupedWeight(LinearMethod):
    """The layout of March 2023, with a float scale and a float offset for each output."""

    rows: int
    columns: int
    width: int
    qweight: StoredTensor
    zeros: StoredTensor
    scales: StoredTensor

    def dequantize(self, rows: Indices) -> Floats:
        codes = _codes(self.qweight.read(), self.width, self.columns, rows)
        scales, zeros = (tensor.read()[rows].astype(np.float32) for tensor in (self.scales, self.zeros))
        return np.asarray(codes * scales - zeros)

    def packed(self) -> PackedWeight:
        def read(rows: Indices) -> Slab:
            codes = _codes(self.qweight.read(), self.width, self.columns, rows)
            return Slab(codes, self.scales.read()[rows], self.zeros.read()[rows])

        encoding = Encoding(self.width, self.columns, "min", "float32")
        return PackedWeight(self.rows, [Segment(encoding, self.columns, read)])


def _codes(qweight: Array, width: int, columns: int, rows: Indices) -> Array:
    return unpack_down(select_columns(qweight, rows), width, columns).T
