"""How packed weights and their activations lie in memory.

A matrix is cut into strips of `isa.strip` rows, and a strip is one sequential stream of blocks. With one entry for
each row side by side, a block holds

    scales | offsets | words of sub-scales and sub-offsets | codes

A quad is four columns, one code in each byte of a vector. The eight quads of a unit of 32 columns share as many
such vectors as a code has bits; `pieces` says how. A block of plain values is 32 columns, one after the other.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from qserve_core import Encoding, FloatName, Plain

from ..columns import BLOCK, UNIT
from .isa import Isa

QUADS = UNIT // 4


class Piece(NamedTuple):
    vector: int
    position: int  # of its lowest bit in the byte
    shift: int  # of its lowest bit in the code
    width: int


@functools.cache
def pieces(bits: int) -> list[list[Piece]]:
    """The pieces of each quad of a unit.

    A byte holds as many whole codes as fit, and its spare top bits go to the remaining quads. For 3, 5 and 6 bits
    that unpacks in fewer instructions than bit planes do.
    """
    quads: list[list[Piece]] = []
    gathered: list[Piece] = []
    filled = 0
    for vector in range(bits):
        quads += [[Piece(vector, position, 0, bits)] for position in range(0, 9 - bits, bits)]
        position = 8 - 8 % bits
        while position < 8:
            width = min(8 - position, bits - filled)
            gathered.append(Piece(vector, position, filled, width))
            position, filled = position + width, filled + width
            if filled == bits:
                quads.append(gathered)
                gathered, filled = [], 0
    return quads


@dataclass(frozen=True)
class Scheme:
    """How activations meet a block. Encodings with the same scheme share kernels, once they are unpacked.

    A token's record for a block holds its int8 values, their float32 step, and then negated sums of the values. With
    offsets there is one for each group: a float, or if `paired` an int16. Otherwise there is one for each run and
    digit, times that digit of the codes' center, from which `Isa.dots` starts. With no groups it holds only floats.
    """

    block: int  # columns
    group: int = 0
    offsets: bool = False
    run: int = 0  # columns whose products are added up before they are widened
    digits: int = 1  # a code that is too large for the instruction set is multiplied as two of 4 bits
    integer_subs: bool = False  # whether sub-scales are applied while widening, so that a block's sum is an integer
    floats: FloatName = "float32"

    @property
    def groups(self) -> int:
        return self.block // self.group

    @property
    def paired(self) -> bool:
        """Whether sub-offsets meet the groups' sums as pairs of int16, which halves their multiplies."""
        return self.offsets and self.block == BLOCK

    @property
    def record_bytes(self) -> int:
        if not self.group:
            return np.dtype(self.floats).itemsize * self.block
        sums = self.groups if self.offsets else self.block // self.run * self.digits
        return self.block + 4 + (2 if self.paired else 4) * sums

    def factor_bytes(self, isa: Isa) -> int:
        """Of an unpacked block's float32 scales and then offsets, which its codes follow at a byte for each digit.

        Paired offsets are the first-level offset and then the pairs. Integer sub-scales fill both halves of their
        words, and the first-level scale comes last.
        """
        offsets = 1 + self.groups // 2 if self.paired else self.groups * self.offsets
        return (self.groups + offsets + self.integer_subs) * 4 * isa.strip

    def staged_bytes(self, isa: Isa) -> int:
        if not self.group:
            return 4 * self.block * isa.strip
        return self.factor_bytes(isa) + self.digits * self.block * isa.strip


FLOATS = Scheme(UNIT)
PAIRS = Scheme(UNIT, floats="bfloat16")


@dataclass(frozen=True)
class Layout:
    """A block of one regular encoding. Sizes and positions are in bytes for each row."""

    encoding: Encoding

    @property
    def columns(self) -> int:
        return self.encoding.block or max(self.encoding.group, UNIT)

    @property
    def groups(self) -> int:
        return self.columns // self.encoding.group

    @property
    def factors(self) -> int:
        """How many first-level scales there are."""
        return 1 if self.encoding.block else self.groups

    @property
    def scale_size(self) -> int:
        return np.dtype(self.encoding.scale_dtype).itemsize

    @property
    def offset_size(self) -> int:
        return {"mid": 0, "zero": 1, "min": self.scale_size}[self.encoding.offset]

    @property
    def offsets_at(self) -> int:
        return self.factors * self.scale_size

    @property
    def subs_at(self) -> int:
        return self.offsets_at + self.factors * self.offset_size

    @property
    def subs(self) -> int:
        """How many sub-scales and then sub-offsets form the bit stream in the words."""
        return self.groups * (2 if self.offset_size else 1) if self.encoding.block else 0

    @property
    def codes_at(self) -> int:
        return self.subs_at + -(-self.subs * self.encoding.sub_bits // 32) * 4

    @property
    def size(self) -> int:
        return self.codes_at + self.columns * self.encoding.bits // 8

    @property
    def center(self) -> int:
        """The unsigned code that stands for zero, where there are no offsets."""
        encoding = self.encoding
        if encoding.offset != "mid":
            return 0
        return max(0, -min(encoding.codebook)) if encoding.codebook else 1 << encoding.bits - 1

    def scheme(self, isa: Isa) -> Scheme:
        encoding = self.encoding
        largest = max(1, max(encoding.codebook) + self.center) if encoding.codebook else 2**encoding.bits - 1
        digits = 1 if largest <= isa.largest_code else 2
        # Narrow sums wrap around, so only the end of a run has to fit, when the center has been taken off.
        peak = max(self.center, largest - self.center) if digits == 1 else 15
        run = min(encoding.group, 1 << (32767 // (127 * peak)).bit_length()) if isa.narrow else encoding.group
        return Scheme(
            self.columns, encoding.group, encoding.offset != "mid", run, digits, isa.narrow and encoding.block > 0
        )


def block_shape(encoding: Encoding | Plain) -> tuple[int, int]:
    """The columns of a block, and its bytes for each row."""
    if isinstance(encoding, Plain):
        return UNIT, UNIT * np.dtype(encoding.dtype).itemsize
    return Layout(encoding).columns, Layout(encoding).size
