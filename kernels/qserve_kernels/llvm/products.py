"""The inner kernels of a matrix product: a run of a strip's blocks times one tile of tokens.

All of them do the same arithmetic in the same order, so a token's result does not depend on its batch.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

from qserve_core import Encoding, Plain

from ..columns import UNIT
from .blocks import PackedBlock, StagedBlock, counted, plain_column
from .emit import (
    F32,
    I8,
    I16,
    I32,
    LANES,
    LINE,
    V,
    Var,
    assembly,
    const,
    floats,
    join,
    load,
    loop,
    prefetch,
    size_of,
    store,
)
from .functions import ROUNDER, ROUNDER_BITS, narrowed
from .isa import Isa
from .layout import PAIRS, QUADS, Layout, Scheme, block_shape


def quantize(values: V, blocks: V, out: V, stride: V, center: V, *, scheme: Scheme, isa: Isa) -> None:
    """Kernel: one token's floats into its records, which lie `stride` apart."""
    for index in loop(0, blocks):
        source, record = values + index * (4 * scheme.block), out + index * stride
        if not scheme.group:
            store(record, narrowed(isa, floats(source, UNIT), scheme.floats))
            continue
        # Magnitudes are compared as integers, so that a NaN wins and reaches the result.
        magnitudes = [load(source + at, I32, LANES) & 0x7FFFFFFF for at in range(0, 4 * scheme.block, LINE)]
        peak = functools.reduce(V.max, magnitudes).fold(V.max).view(F32).max(1e-30)
        store(record + scheme.block, peak * (1 / 127))
        inverse = const(127.0, F32) / peak
        for group in counted(scheme.groups):
            first = group * scheme.group
            codes = [
                floats(source + (first + at) * 4).fma(inverse, ROUNDER).view(I32) - ROUNDER_BITS
                for at in range(0, scheme.group, LANES)
            ]
            store(record + first, join([part.to(I8) for part in codes]))
            total = functools.reduce(lambda a, b: a + b, codes).sum() * -1
            total = total.to(I16 if scheme.paired else F32) if scheme.offsets else total * center.to(I32)
            store(record + scheme.block + 4 + group * size_of(total.kind), total)


