"""The instruction sets. No other file knows one from another."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import llvmlite.binding as llvm

from qserve_core import QServeError

from .emit import I8, I16, I32, V, assembly, const, intrinsic, join, pinned, type_of

_PAIRS = "llvm.x86.avx2.pmadd.ub.sw"
_WORDS = "llvm.x86.avx2.pmadd.wd"
_SHUFFLE_256 = "llvm.x86.avx2.pshuf.b"
_TABLE = "llvm.aarch64.neon.tbl1.v16i8"
_AVX2 = ("avx2", "fma", "f16c")


@dataclass(frozen=True)
class Isa:
    name: str
    features: tuple[str, ...]  # what a CPU needs, and all that the code may use
    lanes: int  # int32 lanes in a register
    strip: int  # weight rows that are stored and multiplied side by side
    tile: int  # tokens in a register tile of a matrix product
    queries: int  # rows in a register tile of attention
    ahead: int  # bytes by which prefetches lead the stream of weights
    dot: str = ""  # the intrinsic that multiplies bytes
    largest_code: int = 127  # that it can take
    shuffle: str = ""  # the intrinsic that looks bytes up in a table of 16
    pause: str = ""
    halves: bool = True  # whether it converts float16
    # Tiles of tokens up to which unpacking again for each beats staging: for two-level codes, other codes and floats
    packed_tiles: tuple[int, int, int] = (1, 1, 1)
    pair_dot: str = ""  # the intrinsic that multiplies pairs of bfloat16
    streams: int = 1  # distant strips that few tokens read side by side, for the hardware's prefetcher to follow
    held: int = 8  # sums of a strip that fit in registers beside a tile's products
    tuning: tuple[str, ...] = ()  # LLVM's features that only steer its choice of instructions

    @property
    def narrow(self) -> bool:
        """Whether byte products are added up in two int16 for each row, and not in one int32."""
        return self.dot in ("", _PAIRS)

    def look_up(self, table: Sequence[int], codes: V) -> V:
        """table[code] for each byte."""
        entries = [*table, *[0] * (16 - len(table))]
        if not self.shuffle:
            return functools.reduce(
                lambda found, code: codes.eq(code).where(codes.like(table[code]), found), range(len(table)), codes
            )
        tables = const(entries * (self.lanes // 4), I8, 4 * self.lanes)
        return join([intrinsic(self.shuffle, part.ir.type, tables, part) for part in codes.split(4 * self.lanes)])

    def dots(
        self, codes: Sequence[Callable[[int], V]], acts: Callable[[int, int], V], starts: Sequence[V | None],
        quads: range,
    ) -> list[list[V]]:  # fmt: skip
        """By strip and token: the start plus the byte products, as a 32-bit word for each row. Sums wrap around.

        `codes[strip](quad)` gives four unsigned bytes for each row, and `acts(quad, token)` four signed in an int32.
        """
        firsts = [[start and start.splat(self.lanes)] * (self.strip // self.lanes) for start in starts]
        sums: list[list[list[V]]] = [[[] for _ in starts] for _ in codes]
        spread = functools.cache(lambda quad, token: acts(quad, token).splat(self.lanes).view(I8))
        for quad in quads:
            for read, own in zip(codes, sums):
                registers = read(quad).split(4 * self.lanes)
                for token, first in enumerate(firsts):
                    pairs = zip(own[token] or first, registers)
                    own[token] = [self._multiply_add(total, w, spread(quad, token)) for total, w in pairs]
                assembly()  # or the compiler starts every load early, and spills
        return [list(map(join, own)) for own in sums]

    def widened(self, sums: V, shift: int = 0, times: V | None = None) -> V:
        """A result of `dots` as int32, shifted left. Narrow sums may be multiplied by int16 on the way, at no cost."""
        if not self.narrow:
            return sums << shift
        factors = times.view(I16) << shift if times else const(1 << shift, I16, 2 * sums.lanes)
        return self.word_dots(sums, factors.view(I32))

    def word_dots(self, left: V, right: V) -> V:
        """The dot product of each lane's two pairs of int16, as int32. LLVM finds the instruction for it."""
        parts = zip(left.split(self.lanes), left.like(right).split(self.lanes))
        if self.dot == _PAIRS:  # except where it knows one operand's bits
            return join([intrinsic(_WORDS, a.ir.type, a.view(I16), b.view(I16)) for a, b in parts])
        products = [a.view(I16).to(I32) * b.view(I16).to(I32) for a, b in parts]
        return join([p.shuffle(range(0, p.lanes, 2)) + p.shuffle(range(1, p.lanes, 2)) for p in products])

    def pair_dots(self, totals: V, weights: V, acts: V) -> V:
        """totals + each row's pair of bfloat16 weights times one pair of activations. Pairs are held in int32."""
        x = acts.splat(self.lanes)
        parts = zip(totals.split(self.lanes), weights.split(self.lanes))
        return join([intrinsic(self.pair_dot, total.ir.type, total, part, x) for total, part in parts])

    def _multiply_add(self, total: V | None, codes: V, acts: V) -> V:
        """Add byte products to one register: by fours in int32, or by twos in int16."""
        if not self.narrow:
            total = total or const(0, I32, self.lanes)
            return intrinsic(self.dot, total.ir.type, total, codes, acts)
        if self.dot:
            pairs = intrinsic(_PAIRS, type_of(I16, 16), codes, acts)
        else:
            codes, acts = codes.view(I16), acts.view(I16)
            pairs = (codes & 255) * (acts << 8).signed_shift(8) + (codes >> 8) * acts.signed_shift(8)
        pairs = total.view(I16) + pairs if total else pairs
        return (pinned(pairs) if self.dot else pairs).view(I32)  # or the compiler reorders the chain, and spills


