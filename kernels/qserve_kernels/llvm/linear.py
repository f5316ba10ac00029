"""Recording matrix products: their weights, their activations and their tasks."""

from __future__ import annotations

import functools
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from qserve_core import Activation, Array, Encoding, PackedWeight, Plain

from ..columns import UNIT
from ..ops import Linear, Norm
from . import matmul, products, rounding
from .compiler import compiled
from .layout import FLOATS, PAIRS, Layout, Scheme, block_shape
from .matmul import Activations, Job, LookupArguments, LookupSegment, MatrixFields, SegmentFields, Variants
from .memory import Field
from .packing import Matrix, StripSegment, pack_matrix
from .recording import Extent, Recording, Rows
from .rowwise import NormFields
from .scheduler import Task

ITEM_BYTES = 32768  # of weights in one work item
ITEMS_PER_THREAD = 8  # at least, where the matrix has that many strips
STREAMING_TOKENS = 2  # more are bound by arithmetic, and gain nothing from several streams of weights


class Product(NamedTuple):
    """out[:, column:] (+)= scale * activation(gate) * part, where the activation and the gate are optional."""

    part: Linear[PackedWeight]
    out: Rows
    column: int = 0
    scale: float = 1.0
    add: bool = False
    activation: Activation | None = None
    gate: Linear[PackedWeight] | None = None


class Feed(NamedTuple):
    """Products of the same rows of an input. `picks` gives the row of the input for each row of `extent`."""

    products: Sequence[Product]
    extent: Extent
    picks: Array | None = None


def norm_record(recording: Recording, norm: Norm | None) -> Array:
    arena = recording.arena
    if norm is None:
        return arena.records([NormFields(None, 0, False)])
    return arena.records([NormFields[Field](arena.copy(norm.weight), float(norm.epsilon), norm.centered)])


