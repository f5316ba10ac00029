"""Rounding activations into the records that products read, as `Scheme` describes them."""

from __future__ import annotations

import functools

from ..columns import UNIT
from .blocks import counted
from .emit import F32, I8, I16, I32, LANES, LINE, V, added, const, floats, join, load, loop, size_of, store
from .functions import ROUNDER, ROUNDER_BITS, narrowed
from .isa import Isa
from .layout import Scheme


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
            if scheme.offsets:
                total = (added(codes).sum() * -1).to(I16 if scheme.paired else F32)
                store(record + scheme.block + 4 + group * size_of(total.kind), total)
                continue
            for run, part in enumerate(join(codes).split(scheme.run)):
                negated = _narrow_sum(part) * -1 if isa.narrow else added(part.split(LANES)).sum() * -1
                for digit, times in enumerate([center] if scheme.digits == 1 else [center & 15, center >> 4]):
                    store(start_address(record, scheme, group, run, digit), negated * times.to(negated.kind))


def _narrow_sum(values: V) -> V:
    """The two int16 that `Isa.dots` makes of these values, if all codes are 1."""
    while values.lanes > 4:
        values = added(values.split(values.lanes // 2))
    return (values.shuffle([0, 2]) + values.shuffle([1, 3])).to(I16)


def start_address(record: V, scheme: Scheme, group: V, run: int, digit: int) -> V:
    """The address of a record's sum, in a scheme with no offsets."""
    return record + (scheme.block + 4) + ((group * (scheme.group // scheme.run) + run) * scheme.digits + digit) * 4
