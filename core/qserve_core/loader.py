"""`WeightLoader`: the model pulls its weights through one, by their Hugging Face names."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from .arrays import FLOAT_NAMES, Floats
from .checkpoint import Checkpoint
from .linear import LinearMethod
from .packed import PackedWeight

if TYPE_CHECKING:
    from .vocabulary import Vocabulary


class WeightLoader:
    """Reads a Hugging Face folder of plain tensors. A format overrides what differs, usually just `quantized`.

    A module is a name such as `model.layers.0.mlp.up_proj`. The embedding and `lm_head` are modules like any other.
    A stored head is always used, and the embedding stands in for one only if `has("lm_head")` is false.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint

    def config(self) -> Mapping[str, Any]:
        """The model's settings as config.json spells them; the `ModelSpec` is built from these."""
        return self.checkpoint.config

    def vocabulary(self) -> Vocabulary | None:
        """The tokenizer, where the container holds one. Otherwise it is read from the folder."""
        return None

    def stored_name(self, module: str) -> str:
        """The name under which the checkpoint keeps a module."""
        return module

    def has(self, module: str) -> bool:
        return self.stored_name(module) in self.checkpoint.modules

    def quantized(self, module: str, rows: int, columns: int) -> LinearMethod | None:
        """The module's weight if it is in this format, or `None` if it is a plain `weight` tensor.

        `rows` and `columns` are what the model expects. Consume tensors with `checkpoint.take`.
        """
        return None

    def stored_rows(self, module: str, suffix: str, rows: int, multiple: int) -> int:
        """`rows`, rounded up to a multiple if the last dimension of the module's tensor is padded so."""
        tensor, padded = self.checkpoint.tensors.get(f"{module}.{suffix}"), -(-rows // multiple) * multiple
        return padded if tensor and tensor.shape[-1:] == (padded,) else rows

    def linear(self, module: str, rows: int, columns: int) -> LinearMethod:
        """A module's matrix, quantized or not."""
        method = self.quantized(module, rows, columns)
        if method is not None:
            return method
        tensor = self.checkpoint.take(f"{self.stored_name(module)}.weight", FLOAT_NAMES, (rows, columns))
        return PackedWeight.from_values(tensor.read())

    def vector(self, module: str, suffix: str, *sizes: int) -> Floats:
        """A norm's `weight` or a module's `bias`, flattened. It must hold as many values as one of `sizes`."""
        tensor = self.checkpoint.take(f"{self.stored_name(module)}.{suffix}", FLOAT_NAMES)
        values = tensor.read().reshape(-1)
        if len(values) not in sizes:
            raise tensor.error(f"has shape {list(tensor.shape)}, expected [{sizes[0]}]")
        return values.astype(np.float32)

    def bias(self, module: str, size: int) -> Floats | None:
        """A module's bias, unless it has none or one of all zeros."""
        if f"{self.stored_name(module)}.bias" not in self.checkpoint.tensors:
            return None
        values = self.vector(module, "bias", size)
        return values if values.any() else None
