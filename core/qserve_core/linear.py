"""`LinearMethod`: what a loader returns for every matrix, the embedding and the head included."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from .arrays import FloatName, Floats, Indices
from .errors import PluginError

if TYPE_CHECKING:
    import torch

    from .packed import PackedWeight


@dataclass(frozen=True)
class Target:
    """Where a weight is about to run."""

    backend: str  # "torch", "triton" or "llvm"
    device: str  # a torch device name
    dtype: FloatName  # of the activations that a kernel receives and returns


@dataclass(frozen=True)
class Kernel:
    """A plugin's own multiply, from [tokens, columns] to [tokens, rows]."""

    multiply: Callable[[torch.Tensor], torch.Tensor]
    capturable: bool = False  # whether a CUDA graph may record it


class LinearMethod:
    """A [rows, columns] weight, laid out as in `torch.nn.Linear`.

    Override `dequantize`, and it runs everywhere, slowly. Override `packed`, and it gets the tuned kernels and
    tensor parallelism. Override `kernel` to multiply by your own means. Leave reading data to these three methods,
    because `qserve inspect` builds every weight and expects that to cost no more than the headers.
    """

    def __init__(self, rows: int, columns: int) -> None:
        self.rows, self.columns = rows, columns

    def dequantize(self, rows: Indices) -> Floats:
        """The values of the given rows, as float32 [len(rows), columns]."""
        packed = self.packed()
        if packed is None:
            raise PluginError(f"{type(self).__name__} must override dequantize or packed")
        return packed.dequantize(rows)

    def packed(self) -> PackedWeight | None:
        """The same weight in the packed form, if it has one."""
        return None

    def kernel(self, target: Target) -> Kernel | None:
        """The plugin's own multiply for this target, or `None` for the shared kernels."""
        return None

    def take_rows(self, rows: Indices) -> LinearMethod:
        """A weight made of the given rows, in that order: for splitting, reordering and cutting off padding."""
        if len(rows) == self.rows and np.array_equal(rows, np.arange(self.rows)):
            return self
        return _TakenRows(self, rows)


class _TakenRows(LinearMethod):
    def __init__(self, source: LinearMethod, rows: Indices) -> None:
        super().__init__(len(rows), source.columns)
        self._source, self._rows = source, rows

    def dequantize(self, rows: Indices) -> Floats:
        return self._source.dequantize(self._rows[rows])

    def packed(self) -> PackedWeight | None:
        packed = self._source.packed()
        return packed and packed.take_rows(self._rows)

    def kernel(self, target: Target) -> Kernel | None:
        kernel = self._source.kernel(target)
        if kernel is None:
            return None
        import torch

        rows = torch.tensor(self._rows, dtype=torch.int64, device=target.device)
        return Kernel(lambda x: kernel.multiply(x)[:, rows], kernel.capturable)