_AVX512 = (*_AVX2, "prfchw", "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni")
_VNNI = "llvm.x86.avx512.vpdpbusd"
_SHUFFLE_512 = "llvm.x86.avx512.pshuf.b.512"
_NEON = "llvm.aarch64.neon.{}.v4i32.v16i8"
_PAIR_DOT = "llvm.x86.avx512bf16.dpbf16ps.512"
_WIDE = Isa("avx512", _AVX512, 16, 32, 6, 12, 8192, f"{_VNNI}.512", 255, _SHUFFLE_512, "pause", packed_tiles=(4, 16, 4))

# Best first.
ISAS = {
    isa.name: isa
    for isa in (
        replace(_WIDE, name="avx512_bf16", features=(*_AVX512, "avx512bf16"), pair_dot=_PAIR_DOT),
        _WIDE,
        Isa("avxvnni", (*_AVX2, "avxvnni"), 8, 16, 4, 6, 2048, f"{_VNNI}.256", 255, _SHUFFLE_256, "pause"),
        Isa("avx2", _AVX2, 8, 16, 6, 6, 2048, _PAIRS, 127, _SHUFFLE_256, "pause",
            packed_tiles=(1, 1, 4), streams=4, held=2, tuning=("fast-variable-perlane-shuffle",)),
        Isa("neon_i8mm", ("dotprod", "i8mm"), 4, 16, 3, 6, 2048, _NEON.format("usdot"), 255, _TABLE, "yield"),
        Isa("neon", ("dotprod",), 4, 16, 3, 6, 2048, _NEON.format("sdot"), 127, _TABLE, "yield"),
        Isa("generic", (), 4, 8, 4, 4, 1024, halves=False),
    )
}  # fmt: skip


@functools.cache
def host_isas() -> tuple[Isa, ...]:
    """Those that this CPU runs, best first."""
    try:
        features = dict(llvm.get_host_cpu_features())
    except RuntimeError:  # LLVM cannot ask on every system
        features = {}
    # On macOS LLVM reports no features, but every Apple CPU has the dot product.
    features.setdefault("dotprod", llvm.get_host_cpu_name().startswith("apple-"))
    return tuple(isa for isa in ISAS.values() if all(features.get(feature) for feature in isa.features))


def chosen_isa() -> Isa:
    """The best one, unless QSERVE_ISA names another."""
    names = [isa.name for isa in host_isas()]
    name = os.environ.get("QSERVE_ISA") or names[0]
    if name not in names:
        raise QServeError(f"QSERVE_ISA is {name}, but this CPU runs {', '.join(names)}")
    return ISAS[name]