def _integer_products(block: PackedBlock | StagedBlock, records: list[V], on_quad: Callable[[V, int], None]) -> list[V]:
    """Each token's product with a block, in units of the token's step."""
    isa, scheme = block.isa, block.scheme
    units = max(1, scheme.group // UNIT)  # in one turn of the loop
    groups, quads = max(1, UNIT // scheme.group), scheme.group // 4
    totals = [Var(const(-0.0, F32, isa.strip)) for _ in records]
    for turn in counted(scheme.block // (units * UNIT)):
        for half in range(groups):
            group, first = turn * groups + half, half * quads

            def codes(quad: int, digit: int, turn: V = turn, first: int = first) -> V:
                unit, quad = divmod(first + quad, QUADS)
                if digit == 0:
                    on_quad(turn * units + unit, quad)
                return block.codes(turn * units + unit, quad, digit)

            def acts(quad: int, token: int, group: V = group) -> V:
                return load(records[token] + group * scheme.group + 4 * quad, I32)

            sums = [load(record + scheme.block + 4 + group * 4, I32) for record in records]
            starts = [const(0, I32)] * len(records) if scheme.offsets else sums
            products = isa.dots(codes, acts, starts, quads, scheme.largest)
            scale = block.factor(group, 0)
            offset = block.factor(group, 1) if scheme.offsets and not scheme.paired else None
            for total, product, negated in zip(totals, products, sums):
                value = product.to(F32).fma(scale, total.get())
                total.set(offset.fma(negated.view(F32), value) if offset else value)
            assembly()
    if not scheme.paired:
        return [total.get() for total in totals]
    subs = [Var(const(0, I32, isa.strip)) for _ in records]
    for pair in loop(0, scheme.groups // 2):
        for sub, record in zip(subs, records):
            sub.add(isa.word_dots(block.factor(pair + 1, 1), load(record + scheme.block + 4 + pair * 4, I32)))
    return [sub.get().to(F32).fma(block.factor(0, 1), total.get()) for sub, total in zip(subs, totals)]


def _float_products(
    isa: Isa, scheme: Scheme, encoding: Plain, block: V, records: list[V], on_quad: Callable[[V, int], None]
) -> list[V]:
    totals = [const(-0.0, F32, isa.strip)] * len(records)
    for column in range(0, UNIT, 2 if scheme == PAIRS else 1):
        if column % 4 == 0:
            on_quad(const(0), column // 4)
        if scheme == PAIRS:
            pairs = load(block + column * 2 * isa.strip, I32, isa.strip)
            totals = [isa.pair_dots(total, pairs, load(at + 2 * column, I32)) for at, total in zip(records, totals)]
        else:
            weights = plain_column(isa, encoding, block, column)
            totals = [weights.fma(load(at + 4 * column, F32), total) for at, total in zip(records, totals)]
        assembly()
    return totals


def probes(isa: Isa, encoding: Encoding | Plain | None) -> int:
    """Prefetches of weights in each unit of a product: enough for a lone tile if it reads them packed."""
    if encoding is None:
        return 3
    columns, size = block_shape(encoding)
    return -(-size * isa.strip * UNIT // (columns * LINE))


def product(
    weights: V, blocks: V, acts: V, stride: V, sums: V, scratch: V, upcoming: V, hop: V, next_tile: V,
    *, isa: Isa, scheme: Scheme, encoding: Encoding | Plain | None, tokens: int,
) -> None:  # fmt: skip
    """Kernel: sums[token] += blocks times the token. The blocks are packed in `encoding`, or staged if it is `None`.

    It prefetches weights from `upcoming` in steps of `hop` bytes, and the activations `next_tile` bytes further on.
    """
    block_bytes = block_shape(encoding)[1] * isa.strip if encoding else scheme.staged_bytes(isa)
    addresses, ahead = [sums + token * 4 * isa.strip for token in range(tokens)], Var(upcoming)
    # The sums stay in registers where a block needs no others.
    held = [Var(floats(at, isa.strip)) for at in addresses] if scheme.group and scheme.groups == 1 else []
    # With so little arithmetic the loads run far ahead by themselves, and prefetches only get in their way.
    weight_probes = 0 if scheme == PAIRS and tokens <= 2 else probes(isa, encoding)
    unit_bytes = -(-tokens * scheme.record_bytes * UNIT // scheme.block)
    for index in loop(0, blocks):
        block, first = weights + index * block_bytes, acts + index * stride
        records = [first + token * scheme.record_bytes for token in range(tokens)]

        def on_quad(unit: V, quad: int, first: V = first) -> None:
            for _ in range(weight_probes)[quad::QUADS]:
                prefetch(ahead.get())
                ahead.add(hop)
            for at in range(0, unit_bytes if 2 * tokens >= isa.tile else 0, LINE)[quad::QUADS]:
                prefetch(first + next_tile + unit * unit_bytes + at)

        if isinstance(encoding, Encoding):
            products = _integer_products(PackedBlock(isa, encoding, block, scratch), records, on_quad)
        elif scheme.group:
            products = _integer_products(StagedBlock(isa, scheme, block), records, on_quad)
        else:
            products = _float_products(isa, scheme, encoding or Plain("float32"), block, records, on_quad)
        for token, value in enumerate(products):
            before = held[token].get() if held else floats(addresses[token], isa.strip)
            after = value.fma(load(records[token] + scheme.block, F32), before) if scheme.group else value + before
            if held:
                held[token].set(after)
            else:
                store(addresses[token], after)
    for at, total in zip(addresses, held):
        store(at, total.get())


def stage_codes(weights: V, blocks: V, out: V, *, isa: Isa, encoding: Encoding) -> None:
    """Kernel: unpack blocks to a byte for each digit, with float32 factors."""
    layout = Layout(encoding)
    scheme = layout.scheme(isa)
    for index in loop(0, blocks):
        at = weights + index * (layout.size * isa.strip)
        block = PackedBlock(isa, encoding, at, out + index * scheme.staged_bytes(isa))
        for group in range(0 if encoding.block else layout.groups):
            for which in range(1 + scheme.offsets):
                store(block.staged.factor_address(group, which), block.factor(group, which))
        for unit in counted(layout.columns // UNIT):
            codes = {
                (quad, digit): block.codes(unit, quad, digit)
                for quad in range(QUADS)
                for digit in range(len(isa.digits(scheme.largest)))
            }
            for (quad, digit), value in codes.items():
                store(block.staged.codes_address(unit, quad, digit), value)


def stage_floats(weights: V, blocks: V, out: V, *, isa: Isa, encoding: Encoding | Plain) -> None:
    """Kernel: dequantize blocks to float32 columns. The memory after them serves as scratch."""
    (columns, size), column_bytes = block_shape(encoding), 4 * isa.strip
    for index in loop(0, blocks):
        at, target = weights + index * (size * isa.strip), out + index * (columns * column_bytes)
        if isinstance(encoding, Plain):
            for column in range(UNIT):
                store(target + column * column_bytes, plain_column(isa, encoding, at, column))
            continue
        block = PackedBlock(isa, encoding, at, target + columns * column_bytes)
        for unit in counted(columns // UNIT):
            for quad in range(QUADS):
                for byte, value in enumerate(block.values(unit, quad)):
                    store(target + (unit * UNIT + quad * 4 + byte) * column_bytes, value)
