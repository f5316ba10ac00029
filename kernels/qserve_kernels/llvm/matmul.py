"""The outer kernels of a matrix product. They suit every encoding, and reach the inner ones through tables."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Generic, NamedTuple

from qserve_core import Activation

from .emit import F32, I32, I64, LINE, V, Var, call, const, fields, floats, load, loop, prefetch, store, when
from .functions import activate
from .isa import Isa
from .rowwise import NormFields, normalize, picked, write_scaled
from .scheduler import F

RUN_BYTES = 20480  # of unpacked weights, which stay in the first cache level while the tiles pass over them
STAGE_BYTES = 40960  # room for a run, or for one block of floats and its factors


class Job(NamedTuple, Generic[F]):
    """The activations of one or more segments. Tokens lie in tiles, as [tile][block][token]."""

    quantize: F
    inputs: F  # int32: the input of each stored column, or -1; 0 if they are consecutive
    first: F  # input, if they are consecutive
    columns: F
    blocks: F
    record_bytes: F
    center: F
    at: F  # bytes that the jobs before it take for each token


class SegmentFields(NamedTuple, Generic[F]):
    at: F  # in a strip
    block_bytes: F
    blocks: F
    run: F  # blocks that are unpacked at a time
    packed_tokens: F  # up to which the weights are not staged
    packed_hop: F  # bytes of weights for each prefetch of a lone tile
    staged_hop: F
    variants: F  # a `Variants`
    job: F


class Variants(NamedTuple, Generic[F]):
    """An encoding's product kernels. Each field is a table of them, for tiles of 1 to `isa.tile` tokens."""

    packed: F
    streaming: F
    keeping: F  # for the first of several tiles, which stages the weights for the others
    staged: F


class MatrixFields(NamedTuple, Generic[F]):
    data: F
    strip_bytes: F
    segments: F
    segment_count: F
    bias: F


class Activations(NamedTuple, Generic[F]):
    extent: F
    buffer: F
    token_bytes: F


class _Tiles(NamedTuple):
    """A job's records for the tokens of a step, which are spread evenly over as few tiles as hold them."""

    tokens: V
    tiles: V
    width: V  # tokens in each tile but the last
    records: V
    block_bytes: V
    tile_bytes: V


