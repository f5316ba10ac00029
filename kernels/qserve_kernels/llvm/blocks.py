"""Reading one block of a strip, packed or already unpacked. This is the only code that decodes weights."""

from __future__ import annotations

from collections.abc import Iterator

from qserve_core import Encoding, Plain

from ..columns import UNIT
from .emit import F32, I8, I16, I32, V, const, floats, load, loop, size_of, store
from .functions import load_narrow
from .isa import Isa
from .layout import QUADS, Layout, Scheme, pieces


def counted(count: int) -> Iterator[V]:
    """A run-time loop, unless it has one turn."""
    return loop(0, count) if count > 1 else iter([const(0)])


def plain_column(isa: Isa, encoding: Plain, block: V, column: int) -> V:
    if encoding.dtype == "bfloat16":
        pairs = load(block + column // 2 * 4 * isa.strip, I32, isa.strip)
        return (pairs & ~0xFFFF if column % 2 else pairs << 16).view(F32)
    size = 2 if encoding.dtype == "float16" else 4
    return load_narrow(isa, block + column * size * isa.strip, encoding.dtype, isa.strip)


class StagedBlock:
    """A block as `Scheme.staged_bytes` lays it out."""

    def __init__(self, isa: Isa, scheme: Scheme, at: V) -> None:
        self.isa, self.scheme, self.at = isa, scheme, at

    def factor_address(self, group: V | int, which: int) -> V:
        return self.at + (group + which * self.scheme.groups) * (4 * self.isa.strip)

    def scale_address(self) -> V:
        """Of the first-level scales, where sub-scales stay integers."""
        return self.at + (self.scheme.factor_bytes(self.isa) - 4 * self.isa.strip)

    def codes_address(self, unit: V, quad: int, digit: int) -> V:
        isa, digits = self.isa, self.scheme.digits
        return self.at + self.scheme.factor_bytes(isa) + ((unit * QUADS + quad) * digits + digit) * (4 * isa.strip)

    def factor(self, group: V | int, which: int) -> V:
        """The rows' scales (0), or the offsets to subtract (1)."""
        return floats(self.factor_address(group, which), self.isa.strip)

    def scale(self) -> V:
        return floats(self.scale_address(), self.isa.strip)

    def codes(self, unit: V, quad: int, digit: int) -> V:
        return load(self.codes_address(unit, quad, digit), I8, 4 * self.isa.strip)


class PackedBlock:
    """A block as `Layout` lays it out. Two-level factors are unpacked at once, into `staged`."""

    def __init__(self, isa: Isa, encoding: Encoding, at: V, scratch: V) -> None:
        self.isa, self.encoding, self.layout, self.at = isa, encoding, Layout(encoding), at
        self.scheme = self.layout.scheme(isa)
        self.staged = StagedBlock(isa, self.scheme, scratch)
        groups = self.layout.groups
        words = range(self.layout.subs_at, self.layout.codes_at, 4)
        self._words = [load(at + word * isa.strip, I32, isa.strip) for word in words]
        if encoding.block:
            scale = self._first_level(0, 0)
            for group in range(groups):
                factor = self._sub_twice(group) if self.scheme.integer_subs else scale * self._sub(group).to(F32)
                store(self.staged.factor_address(group, 0), factor)
        if self.scheme.paired:
            store(self.staged.factor_address(0, 1), self._first_level(0, 1))
            for pair in range(groups // 2):
                store(self.staged.factor_address(1 + pair, 1), self._sub_pair(groups + 2 * pair))

    def factor(self, group: V | int, which: int) -> V:
        return self.staged.factor(group, which) if self.encoding.block else self._first_level(group, which)

    def scale(self) -> V:
        return self._first_level(0, 0)

    def codes(self, unit: V, quad: int, digit: int) -> V:
        """One of the digits in which the instruction set multiplies a quad's unsigned codes."""
        return self._bits(unit, quad, 4 * digit, 15 if self.scheme.digits > 1 else 255)

    def values(self, unit: V, quad: int) -> list[V]:
        """A quad's four columns as floats."""
        group = (unit * UNIT + quad * 4) // self.encoding.group
        words, scale = self._bits(unit, quad, 0, 255).view(I32), self.factor(group, 0)
        if self.scheme.integer_subs:
            scale = self.scale() * scale.view(I32).signed_shift(16).to(F32)
        columns = [((words >> 8 * byte & 255) - self.layout.center).to(F32) * scale for byte in range(4)]
        return [column - self._offset(group) for column in columns] if self.scheme.offsets else columns

    def _offset(self, group: V) -> V:
        if not self.scheme.paired:
            return self.factor(group, 1)
        sub = self.factor(group // 2 + 1, 1).view(I32) >> (group % 2 * 16).to(I32) & 0xFFFF
        return sub.to(F32) * self.factor(0, 1)

    def _bits(self, unit: V, quad: int, low: int, mask: int) -> V:
        """(code >> low) & mask, for each byte."""
        codebook = self.encoding.codebook
        if codebook:
            table = [(entry + self.layout.center) >> low & mask for entry in codebook]
            return self.isa.look_up(table, self._stored_bits(unit, quad, 0, 255))
        return self._stored_bits(unit, quad, low, mask)

    def _stored_bits(self, unit: V, quad: int, low: int, mask: int) -> V:
        rows, bits = self.isa.strip, self.encoding.bits
        value = const(0, I16, 2 * rows)
        for vector, position, shift, width in pieces(bits)[quad]:
            word = load(self.at + (self.layout.codes_at + (unit * bits + vector) * 4) * rows, I16, 2 * rows)
            move = position - shift + low
            value |= (word >> move if move >= 0 else word << -move) & 0x0101 * ((2**width - 1) << shift >> low & mask)
        return value.view(I8)

    def _first_level(self, index: V | int, which: int) -> V:
        layout, rows = self.layout, self.isa.strip
        if which and self.encoding.offset == "zero":
            zeros = load(self.at + (index + layout.offsets_at) * rows, I8, rows)
            return zeros.to(I32, signed=False).to(F32) * self._first_level(index, 0)
        at = self.at + (index * layout.scale_size + which * layout.offsets_at) * rows
        return load_narrow(self.isa, at, self.encoding.scale_dtype, rows)

    def _sub_bits(self, index: int, count: int = 1) -> tuple[V, int]:
        """Words that hold `count` sub-factors from `index` on, and the position of their lowest bit."""
        bits = self.encoding.sub_bits
        word, position = divmod(index * bits, 32)
        if position + count * bits <= 32:
            return self._words[word], position
        return self._words[word] >> position | self._words[word + 1] << 32 - position, 0

    def _field(self, words: V, position: int) -> V:
        bits, width = self.encoding.sub_bits, 8 * size_of(words.kind)
        if self.scheme.offsets:
            return words >> position & (1 << bits) - 1
        return (words << width - bits - position).signed_shift(width - bits)

    def _sub(self, index: int) -> V:
        return self._field(*self._sub_bits(index))

    def _sub_twice(self, index: int) -> V:
        """A sub-scale in both halves of each word."""
        words, position = self._sub_bits(index)
        high = (position + self.encoding.sub_bits - 1) // 8
        chosen = [row + byte for row in range(0, 4 * words.lanes, 4) for byte in (position // 8, high) * 2]
        return self._field(words.view(I8).shuffle(chosen).view(I16), position - 8 * (high - 1))

    def _sub_pair(self, index: int) -> V:
        """Two neighbouring sub-offsets, one in each half of each word."""
        (words, position), bits = self._sub_bits(index, 2), self.encoding.sub_bits
        move = 16 - position - bits
        return self._field(words, position) | (words << move if move >= 0 else words >> -move) & (1 << bits) - 1 << 16


class KeptBlock(PackedBlock):
    """A packed block that leaves all that it unpacks in `staged`, for later tiles."""

    def __init__(self, isa: Isa, encoding: Encoding, at: V, scratch: V) -> None:
        super().__init__(isa, encoding, at, scratch)
        if self.scheme.integer_subs:
            store(self.staged.scale_address(), self.scale())
        for group in range(0 if encoding.block else self.layout.groups):
            for which in range(1 + self.scheme.offsets):
                store(self.staged.factor_address(group, which), self._first_level(group, which))

    def factor(self, group: V | int, which: int) -> V:
        return self.staged.factor(group, which)

    def codes(self, unit: V, quad: int, digit: int) -> V:
        codes = super().codes(unit, quad, digit)
        store(self.staged.codes_address(unit, quad, digit), codes)
        return codes


Block = PackedBlock | StagedBlock
