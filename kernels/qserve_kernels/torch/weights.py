"""Packed weights as torch tensors."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from qserve_core import Encoding, PackedWeight, Plain, Segment

from ..columns import regular
from .arithmetic import multiply_slabs, slabs, to_tensor


def planes(bits: int) -> list[tuple[int, int]]:
    """The fields into which a code is cut so that none straddles a byte: each one's width and lowest bit."""
    return [(width, bits & -2 * width) for width in (8, 4, 2, 1) if bits & width]


def field_dtypes(encoding: Encoding) -> dict[str, str]:
    """The dtype in which to keep each field of a slab but its codes."""
    fields: dict[str, str] = {"scales": encoding.scale_dtype}
    if encoding.offset != "mid":
        fields["offsets"] = "uint8" if encoding.offset == "zero" else encoding.scale_dtype
    if encoding.block:
        fields |= {f"sub_{name}": "int8" if encoding.offset == "mid" else "uint8" for name in fields}
    return fields


def read_fields(segment: Segment, rows: slice, device: str) -> dict[str, Tensor]:
    """Some rows' codes, and then the other fields that their encoding has."""
    slab, encoding = segment.slab(np.arange(rows.start, rows.stop)), segment.encoding
    dtypes = {} if isinstance(encoding, Plain) else field_dtypes(encoding)
    fields = {name: getattr(slab, name).astype(dtype) for name, dtype in dtypes.items()}
    return {name: to_tensor(field, device) for name, field in {"codes": slab.codes, **fields}.items()}


class StoredSegment:
    def __init__(self, segment: Segment, rows: int, device: str) -> None:
        self._encoding = segment.encoding
        self._fields: dict[str, Tensor] = {}
        for slab in slabs(rows, segment.columns):
            for name, field in self._pack(segment, slab, device).items():
                if name not in self._fields:
                    self._fields[name] = field.new_empty(rows, field.shape[1])
                self._fields[name][slab] = field

    def _pack(self, segment: Segment, rows: slice, device: str) -> dict[str, Tensor]:
        fields, encoding = read_fields(segment, rows, device), self._encoding
        if isinstance(encoding, Plain):
            return fields
        codes = fields.pop("codes")
        for width, lowest in planes(encoding.bits):
            runs = (codes >> lowest & 2**width - 1).chunk(8 // width, 1)
            shifted = torch.stack([run << width * index for index, run in enumerate(runs)])
            fields[f"plane{width}"] = shifted.sum(0, dtype=torch.uint8)
        return fields

    def dequantize(self, rows: slice | Tensor) -> Tensor:
        fields, encoding = {name: field[rows] for name, field in self._fields.items()}, self._encoding
        if isinstance(encoding, Plain):
            return fields["codes"].float()

        def plane(width: int) -> Tensor:
            return torch.cat([fields[f"plane{width}"] >> shift & 2**width - 1 for shift in range(0, 8, width)], 1)

        def per_group(name: str) -> Tensor:
            values = fields[name].float()
            if encoding.block:
                values = values.repeat_interleave(encoding.block // encoding.group, 1) * fields[f"sub_{name}"]
            return values[:, :, None]

        codes = torch.stack([plane(width) << lowest for width, lowest in planes(encoding.bits)])
        codes, scales = torch.unflatten(codes.sum(0, dtype=torch.uint8), 1, (-1, encoding.group)), per_group("scales")
        if encoding.codebook:
            values = scales.new_tensor(encoding.codebook)[codes.int()] * scales
        elif encoding.offset == "min":
            values = codes * scales - per_group("offsets")
        else:
            zero = per_group("offsets") if encoding.offset == "zero" else 2.0 ** (encoding.bits - 1)
            values = (codes.float() - zero) * scales
        return values.flatten(1)


class StoredWeight:
    def __init__(self, weight: PackedWeight, device: str) -> None:
        weight = regular(weight)
        self._rows = weight.rows
        self._segments = [StoredSegment(segment, weight.rows, device) for segment in weight.segments]
        self._column_of_input = None
        if weight.inputs is not None:  # padding, which is -1, sorts first
            self._column_of_input = to_tensor(np.argsort(weight.inputs)[-weight.columns :], device)

    def dequantize(self, rows: slice | Tensor) -> Tensor:
        stored = torch.cat([segment.dequantize(rows) for segment in self._segments], 1)
        return stored if self._column_of_input is None else stored.index_select(1, self._column_of_input)

    def multiply(self, x: Tensor) -> Tensor:
        return multiply_slabs(x, self._rows, self.dequantize)