def tile_sizes(tokens: int, tile: int) -> list[int]:
    """The tiles that `_tiles` makes."""
    width = -(-tokens // -(-tokens // tile))
    return [min(width, tokens - first) for first in range(0, tokens, width)]


def _tiles(acts: Activations[V], job: Job[V], tile: int) -> _Tiles:
    tokens, first = load(acts.extent), load(acts.extent + 8)
    tiles = (tokens + (tile - 1)) // tile
    width, records = (tokens + tiles - 1) // tiles, acts.buffer + first * acts.token_bytes + tiles * tile * job.at
    return _Tiles(tokens, tiles, width, records, width * job.record_bytes, width * job.record_bytes * job.blocks)


class PrepareArguments(NamedTuple, Generic[F]):
    source: F
    stride: F
    picks: F  # the source row of each row, or 0
    columns: F
    norm: F
    acts: F
    jobs: F
    job_count: F


def prepare(arguments: V, token: V, scratch: V, *, isa: Isa) -> None:
    """Kernel: normalize a token's row, and quantize it for each job."""
    a = fields(PrepareArguments, arguments)
    acts = fields(Activations, a.acts)
    row, gathered = scratch + 64, scratch + 128 + (a.columns + 15) // 16 * 64
    store(row - 4, const(0, F32))  # what input -1 reads
    source = a.source + picked(a.picks, load(acts.extent + 8) + token) * a.stride
    normalize(source, a.columns, fields(NormFields, a.norm), lambda column, values: store(row + column * 4, values))
    for index in loop(0, a.job_count):
        job = fields(Job, a.jobs, index)
        for column in loop(0, (job.inputs > 0).where(job.columns * 4, 0), 32):
            for at in range(0, 32, 4):
                store(gathered + column + at, load(row + load(job.inputs + column + at, I32).to(I64) * 4, I32))
        t = _tiles(acts, job, isa.tile)
        records = t.records + token // t.width * t.tile_bytes + token % t.width * job.record_bytes
        values = (job.inputs > 0).where(gathered, row + job.first * 4)
        call(job.quantize, values, job.blocks, records, t.block_bytes, job.center)


def _variants(isa: Isa, segment: SegmentFields[V], tokens: V) -> Variants[V]:
    """The kernels for a tile of so many tokens."""
    return Variants._make(
        load(segment.variants + (tokens + (n * isa.tile - 1)) * 8) for n in range(len(Variants._fields))
    )


class _Slots(NamedTuple):
    """What is multiplied at a time: every token by one strip, or by several if there are few tokens."""

    tokens: V
    strips: V
    strip: V  # the first
    apart: V  # in strips

    def places(self) -> Iterator[tuple[V, V, V]]:
        """Each slot, with its token and its strip."""
        for stream in loop(0, self.strips):
            for token in loop(0, self.tokens):
                yield stream * self.tokens + token, token, self.strip + stream * self.apart


def _multiply_slots(
    isa: Isa, matrix: MatrixFields[V], slots: _Slots, acts: Activations[V], sums: V, scratch: V
) -> None:
    """sums[slot] = its strip's bias plus that strip's product with its token."""
    tokens, row_bytes = slots.tokens, 4 * isa.strip
    for slot, _, strip in slots.places():
        store(sums + slot * row_bytes, const(0, F32, isa.strip))
        with when(matrix.bias > 0):
            store(sums + slot * row_bytes, floats(matrix.bias + strip * row_bytes, isa.strip))
    for index in loop(0, matrix.segment_count):
        segment = fields(SegmentFields, matrix.segments, index)
        job, weights = fields(Job, segment.job), matrix.data + slots.strip * matrix.strip_bytes + segment.at
        t, lone = _tiles(acts, job, isa.tile), tokens <= segment.packed_tokens.min(isa.tile)
        with when(lone):
            kernels = _variants(isa, segment, tokens)
            product = slots.strips.eq(1).where(kernels.packed, kernels.streaming)
            call(
                product, weights, job.blocks, t.records, t.block_bytes, sums, scratch,
                weights + isa.ahead, segment.packed_hop, const(0), slots.apart * matrix.strip_bytes,
            )  # fmt: skip
        with when(lone.eq(0)):
            _multiply_runs(isa, segment, job.blocks // segment.blocks, weights, t, sums, scratch)


def _multiply_runs(isa: Isa, segment: SegmentFields[V], parts: V, weights: V, t: _Tiles, sums: V, scratch: V) -> None:
    """Pass every tile over one run of blocks at a time. A block of weights meets `parts` blocks of activations."""
    staged = t.tokens > segment.packed_tokens
    # The tiles share the work of prefetching as many bytes as the run has, further on in the stream.
    hop = staged.where(segment.staged_hop, segment.packed_hop) // t.tiles + 1
    for first in loop(0, segment.blocks, segment.run):
        count, run = (segment.blocks - first).min(segment.run), weights + first * segment.block_bytes
        upcoming, share = run + segment.run * segment.block_bytes, count * segment.block_bytes // t.tiles
        for tile in loop(0, t.tiles):
            kernels, ready = _variants(isa, segment, (t.tokens - tile * t.width).min(t.width)), staged & (tile > 0)
            product = ready.where(kernels.staged, staged.where(kernels.keeping, kernels.packed))
            acts = t.records + tile * t.tile_bytes + first * parts * t.block_bytes
            next_tile = (tile + 1 < t.tiles).where(t.tile_bytes, count * parts * t.block_bytes - tile * t.tile_bytes)
            call(
                product, ready.where(scratch, run), count * parts, acts, t.block_bytes,
                sums + tile * t.width * (4 * isa.strip), scratch, upcoming + tile * share, hop, next_tile, const(0),
            )  # fmt: skip


class MultiplyArguments(NamedTuple, Generic[F]):
    matrix: F
    gate: F  # a second matrix, if the kernel is `gated`
    rows: F
    strips_each: F  # in an item
    streaming_tokens: F  # up to which `isa.streams` strips are read side by side
    apart: F  # the strips between those
    acts: F
    out: F
    stride: F
    scale: F
    add: F


def multiply(arguments: V, item: V, scratch: V, *, isa: Isa, activation: Activation | None, gated: bool) -> None:
    """Kernel: some columns of out (+)= scale * product, where that may be activated or gated by another product."""
    a = fields(MultiplyArguments, arguments)
    tokens = load(fields(Activations, a.acts).extent)
    apart = (tokens <= a.streaming_tokens).where(a.apart, 0) if isa.streams > 1 else const(0)
    first = item * a.strips_each
    for strip in loop(first, (first + a.strips_each).min((a.rows + (isa.strip - 1)) // isa.strip)):
        # Among the strips that are read several at a time, every so many stands for a group.
        single = strip >= apart * isa.streams
        with when(single | (strip % isa.streams).eq(0)):
            strips = single.where(const(1), isa.streams)
            _multiply_and_write(
                isa, arguments, _Slots(tokens, strips, strip // strips, apart), scratch, activation, gated
            )


def _multiply_and_write(
    isa: Isa, arguments: V, slots: _Slots, scratch: V, activation: Activation | None, gated: bool
) -> None:
    a = fields(MultiplyArguments, arguments)
    acts, row_bytes = fields(Activations, a.acts), 4 * isa.strip
    out, sums = a.out + load(acts.extent + 8) * a.stride, scratch + STAGE_BYTES
    count = slots.tokens * slots.strips
    for _, token, strip in slots.places():  # another core may hold the lines that the results go to
        for at in range(0, row_bytes, LINE):
            prefetch(out + token * a.stride + strip * row_bytes + at, write=True)
    for which in loop(0, 1 + gated):
        matrix = fields(MatrixFields, load(arguments + which * 8))
        _multiply_slots(isa, matrix, slots, acts, sums + which * count * row_bytes, scratch)
    for slot, token, strip in slots.places():
        values = floats(sums + slot * row_bytes, isa.strip)
        if activation and gated:
            values *= activate(floats(sums + (count + slot) * row_bytes, isa.strip), activation)
        elif activation:
            values = activate(values, activation)
        write_scaled(out + token * a.stride, strip * isa.strip, values, a.rows, a.scale, a.add)


class LookupSegment(NamedTuple, Generic[F]):
    at: F  # in a strip
    blocks: F
    block_bytes: F
    block_columns: F
    stage_floats: F


class LookupArguments(NamedTuple, Generic[F]):
    data: F
    strip_bytes: F
    segments: F
    segment_count: F
    inputs: F  # as in a `Job`, for all stored columns
    ids: F
    ids_stride: F
    out: F
    stride: F
    scale: F


def look_up(arguments: V, token: V, scratch: V, *, isa: Isa) -> None:
    """Kernel: dequantize one row of a matrix, so that a tied embedding is stored once."""
    a = fields(LookupArguments, arguments)
    row, stored = load(a.ids + token * a.ids_stride), Var(const(0))
    for index in loop(0, a.segment_count):
        segment = fields(LookupSegment, a.segments, index)
        for block in loop(0, segment.blocks):
            weights = a.data + row // isa.strip * a.strip_bytes + segment.at + block * segment.block_bytes
            call(segment.stage_floats, weights, const(1), scratch)
            for column in loop(0, segment.block_columns):
                target = load(a.inputs + stored.get() * 4, I32).to(I64)
                with when(target >= 0):
                    value = load(scratch + (column * isa.strip + row % isa.strip) * 4, F32)
                    store(a.out + token * a.stride + target * 4, value * a.scale.as_float())
                stored.add(1)