class Multiplier:
    """Records products. An `exact` one never rounds activations."""

    def __init__(self, recording: Recording, exact: bool) -> None:
        self._recording, self._isa, self._arena = recording, recording.isa, recording.arena
        self._threads, self._exact = recording.threads, exact
        self._packers = ThreadPoolExecutor(recording.threads)
        self._matrices: WeakKeyDictionary[PackedWeight, Matrix] = WeakKeyDictionary()
        self._variants: dict[Encoding | Plain, Array] = {}
        self._uses: set[tuple[Extent, bool, Encoding | Plain]] = set()  # the rows, whether routed, and the weights
        self._streaming_tokens: Counter[Encoding | Plain] = Counter()  # the most that any product needs
        self._ready: set[tuple[Encoding | Plain, int]] = set()
        self._acts: dict[int, Array] = {}

    def end_recording(self) -> None:
        self._packers.shutdown(cancel_futures=True)

    def look_up(self, table: PackedWeight, ids: Array, out: Rows, scale: float) -> None:
        matrix, isa = self._matrix(table), self._isa
        segments = []
        for encoding, columns, at in matrix.segments:
            block, size = block_shape(encoding)
            stage = compiled(isa, products.stage_floats, encoding=encoding)
            segments.append(LookupSegment(at, columns // block, size * isa.strip, block, stage))
        inputs = self._arena.copy(np.arange(matrix.columns) if matrix.inputs is None else matrix.inputs, np.int32)
        arguments = LookupArguments[Field](
            matrix.data, matrix.data.strides[0], self._arena.records(segments), len(segments), inputs,
            ids, ids.strides[0], out.buffer, out.stride, float(scale),
        )  # fmt: skip
        self._recording.need_scratch(matmul.STAGE_BYTES)
        self._recording.stage(self._recording.task(matmul.look_up, arguments, out.extent.numbers))

    def multiply(self, x: Rows, feeds: Sequence[Feed], norm: Norm | None = None) -> None:
        """Record two stages: one that quantizes `x` for all feeds, and one with all their products."""
        recording, arena = self._recording, self._arena
        plans = [_Jobs(self._recording) for _ in feeds]
        matrices = [
            [[self._describe(part, jobs, feed.extent) for part in (p.part, p.gate) if part] for p in feed.products]
            for feed, jobs in zip(feeds, plans)
        ]
        token_bytes, capacity = max(jobs.token_bytes for jobs in plans), feeds[0].extent.capacity
        buffer = self._acts_buffer((capacity + self._isa.tile) * token_bytes)
        recording.need_scratch(4 * (x.columns + max(jobs.widest for jobs in plans)) + 256)
        recording.need_scratch(
            matmul.STAGE_BYTES + 8 * (capacity + STREAMING_TOKENS * self._isa.streams) * self._isa.strip
        )

        preparing, multiplying, norm_fields = [], [], norm_record(recording, norm)
        for feed, jobs, described in zip(feeds, plans, matrices):
            acts = arena.records([Activations[Field](feed.extent.numbers, buffer, token_bytes)])
            arguments = matmul.PrepareArguments[Field](
                x.buffer, x.stride, feed.picks, x.columns, norm_fields, acts, jobs.records(), len(jobs.jobs)
            )
            preparing.append(recording.task(matmul.prepare, arguments, feed.extent.numbers))
            multiplying += [
                self._task(product, own, acts, feed.extent) for product, own in zip(feed.products, described)
            ]
        recording.stage(*preparing)
        routed = feeds[0].extent.within is not None  # then nobody knows beforehand which weights are needed
        recording.stage(*multiplying, weights=[] if routed else self._first_reads(feeds[0].products))

    def compile_for(self, counts: Mapping[Extent, int]) -> None:
        """Fill the tables with the kernels that a step with these counts of rows can reach."""
        for extent, routed, encoding in self._uses:
            for tokens in range(counts[extent], 0, -1)[: None if routed else 1]:
                if (encoding, tokens) not in self._ready:
                    self._compile(encoding, tokens)
                    self._ready.add((encoding, tokens))

    def _compile(self, encoding: Encoding | Plain, tokens: int) -> None:
        isa, tables = self._isa, Variants(*self._variants[encoding])
        product = functools.partial(compiled, isa, products.product, scheme=self._scheme(encoding))
        sizes = matmul.tile_sizes(tokens, isa.tile)
        if tokens <= self._packed_tokens(encoding):
            for size in set(sizes):
                tables.packed[size - 1] = product(encoding=encoding, tokens=size)
            if tokens <= self._streaming_tokens[encoding]:
                tables.streaming[tokens - 1] = product(encoding=encoding, tokens=tokens, streams=isa.streams)
            return
        tables.keeping[sizes[0] - 1] = product(encoding=encoding, tokens=sizes[0], keep=True)
        for size in set(sizes[1:]):
            tables.staged[size - 1] = product(encoding=None, tokens=size)

    def _strips_each(self, product: Product) -> int:
        data = self._matrix(product.part.weight).data
        nbytes: int = data.strides[0] * (2 if product.gate else 1)
        return max(1, min(ITEM_BYTES // nbytes, len(data) // (ITEMS_PER_THREAD * self._threads)))

    def _streaming(self, product: Product) -> tuple[int, int]:
        """Up to how many tokens a product reads several strips side by side, and how many strips apart."""
        matrices = [self._matrix(part.weight) for part in (product.part, product.gate) if part]
        encodings = {segment.encoding for matrix in matrices for segment in matrix.segments}
        # At a multiple of a large power of two, the streams would compete for the same banks of memory.
        apart = len(matrices[0].data) // self._isa.streams - 1 | 1
        if self._isa.streams == 1 or apart < self._threads or not all(map(self._packed_tokens, encodings)):
            return 0, 0
        tokens = STREAMING_TOKENS if len(encodings) == 1 else 1  # each kernel of this kind is slow to compile
        for encoding in encodings:
            self._streaming_tokens[encoding] = max(tokens, self._streaming_tokens[encoding])
        return tokens, apart

    def _first_reads(self, products: Sequence[Product]) -> list[list[Array]]:
        """For each thread, the strips at which its first work item starts to read, if there is a lone token."""
        items = [
            (product, strip)
            for product in products
            for strip in range(0, len(self._matrix(product.part.weight).data), self._strips_each(product))
        ]
        return [self._starts(*items[len(items) * thread // self._threads]) for thread in range(self._threads)]

    def _starts(self, product: Product, strip: int) -> list[Array]:
        streams, (_, apart) = self._isa.streams, self._streaming(product)
        group = range(strip // streams, streams * apart, apart) if strip < streams * apart else [strip] * streams
        parts = product.part, product.gate or product.part
        return [self._matrix(part.weight).data[each] for part in parts for each in group]

    def _task(self, product: Product, matrices: list[Array], acts: Array, extent: Extent) -> Task[Field]:
        strips, each = len(self._matrix(product.part.weight).data), self._strips_each(product)
        arguments = matmul.MultiplyArguments[Field](
            matrices[0], matrices[-1], product.part.weight.rows, each, *self._streaming(product), acts,
            product.out.buffer[:, product.column :], product.out.stride, float(product.scale), product.add,
        )  # fmt: skip
        return self._recording.task(
            matmul.multiply, arguments, extent.numbers, 0, -(-strips // each),
            activation=product.activation, gated=product.gate is not None,
        )  # fmt: skip

    def _describe(self, part: Linear[PackedWeight], jobs: _Jobs, extent: Extent) -> Array:
        matrix, arena, isa = self._matrix(part.weight), self._arena, self._isa
        inputs = np.arange(matrix.columns) if matrix.inputs is None else matrix.inputs
        segments, first = [], 0
        for segment in matrix.segments:
            encoding, scheme = segment.encoding, self._scheme(segment.encoding)
            if encoding not in self._variants:
                self._variants[encoding] = arena.zeros((len(Variants._fields), isa.tile), np.int64)
            self._uses.add((extent.within or extent, extent.within is not None, encoding))
            segments.append(self._segment(segment, jobs.job(inputs[first : first + segment.columns], scheme, encoding)))
            first += segment.columns
        bias = None if part.bias is None else arena.copy(part.bias)
        fields = MatrixFields[Field](matrix.data, matrix.data.strides[0], arena.records(segments), len(segments), bias)
        return arena.records([fields])

    def _segment(self, segment: StripSegment, job: Array) -> SegmentFields[Field]:
        encoding, scheme = segment.encoding, self._scheme(segment.encoding)
        columns, size = block_shape(encoding)
        run = max(1, matmul.RUN_BYTES // (scheme.staged_bytes(self._isa) * columns // scheme.block))
        block_bytes = size * self._isa.strip
        packed_hop, staged_hop = (
            -(-block_bytes * UNIT // (columns * products.probes(self._isa, source))) for source in (encoding, None)
        )
        return SegmentFields(
            segment.at, block_bytes, segment.columns // columns, run, self._packed_tokens(encoding),
            packed_hop, staged_hop, self._variants[encoding], job,
        )  # fmt: skip

    def _scheme(self, encoding: Encoding | Plain) -> Scheme:
        if self._exact:
            return FLOATS
        if isinstance(encoding, Encoding):
            return Layout(encoding).scheme(self._isa)
        return PAIRS if encoding.dtype == "bfloat16" and self._isa.pair_dot else FLOATS

    def _packed_tokens(self, encoding: Encoding | Plain) -> int:
        """Up to how many tokens a product reads the weights as they are, without staging them."""
        if self._exact and isinstance(encoding, Encoding):
            return 0
        if self._scheme(encoding) == PAIRS:
            return sys.maxsize
        two_level, one_level, plain = self._isa.packed_tiles
        return self._isa.tile * (plain if isinstance(encoding, Plain) else two_level if encoding.block else one_level)

    def _matrix(self, weight: PackedWeight) -> Matrix:
        if weight not in self._matrices:
            self._matrices[weight] = pack_matrix(weight, self._isa, self._arena, self._packers)
        return self._matrices[weight]

    def _acts_buffer(self, nbytes: int) -> Array:
        """Activations live for one stage, so products of a like size share a buffer."""
        size = 1 << nbytes.bit_length()
        if size not in self._acts:
            self._acts[size] = self._arena.zeros((size,))
        return self._acts[size]


class _Jobs:
    """The distinct ways in which one input is quantized."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self.jobs: dict[tuple[bytes, Scheme, int], Array] = {}
        self.token_bytes = self.widest = 0

    def job(self, inputs: Array, scheme: Scheme, encoding: Encoding | Plain) -> Array:
        center = Layout(encoding).center if isinstance(encoding, Encoding) and scheme.group else 0
        key = inputs.tobytes(), scheme, center
        if key not in self.jobs:
            arena, blocks = self._recording.arena, len(inputs) // scheme.block
            consecutive = inputs[0] >= 0 and (np.diff(inputs) == 1).all()
            job = Job[Field](
                compiled(self._recording.isa, rounding.quantize, scheme=scheme),
                None if consecutive else arena.copy(inputs, np.int32),
                int(inputs[0]), len(inputs), blocks, scheme.record_bytes, center, self.token_bytes,
            )  # fmt: skip
            self.jobs[key] = arena.records([job])
            self.token_bytes += blocks * scheme.record_bytes
            self.widest = max(self.widest, len(inputs))
        return self.jobs[key]

    def records(self) -> Array:
        return self._recording.arena.copy(np.vstack(list(self.jobs.values())), np.int64)
