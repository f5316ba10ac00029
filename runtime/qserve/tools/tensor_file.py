"""Writing a safetensors file a few rows at a time. The library wants every tensor in memory at once."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from qserve_core import FloatName, Floats, QServeError

from ..progress import progress

_DTYPE_CODES = {"float16": "F16", "bfloat16": "BF16", "float32": "F32"}


class LazyTensor(NamedTuple):
    shape: tuple[int, ...]
    pieces: Callable[[], Iterable[Floats]]  # its values in order


def data_bytes(tensors: Iterable[LazyTensor], dtype: FloatName) -> int:
    return sum(math.prod(tensor.shape) for tensor in tensors) * np.dtype(dtype).itemsize


def write_tensors(path: Path, tensors: Mapping[str, LazyTensor], dtype: FloatName) -> None:
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, tensor in tensors.items():
        start, end = end, end + data_bytes([tensor], dtype)
        header[name] = {"dtype": _DTYPE_CODES[dtype], "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 64)
    with path.open("xb") as file, progress("Exporting", len(tensors)) as advance, np.errstate(all="ignore"):
        file.write(len(text).to_bytes(8, "little") + text)
        for name, tensor in tensors.items():
            for piece in tensor.pieces():
                if not np.isfinite(np.abs(piece).max().astype(dtype)):
                    cause = "needs --dtype float32" if np.isfinite(piece).all() else "is damaged"
                    raise QServeError(f"{name} has values that are not finite in {dtype}: it {cause}")
                file.write(np.ascontiguousarray(piece, dtype).view(np.uint8).data)
            advance()
