"""Finding each module's width and grouping from its shapes."""

from __future__ import annotations

import numpy as np

from qserve_core import FLOAT_NAMES, Checkpoint, CheckpointError, LinearMethod, StoredTensor, WeightLoader

from .settings import Settings
from .weight import WIDTHS, GptqWeight, UngroupedWeight

_WORDS = ("int32", "int8", "int16", "int64")
_PADDING = 32  # some writers round a module's outputs up to a multiple of this


class GptqLoader(WeightLoader):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self._settings = Settings(checkpoint)
        self._settings.require_readable()
        for module in checkpoint.modules.values():
            if {"B", "s"} <= module.keys():
                raise module["B"].error("is in the Marlin layout, which qserve does not read; use a plain GPTQ version")

    def quantized(self, module: str, rows: int, columns: int) -> LinearMethod | None:
        present, take = self.checkpoint.modules.get(module, {}), self.checkpoint.take
        if present.keys().isdisjoint(("qweight", "qzeros", "scales", "g_idx")):
            return None
        stored = self.stored_rows(module, "scales", rows, _PADDING)
        qweight = take(f"{module}.qweight", _WORDS, (None, stored))
        widths = [width for width in reversed(WIDTHS) if _words(columns, width, qweight) == qweight.shape[0]]
        if not widths:
            raise qweight.error(f"has shape {list(qweight.shape)}, which is not {columns} inputs of 2, 3, 4 or 8 bits")
        if "zeros" in present:
            zeros, scales = (take(f"{module}.{name}", FLOAT_NAMES, (rows, 1)) for name in ("zeros", "scales"))
            return UngroupedWeight(rows, columns, widths[0], qweight, zeros, scales)

        scales = take(f"{module}.scales", FLOAT_NAMES, (None, stored))
        if not 1 <= scales.shape[0] <= columns:
            raise scales.error(f"has {scales.shape[0]} groups for {columns} inputs")
        qzeros = take(f"{module}.qzeros", _WORDS, (None, None))
        width = next((width for width in widths if _words(stored, width, qzeros) == qzeros.shape[1]), None)
        if width is None or qzeros.shape[0] != scales.shape[0]:
            raise qzeros.error(
                f"has shape {list(qzeros.shape)}, which does not fit {qweight.name} {list(qweight.shape)} "
                f"and {scales.name} {list(scales.shape)}"
            )
        if width == 3 and "gptq_p" in self._settings.layouts:
            raise qweight.error("holds 3-bit codes in the planar gptq_p layout, which qserve does not read")
        groups = self._groups(module, scales, columns)
        return GptqWeight(rows, columns, width, qweight, qzeros, scales, groups, self._settings)

    def _groups(self, module: str, scales: StoredTensor, columns: int) -> StoredTensor | int:
        if "g_idx" in self.checkpoint.modules[module]:
            return self.checkpoint.take(f"{module}.g_idx", _WORDS, (columns,))
        if scales.shape[0] == 1:
            return columns
        if self._settings.act_order:
            raise CheckpointError(f"{self.checkpoint.path}: tensor {module}.g_idx is missing, and desc_act needs it")
        return self._settings.group_size(scales, columns)


def _words(codes: int, width: int, tensor: StoredTensor) -> int:
    return -(-codes * width // (8 * np.dtype(tensor.dtype).itemsize))
