"""The table of tensor types, and the `LinearMethod` of a matrix in any of them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from qserve_core import Array, Encoding, FloatName, Floats, Indices, LinearMethod, PackedWeight, Segment, Slab

from . import codebook_types as books
from . import linear_types as linear


@dataclass(frozen=True)
class BlockType:
    id: int
    values: int  # in a block
    nbytes: int
    unpack: Callable[[Array], Slab]
    encoding: Encoding


def _two_levels(group: int, sub_bits: int, codebook: tuple[int, ...], scale_dtype: FloatName) -> Encoding:
    return Encoding((len(codebook) - 1).bit_length(), group, "mid", scale_dtype, 256, sub_bits, codebook)


FLOAT_TYPES: dict[int, FloatName] = {0: "float32", 1: "float16", 30: "bfloat16"}
BLOCK_TYPES = {
    "Q4_0": BlockType(2, 32, 18, linear.q4_0, Encoding(4, 32)),
    "Q4_1": BlockType(3, 32, 20, linear.q4_1, Encoding(4, 32, "min")),
    "Q5_0": BlockType(6, 32, 22, linear.q5_0, Encoding(5, 32)),
    "Q5_1": BlockType(7, 32, 24, linear.q5_1, Encoding(5, 32, "min")),
    "Q8_0": BlockType(8, 32, 34, linear.q8_0, Encoding(8, 32)),
    "Q2_K": BlockType(10, 256, 84, linear.q2_k, Encoding(2, 16, "min", block=256, sub_bits=4)),
    "Q3_K": BlockType(11, 256, 110, linear.q3_k, Encoding(3, 16, block=256, sub_bits=6)),
    "Q4_K": BlockType(12, 256, 144, linear.q4_k, Encoding(4, 32, "min", block=256, sub_bits=6)),
    "Q5_K": BlockType(13, 256, 176, linear.q5_k, Encoding(5, 32, "min", block=256, sub_bits=6)),
    "Q6_K": BlockType(14, 256, 210, linear.q6_k, Encoding(6, 16, block=256, sub_bits=8)),
    "IQ1_S": BlockType(19, 256, 50, books.iq1_s, _two_levels(32, 5, books.IQ1_S_CODEBOOK, "float32")),
    "IQ1_M": BlockType(29, 256, 56, books.iq1_m, _two_levels(16, 5, books.IQ1_M_CODEBOOK, "float32")),
    "IQ2_XXS": BlockType(16, 256, 66, books.iq2_xxs, _two_levels(32, 6, books.IQ2_CODEBOOK, "float32")),
    "IQ2_XS": BlockType(17, 256, 74, books.iq2_xs, _two_levels(16, 6, books.IQ2_CODEBOOK, "float32")),
    "IQ2_S": BlockType(22, 256, 82, books.iq2_s, _two_levels(16, 6, books.IQ2_CODEBOOK, "float32")),
    "IQ3_XXS": BlockType(18, 256, 98, books.iq3_xxs, _two_levels(32, 6, books.IQ3_XXS_CODEBOOK, "float32")),
    "IQ3_S": BlockType(21, 256, 110, books.iq3_s, _two_levels(32, 6, books.IQ3_S_CODEBOOK, "float16")),
    "IQ4_NL": BlockType(20, 32, 18, linear.q4_0, Encoding(4, 32, codebook=books.IQ4_CODEBOOK)),
    "IQ4_XS": BlockType(23, 256, 136, books.iq4_xs, _two_levels(32, 6, books.IQ4_CODEBOOK, "float16")),
    "TQ1_0": BlockType(34, 256, 54, linear.tq1_0, Encoding(2, 128)),
    "TQ2_0": BlockType(35, 256, 66, linear.tq2_0, Encoding(2, 128)),
    "MXFP4": BlockType(39, 32, 17, books.mxfp4, Encoding(4, 32, scale_dtype="bfloat16", codebook=books.FP4_CODEBOOK)),
    "NVFP4": BlockType(40, 64, 36, books.nvfp4, Encoding(4, 16, codebook=books.FP4_CODEBOOK)),
}


class BlockWeight(LinearMethod):
    """A matrix of blocks, given as [rows, bytes]."""

    def __init__(self, kind: BlockType, data: Array) -> None:
        super().__init__(len(data), data.shape[1] // kind.nbytes * kind.values)
        self._kind, self._data = kind, data

    def dequantize(self, rows: Indices) -> Floats:
        from gguf import GGMLQuantizationType, quants

        values: Floats = quants.dequantize(self._data[rows], GGMLQuantizationType(self._kind.id))
        return values

    def packed(self) -> PackedWeight:
        return PackedWeight(self.rows, [Segment(self._kind.encoding, self.columns, self._read)])

    def _read(self, rows: Indices) -> Slab:
        encoding = self._kind.encoding
        codes, *factors = self._kind.unpack(self._data.take(rows, axis=0).reshape(-1, self._kind.nbytes))
        spans = 2 * [encoding.block or encoding.group] + 2 * [encoding.group]
        shaped = (None if flat is None else flat.reshape(-1, self.columns // n) for flat, n in zip(factors, spans))
        return Slab(np.reshape(codes, (-1, self.columns)), *shaped)
