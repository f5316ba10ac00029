"""The inner kernels of a matrix product: a run of a strip's blocks times one tile of tokens.

All of them do the same arithmetic in the same order, so a token's result does not depend on its batch.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeAlias

from qserve_core import Encoding, Plain

from ..columns import UNIT
from .blocks import Block, KeptBlock, PackedBlock, StagedBlock, counted, plain_column
from .emit import F32, I32, LINE, V, Var, added, assembly, const, floats, load, loop, prefetch, store
from .isa import Isa
from .layout import PAIRS, QUADS, Layout, Scheme, block_shape
from .rounding import start_address

STREAM_LEAD = 1024  # bytes by which prefetches lead each of several streams

# Prefetches what is due when the block at an address reaches a unit and a quad
_OnQuad: TypeAlias = Callable[[V, V, int], None]


def _group_products(
    blocks: Sequence[Block], records: list[V], group: V, codes: Callable[[Block, int, int], V]
) -> Iterator[list[V]]:
    """By block and token: the product with a group's centered codes, and with its sub-scale if that is an integer."""
    isa, scheme = blocks[0].isa, blocks[0].scheme
    quads, parts = scheme.run // 4, []

    def acts(quad: int, token: int) -> V:
        return load(records[token] + group * scheme.group + 4 * quad, I32)

    if len(blocks) > 1 and len(blocks) * len(records) > isa.tile:  # their sums would not fit in registers
        for half in (blocks[: len(blocks) // 2], blocks[len(blocks) // 2 :]):
            yield from _group_products(half, records, group, codes)
        return
    for digit, run in itertools.product(range(scheme.digits), range(scheme.group // scheme.run)):
        starts = [None if scheme.offsets else load(start_address(at, scheme, group, run, digit), I32) for at in records]
        readers = [functools.partial(codes, block, digit) for block in blocks]
        sums = isa.dots(readers, acts, starts, range(run * quads, (run + 1) * quads))
        subs = [block.factor(group, 0) if scheme.integer_subs else None for block in blocks]
        parts.append([[isa.widened(each, 4 * digit, sub) for each in own] for own, sub in zip(sums, subs)])
    yield from ([added(each) for each in zip(*own)] for own in zip(*parts))


def _integer_products(blocks: Sequence[Block], records: list[V], on_quad: _OnQuad) -> Iterator[V]:
    """Each block's product with each token, in units of the token's step."""
    isa, scheme = blocks[0].isa, blocks[0].scheme
    units = max(1, scheme.group // UNIT)  # in one turn of the loop
    groups, quads = max(1, UNIT // scheme.group), scheme.group // 4
    zero = const(0, I32, isa.strip) if scheme.integer_subs else const(-0.0, F32, isa.strip)
    totals = [[Var(zero) for _ in records] for _ in blocks]
    for turn in counted(scheme.block // (units * UNIT)):
        for half in range(groups):
            group, first = turn * groups + half, half * quads

            def codes(block: Block, digit: int, quad: int, turn: V = turn, first: int = first) -> V:
                unit, quad = divmod(first + quad, QUADS)
                if digit == 0:
                    on_quad(block.at, turn * units + unit, quad)
                return block.codes(turn * units + unit, quad, digit)

            for block, own, products in zip(blocks, totals, _group_products(blocks, records, group, codes)):
                scale = block.factor(group, 0)
                offset = block.factor(group, 1) if scheme.offsets and not scheme.paired else None
                for total, product, record in zip(own, products, records):
                    value = product + total.get() if scheme.integer_subs else product.to(F32).fma(scale, total.get())
                    total.set(offset.fma(load(record + scheme.block + 4 + group * 4, F32), value) if offset else value)
            assembly()
    for block, own in zip(blocks, totals):
        results = [total.get().to(F32) * block.scale() if scheme.integer_subs else total.get() for total in own]
        yield from _with_paired_offsets(block, records, results) if scheme.paired else results


def _with_paired_offsets(block: Block, records: list[V], totals: list[V]) -> list[V]:
    isa, scheme = block.isa, block.scheme
    subs = [Var(const(0, I32, isa.strip)) for _ in records]
    for pair in loop(0, scheme.groups // 2):
        for sub, record in zip(subs, records):
            sub.add(isa.word_dots(block.factor(pair + 1, 1), load(record + scheme.block + 4 + pair * 4, I32)))
    return [sub.get().to(F32).fma(block.factor(0, 1), total) for sub, total in zip(subs, totals)]


def _float_products(
    isa: Isa, scheme: Scheme, encoding: Plain, blocks: list[V], records: list[V], on_quad: _OnQuad
) -> Iterator[V]:
    totals = [[const(-0.0, F32, isa.strip)] * len(records) for _ in blocks]
    for column in range(0, UNIT, 2 if scheme == PAIRS else 1):
        for block, own in zip(blocks, totals):
            if column % 4 == 0:
                on_quad(block, const(0), column // 4)
            if scheme == PAIRS:
                pairs = load(block + column * 2 * isa.strip, I32, isa.strip)
                own[:] = [isa.pair_dots(total, pairs, load(at + 2 * column, I32)) for at, total in zip(records, own)]
            else:
                weights = plain_column(isa, encoding, block, column)
                own[:] = [weights.fma(load(at + 4 * column, F32), total) for at, total in zip(records, own)]
        assembly()
    return itertools.chain(*totals)


def probes(isa: Isa, encoding: Encoding | Plain | None) -> int:
    """Prefetches of weights in each unit of a product: enough for a lone tile if it reads them packed."""
    if encoding is None:  # the fewer tiles there can be, the more each must do
        return 3 if min(isa.packed_tiles) > 1 else 5
    columns, size = block_shape(encoding)
    return -(-size * isa.strip * UNIT // (columns * LINE))


def product(
    weights: V, blocks: V, acts: V, stride: V, sums: V, scratch: V, upcoming: V, hop: V, next_tile: V, apart: V,
    *, isa: Isa, scheme: Scheme, encoding: Encoding | Plain | None, tokens: int, streams: int = 1, keep: bool = False,
) -> None:  # fmt: skip
    """Kernel: sums[token] += blocks times the token. The blocks are packed in `encoding`, or staged if it is `None`.

    It prefetches weights from `upcoming` in steps of `hop` bytes, and the activations `next_tile` bytes further on.
    With several `streams` it reads as many strips, `apart` bytes from each other, into sums[stream][token].
    With `keep` it leaves the blocks staged in `scratch`.
    """
    if keep and encoding and not scheme.group:
        stage_floats(weights, blocks // (block_shape(encoding)[0] // UNIT), scratch, isa=isa, encoding=encoding)
        weights, encoding = scratch, None
    block_bytes = block_shape(encoding)[1] * isa.strip if encoding else scheme.staged_bytes(isa)
    header_bytes = Layout(encoding).codes_at * isa.strip if isinstance(encoding, Encoding) else 0
    code_bytes = (block_bytes - header_bytes) * UNIT // scheme.block  # of a unit
    addresses, ahead = [sums + slot * 4 * isa.strip for slot in range(streams * tokens)], Var(upcoming)
    # The sums stay in registers where a block needs no others.
    hold = scheme.group and scheme.groups == 1 and len(addresses) <= isa.held
    held = [Var(floats(at, isa.strip)) for at in addresses if hold]
    # With so little arithmetic the loads run far ahead by themselves, and prefetches only get in their way.
    weight_probes = 0 if streams > 1 or (scheme == PAIRS and tokens <= 2) else probes(isa, None if keep else encoding)
    unit_bytes = -(-tokens * scheme.record_bytes * UNIT // scheme.block)

    def follow(at: V, lines: Iterable[int]) -> None:
        """Each of several streams must be prefetched line by line in order, or the hardware's prefetcher loses it."""
        for line in lines if streams > 1 else ():
            prefetch(at + (STREAM_LEAD + line))

    def opened(index: V, stream: int, block: V) -> Block:
        if not isinstance(encoding, Encoding):
            return StagedBlock(isa, scheme, block)
        if keep:
            return KeptBlock(isa, encoding, block, scratch + index * scheme.staged_bytes(isa))
        follow(block, range(0, header_bytes, LINE))
        return PackedBlock(isa, encoding, block, scratch + stream * scheme.factor_bytes(isa))

    for index in loop(0, blocks):
        starts = [weights + index * block_bytes + apart * stream for stream in range(streams)]
        first = acts + index * stride
        records = [first + token * scheme.record_bytes for token in range(tokens)]

        def on_quad(block: V, unit: V, quad: int, first: V = first) -> None:
            lines = (at for at in range(0, code_bytes, LINE) if at * QUADS // code_bytes == quad)
            follow(block + header_bytes + unit * code_bytes, lines)
            for _ in range(weight_probes)[quad::QUADS]:
                prefetch(ahead.get())
                ahead.add(hop)
            for at in range(0, unit_bytes if 2 * tokens >= isa.tile else 0, LINE)[quad::QUADS]:
                prefetch(first + next_tile + unit * unit_bytes + at)

        if scheme.group:
            products = _integer_products([opened(index, *each) for each in enumerate(starts)], records, on_quad)
        else:
            plain = encoding if isinstance(encoding, Plain) else Plain("float32")
            products = _float_products(isa, scheme, plain, starts, records, on_quad)
        for slot, value in enumerate(products):
            before = held[slot].get() if held else floats(addresses[slot], isa.strip)
            step = records[slot % tokens] + scheme.block
            after = value.fma(load(step, F32), before) if scheme.group else value + before
            if held:
                held[slot].set(after)
            else:
                store(addresses[slot], after)
    for at, total in zip(addresses, held):
        store(at, total.get())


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
