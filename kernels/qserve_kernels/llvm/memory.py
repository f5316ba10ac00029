"""Memory that kernels see: zeroed, committed on first use, and on huge pages where the system has them."""

from __future__ import annotations

import contextlib
import math
import mmap
import struct
import sys
from collections.abc import Iterable, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from qserve_core import Array, QServeError

from .emit import LINE

Field: TypeAlias = int | float | Array | None  # of a record; an array stands for its address, and None for 0

MAPPING_BYTES = 256 << 20
SMALL_BYTES = 1024
SLACK = 1024  # readable bytes after every array, since kernels load whole vectors


def address(array: Array) -> int:
    return int(array.ctypes.data)


def float_field(value: float) -> int:
    return int.from_bytes(struct.pack("<f", value), "little")


class Arena:
    """Hands out slices of large mappings, so that small arrays share huge pages. All live as long as it does."""

    def __init__(self) -> None:
        self._mappings: list[Array] = []
        self._free: dict[bool, Array] = dict.fromkeys((False, True), np.empty(0, np.uint8))

    def zeros(self, shape: Sequence[int], dtype: DTypeLike = np.uint8) -> Array:
        nbytes = math.prod(shape) * np.dtype(dtype).itemsize
        taken = -(-nbytes // LINE) * LINE
        small = nbytes <= SMALL_BYTES  # these lie together, in the order in which a step reads them
        if taken + SLACK > len(self._free[small]):
            self._free[small] = self._map(max(taken + SLACK, MAPPING_BYTES))
        array, self._free[small] = self._free[small][:nbytes], self._free[small][taken:]
        return array.view(dtype).reshape(shape)

    def copy(self, values: Array, dtype: DTypeLike = np.float32) -> Array:
        array = self.zeros(values.shape, dtype)
        array[...] = values
        return array

    def records(self, records: Iterable[Sequence[Field]]) -> Array:
        """Records of 64-bit fields, which kernels read with `emit.fields`. Arrays in them must be this arena's."""
        return self.copy(np.array([[_word(field) for field in record] for record in records], np.int64), np.int64)

    def _map(self, nbytes: int) -> Array:
        try:
            mapping = mmap.mmap(-1, nbytes) if sys.platform == "win32" else mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
        except (OSError, OverflowError):
            raise QServeError(f"out of memory: the system refused {nbytes:,} bytes") from None
        if sys.platform == "linux":
            with contextlib.suppress(OSError):  # the kernel may be built without them
                mapping.madvise(mmap.MADV_HUGEPAGE)
        self._mappings.append(np.frombuffer(mapping, np.uint8))
        return self._mappings[-1]


def _word(field: Field) -> int:
    if isinstance(field, np.ndarray):
        return address(field)
    return float_field(field) if isinstance(field, float) else int(field or 0)
