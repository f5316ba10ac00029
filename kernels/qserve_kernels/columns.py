"""Rearranging the stored columns of a packed weight: into the shapes that kernels take, and into shards."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from qserve_core import Array, Encoding, Indices, PackedWeight, Plain, Segment, Slab

UNIT = 32  # every regular segment is a multiple of this many columns
BLOCK = 256  # the one block size of regular two-level scales
GROUPS = (128, 64, 32, 16)
_GROUP_COST_BITS = 40  # a scale, an offset and the time to apply them


def regular(weight: PackedWeight) -> PackedWeight:
    """The same weight in the shapes that kernels take, padded with dead columns where it must be.

    Every segment then has consecutive groups of one of the sizes in GROUPS, and a multiple of UNIT columns that is
    whole groups too. Two-level scales come in whole blocks of BLOCK columns, with groups of 16 or 32.
    """
    return _keep_columns(weight, _inputs(weight), weight.columns)


def take_columns(weight: PackedWeight, start: int, stop: int) -> PackedWeight:
    """The regular weight that multiplies inputs `start` to `stop` alone."""
    inputs = _inputs(weight)
    return _keep_columns(weight, np.where((start <= inputs) & (inputs < stop), inputs - start, -1), stop - start)


def without_permutation(weight: PackedWeight) -> tuple[PackedWeight, Indices]:
    """A regular weight that takes its inputs in stored order, and the original input that each of them is."""
    weight = regular(weight)
    inputs = _inputs(weight)
    live = inputs >= 0
    return PackedWeight(weight.rows, weight.segments, np.where(live, live.cumsum() - 1, -1), weight.columns), inputs[
        live
    ]


def clean_cuts(weight: PackedWeight, blocks: bool) -> Indices:
    """For a result of `without_permutation`: the numbers of inputs after which a group ends, or a whole block."""
    edges, at = [0], 0
    for segment in weight.segments:
        encoding = segment.encoding
        step = UNIT if isinstance(encoding, Plain) else max(UNIT, encoding.group, encoding.block * blocks)
        edges += range(at + step, at + segment.columns + 1, step)
        at += segment.columns
    return np.searchsorted(np.flatnonzero(_inputs(weight) >= 0), edges)


def stored_bytes(weight: PackedWeight) -> int:
    """About how much memory a backend needs for the weight."""

    def bits(encoding: Encoding | Plain) -> float:
        if isinstance(encoding, Plain):
            return np.dtype(encoding.dtype).itemsize * 8
        scale = np.dtype(encoding.scale_dtype).itemsize * 8
        fields = 2 if encoding.offset == "min" else 1
        if encoding.block:
            return encoding.bits + fields * (scale / encoding.block + encoding.sub_bits / encoding.group)
        return encoding.bits + (fields * scale + 8 * (encoding.offset == "zero")) / encoding.group

    return int(weight.rows * sum(s.columns * bits(s.encoding) for s in regular(weight).segments) / 8)


def _inputs(weight: PackedWeight) -> Indices:
    return np.arange(weight.columns) if weight.inputs is None else weight.inputs


def _keep_columns(weight: PackedWeight, inputs: Indices, columns: int) -> PackedWeight:
    """A regular weight of the stored columns whose entry in `inputs` is not -1."""
    segments, orders, at = [], [], 0
    for segment in weight.segments:
        own, at = inputs[at : at + segment.columns], at + segment.columns
        live = np.flatnonzero(own >= 0)
        if len(live):
            kept, order = _aligned_run(segment, live) or _regroup(segment, live)
            segments.append(kept)
            orders.append(np.where(order >= 0, own[order], -1))
    return PackedWeight(weight.rows, segments, np.concatenate(orders), columns)


def _aligned_run(segment: Segment, live: Indices) -> tuple[Segment, Indices] | None:
    """The segment cut by slicing, if it is regular already and whole blocks hold little but the live columns."""
    encoding, step = segment.encoding, UNIT
    if isinstance(encoding, Encoding):
        in_runs = np.array_equal(segment.group_of_columns(), np.arange(segment.columns) // encoding.group)
        sizes = GROUPS[2:] if encoding.block else GROUPS
        if not in_runs or encoding.group not in sizes or encoding.block not in (0, BLOCK):
            return None
        step = max(UNIT, encoding.block, encoding.group)
    start, stop = int(live[0]) // step * step, -(-(int(live[-1]) + 1) // step) * step
    if stop > segment.columns or stop - start > 1.25 * len(live):
        return None

    def cut(array: Array) -> Array:
        return array[:, start * array.shape[1] // segment.columns : stop * array.shape[1] // segment.columns]

    def read(rows: Indices) -> Slab:
        codes, *fields = segment.slab(rows)
        return Slab(cut(codes), *(None if field is None else cut(field) for field in fields))

    if stop - start == segment.columns:
        return replace(segment, groups=None), np.arange(stop)
    return None if segment.columns % step else (Segment(encoding, stop - start, read), np.arange(start, stop))


def _regroup(segment: Segment, live: Indices) -> tuple[Segment, Indices]:
    """The live columns sorted by group, with each group cut into pieces of the cheapest regular size."""
    encoding = segment.encoding
    if isinstance(encoding, Plain):
        padded = np.pad(live, (0, -len(live) % UNIT), constant_values=-1)
        return Segment(encoding, len(padded), lambda rows: Slab(segment.slab(rows).codes[:, padded])), padded

    groups = segment.group_of_columns()[live]
    sorting = np.argsort(groups, kind="stable")
    used, firsts, counts = np.unique(groups[sorting], return_index=True, return_counts=True)
    size = min(GROUPS, key=lambda size: (-(-counts // size)).sum() * (size * encoding.bits + _GROUP_COST_BITS))
    pieces = -(-counts // size)
    pieces[-1] += pieces.sum() * size % UNIT // size
    order = np.full(pieces.sum() * size, -1)
    order[np.arange(len(live)) + np.repeat((pieces.cumsum() - pieces) * size - firsts, counts)] = live[sorting]
    sources = np.repeat(used, pieces)
    unmoved = np.array_equal(order, np.arange(segment.columns))

    def read(rows: Indices) -> Slab:
        slab = segment.slab(rows)
        scales, offsets = slab.group_factors(encoding) if encoding.block else slab[1:3]
        assert scales is not None
        codes = slab.codes if unmoved else slab.codes[:, order]
        return Slab(codes, scales[:, sources], None if offsets is None else offsets[:, sources])

    # A product of two levels is exact in float32 alone.
    flat = replace(encoding, group=size, block=0, scale_dtype="float32" if encoding.block else encoding.scale_dtype)
    return Segment(flat, len(order), read), order
