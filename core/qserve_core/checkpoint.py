"""A checkpoint as its container presents it: named tensors and settings."""

from __future__ import annotations

import functools
import math
import mmap
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from .arrays import Array
from .errors import CheckpointError


@dataclass(frozen=True)
class StoredTensor:
    """One tensor's header entry. `read` gives its data without copying it."""

    name: str
    dtype: str  # a NumPy name, or the container's own for block types
    shape: tuple[int, ...]  # outermost first, as in torch
    nbytes: int
    file: Path
    read: Callable[[], Array]

    def error(self, problem: str) -> CheckpointError:
        """An error that names this tensor and its file."""
        return CheckpointError(f"{self.file.name}: tensor {self.name} {problem}")


def mapped_array(
    content: mmap.mmap, file: Path, name: str, offset: int, dtype: str, shape: Sequence[int]
) -> Callable[[], Array]:
    """A reader for the array at `offset` of a mapped file, which must be long enough to hold it."""
    count = math.prod(shape)
    end = offset + count * np.dtype(dtype).itemsize
    if end > len(content) or math.prod(filter(None, shape)) >= 2**60:
        raise CheckpointError(
            f"{file}: the file is truncated: tensor {name} ends at byte {end} of {len(content)}; download it again"
        )
    return lambda: np.frombuffer(content, dtype, count, offset).reshape(shape)


@dataclass(eq=False)
class Checkpoint:
    """Tensors by their stored names. It remembers which were taken, so that none is left out unnoticed."""

    path: Path  # the folder, or the first file of a container that needs no folder
    tensors: Mapping[str, StoredTensor]
    config: Mapping[str, Any]  # config.json, or the container's metadata
    container: str = "huggingface"
    notes: list[str] = field(default_factory=list)  # oddities that `qserve inspect` shows
    _taken: set[str] = field(default_factory=set, init=False, repr=False)

    @functools.cached_property
    def modules(self) -> Mapping[str, Mapping[str, StoredTensor]]:
        """The tensors grouped by their names up to the last dot, then keyed by the rest."""
        modules: dict[str, dict[str, StoredTensor]] = {}
        for name, tensor in self.tensors.items():
            module, _, suffix = name.rpartition(".")
            modules.setdefault(module, {})[suffix] = tensor
        return modules

    def take(
        self, name: str, dtypes: Collection[str] | None = None, shape: Sequence[int | None] | None = None
    ) -> StoredTensor:
        """Consume a tensor, after checking its dtype and shape. `None` in a shape admits any size."""
        if name not in self.tensors:
            raise CheckpointError(f"{self.path}: tensor {name} is missing")
        tensor = self.tensors[name]
        if dtypes is not None and tensor.dtype not in dtypes:
            raise tensor.error(f"has dtype {tensor.dtype}, expected {' or '.join(dtypes)}")
        if shape is not None and (
            len(shape) != len(tensor.shape) or any(want not in (None, got) for want, got in zip(shape, tensor.shape))
        ):
            expected = ", ".join("any" if size is None else str(size) for size in shape)
            raise tensor.error(f"has shape {list(tensor.shape)}, expected [{expected}]")
        self._taken.add(name)
        return tensor

    def ignore(self, *names: str) -> None:
        """Mark tensors that carry no part of the model as consumed, whether or not they exist."""
        self._taken.update(names)

    def untaken(self) -> list[StoredTensor]:
        return [tensor for name, tensor in self.tensors.items() if name not in self._taken]

    def require_consumed(self) -> None:
        """Refuse a checkpoint that holds tensors which nothing took."""
        if left := self.untaken():
            others = f" (nor are {len(left) - 1} more)" if len(left) > 1 else ""
            raise left[0].error(f"is not part of this architecture{others}; the model would be wrong without it")
