"""The outer kernels of a matrix product. They suit every encoding, and reach the inner ones through tables."""

from __future__ import annotations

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
    variants: F  # kernels: the one that unpacks, packed products for 1 to `tile` tokens, and as many staged ones
    job: F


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


def _job_records(acts: Activations[V], job: Job[V], tile: int) -> tuple[V, V]:
    """The address of a job's records, and the bytes from one block to the next."""
    tokens, first = load(acts.extent), load(acts.extent + 8)
    whole_tiles = (tokens + (tile - 1)) // tile * tile
    return acts.buffer + first * acts.token_bytes + whole_tiles * job.at, tokens.min(tile) * job.record_bytes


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
        records, stride = _job_records(acts, job, isa.tile)
        records += (token // isa.tile * isa.tile * job.blocks + token % isa.tile) * job.record_bytes
        call(
            job.quantize, (job.inputs > 0).where(gathered, row + job.first * 4), job.blocks, records, stride, job.center
        )


def _multiply_strip(isa: Isa, matrix: MatrixFields[V], strip: V, acts: Activations[V], sums: V, scratch: V) -> None:
    """sums[token] = the strip's bias plus its product with the token."""
    tokens, row_bytes = load(acts.extent), 4 * isa.strip
    bias = Var(const(0, F32, isa.strip))
    with when(matrix.bias > 0):
        bias.set(floats(matrix.bias + strip * row_bytes, isa.strip))
    for token in loop(0, tokens):
        store(sums + token * row_bytes, bias.get())
    for index in loop(0, matrix.segment_count):
        segment = fields(SegmentFields, matrix.segments, index)
        job, weights = fields(Job, segment.job), matrix.data + strip * matrix.strip_bytes + segment.at
        records, stride = _job_records(acts, job, isa.tile)
        lone = tokens <= segment.packed_tokens.min(isa.tile)
        with when(lone):
            product = load(segment.variants + tokens * 8)
            call(product, weights, job.blocks, records, stride, sums, scratch, weights + isa.ahead, segment.packed_hop, const(0))
        with when(lone.eq(0)):
            _multiply_runs(isa, segment, job, weights, tokens, records, stride, sums, scratch)


def _multiply_runs(
    isa: Isa, segment: SegmentFields[V], job: Job[V], weights: V, tokens: V, records: V, stride: V, sums: V, scratch: V
) -> None:
    """Pass every tile over one run of blocks at a time, which is unpacked first if there are many tiles."""
    blocks, tiles, staged = segment.blocks, (tokens + (isa.tile - 1)) // isa.tile, tokens > segment.packed_tokens
    parts, tile_bytes = job.blocks // blocks, isa.tile * job.blocks * job.record_bytes
    # The tiles share the work of prefetching as many bytes as the run has, further on in the stream.
    hop = staged.where(segment.staged_hop, segment.packed_hop) // tiles + 1
    for first in loop(0, blocks, segment.run):
        count, run = (blocks - first).min(segment.run), weights + first * segment.block_bytes
        with when(staged):
            call(load(segment.variants), run, count, scratch)
        upcoming, share = run + segment.run * segment.block_bytes, count * segment.block_bytes // tiles
        for tile in loop(0, tiles):
            product = load(segment.variants + ((tokens - tile * isa.tile).min(isa.tile) + staged.where(const(isa.tile), 0)) * 8)
            next_tile = (tile + 1 < tiles).where(tile_bytes, count * parts * stride - tile * tile_bytes)
            call(
                product, staged.where(scratch, run), count * parts, records + tile * tile_bytes + first * parts * stride,
                stride, sums + tile * (4 * isa.strip * isa.tile), scratch, upcoming + tile * share, hop, next_tile,
            )  # fmt: skip


class MultiplyArguments(NamedTuple, Generic[F]):
    matrix: F
    gate: F  # a second matrix, if the kernel is `gated`
    rows: F
    strips_each: F  # in an item
    acts: F
    out: F
    stride: F
    scale: F
    add: F


def multiply(arguments: V, item: V, scratch: V, *, isa: Isa, activation: Activation | None, gated: bool) -> None:
    """Kernel: some columns of out (+)= scale * product, where that may be activated or gated by another product."""
    a = fields(MultiplyArguments, arguments)
    acts, row_bytes = fields(Activations, a.acts), 4 * isa.strip
    tokens, out = load(acts.extent), a.out + load(acts.extent + 8) * a.stride
    sums, first = scratch + STAGE_BYTES, item * a.strips_each
    for strip in loop(first, (first + a.strips_each).min((a.rows + (isa.strip - 1)) // isa.strip)):
        for token in loop(0, tokens):  # another core may hold the lines that the results go to
            for at in range(0, row_bytes, LINE):
                prefetch(out + token * a.stride + strip * row_bytes + at, write=True)
        for which in loop(0, 1 + gated):
            matrix = fields(MatrixFields, load(arguments + which * 8))
            _multiply_strip(isa, matrix, strip, acts, sums + which * tokens * row_bytes, scratch)
        for token in loop(0, tokens):
            values = floats(sums + token * row_bytes, isa.strip)
            if activation and gated:
                values *= activate(floats(sums + (tokens + token) * row_bytes, isa.strip), activation)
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
