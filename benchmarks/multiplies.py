"""One 4-bit matrix in the hands of qserve and of its peers. Each gives a function from inputs to outputs."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from qserve_core import Encoding, PackedWeight, Segment, Slab
from qserve_kernels.ops import Linear
from qserve_kernels.triton.card import Card
from qserve_kernels.triton.epilogue import output
from qserve_kernels.triton.linear import Projection, Store

GROUP = 128
Multiply = Callable[[Tensor], Tensor]


class Quantized(NamedTuple):
    """Its values are scale * (code - 8)."""

    codes: Tensor  # uint8 [rows, columns]
    scales: Tensor  # float16 [rows, columns / GROUP]

    @classmethod
    def random(cls, rows: int, columns: int, device: str) -> Quantized:
        scales = (torch.rand(rows, columns // GROUP, device=device) + 0.5) / (4.6 * columns**0.5)
        return cls(torch.randint(16, (rows, columns), dtype=torch.uint8, device=device), scales.half())

    def values(self) -> Tensor:
        return (self.codes.float() - 8) * self.scales.repeat_interleave(GROUP, 1)

    def as_gptq(self) -> dict[str, Tensor]:
        rows, columns = self.codes.shape
        words = (self.codes[:, ::2] | self.codes[:, 1::2] << 4).view(torch.int32)
        return {
            "qweight": words.T.contiguous(),
            "qzeros": words.new_full((columns // GROUP, rows // 8), 0x77777777),  # they are stored one too low
            "scales": self.scales.T.contiguous(),
        }


def qserve(weight: Quantized, card: Card) -> Multiply:
    (rows, columns), (codes, scales) = weight.codes.shape, (tensor.cpu().numpy() for tensor in weight)

    def read(wanted: np.ndarray) -> Slab:
        return Slab(codes[wanted], scales[wanted], np.full_like(scales[wanted], 8, np.uint8))

    packed = PackedWeight(rows, [Segment(Encoding(4, GROUP, "zero"), columns, read)])
    projection = Projection(card, Store(card, threads=8).stacks([[Linear(packed)]]))

    def multiply(x: Tensor) -> Tensor:
        result = x.new_empty(len(x), rows)
        projection(x, None, output(result))
        return result

    return multiply


def cublas(weight: Quantized, card: Card) -> Multiply:
    values = weight.values().half()
    return lambda x: x @ values.T


def torch_int4(weight: Quantized, card: Card) -> Multiply:
    factors = torch.stack([weight.scales.T, torch.zeros_like(weight.scales.T)], 2).bfloat16().contiguous()
    if card.device == "cpu":
        packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(weight.codes.int(), 8)
        return lambda x: torch.ops.aten._weight_int4pack_mm_for_cpu(x, packed, GROUP, factors)
    packed = torch.ops.aten._convert_weight_to_int4pack(weight.codes[:, ::2] << 4 | weight.codes[:, 1::2], 8)
    return lambda x: torch.ops.aten._weight_int4pack_mm(x, packed, GROUP, factors)


def exllamav2(weight: Quantized, card: Card) -> Multiply:
    from exllamav2 import ext

    rows, columns = weight.codes.shape
    tensors, scratch = weight.as_gptq(), weight.scales.new_empty(rows * columns)
    handle = ext.make_q_matrix(tensors, scratch)

    def multiply(x: Tensor, pointed_to: object = (tensors, scratch)) -> Tensor:
        result = x.new_empty(len(x), rows)
        ext.ext_c.gemm_half_q_half(x, handle, result, False)
        return result

    return multiply


def humming(weight: Quantized, card: Card) -> Multiply:
    from humming.layer import HummingLayer

    config = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": True}
    layer = HummingLayer(*weight.codes.shape, config, torch_dtype=torch.float16).to(card.device)
    layer.load_from_tensors(weight.as_gptq())
    layer.transform()
    return layer


CONTENDERS = {  # and the dtype of their inputs
    "qserve": (qserve, torch.float16),
    "cuBLAS float16": (cublas, torch.float16),
    "torch int4": (torch_int4, torch.bfloat16),
    "exllamav2": (exllamav2, torch.float16),
    "humming-kernels": (humming, torch.float16),
}
