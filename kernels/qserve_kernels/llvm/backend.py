"""The ops of the CPU backend."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence

import numpy as np

from qserve_core import Array, Floats, PackedWeight

from ..ops import Attention, Backend, HostCall, Linear, Mlp, Norm, Routing
from ..runner import Chunk, Draw, Settings
from . import routing as routes
from . import rowwise, sampling
from .cache import Cache
from .isa import chosen_isa
from .linear import Feed, Multiplier, Product, norm_record
from .memory import Field
from .recording import Extent, Recording, Rows
from .scheduler import Pool, Stage, Task, program


class LlvmBackend(Backend[Rows]):
    name = "llvm"
    host_dtype = "float32"

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        isa, exact = chosen_isa(), settings.dtype == "float32"
        rounding = "never rounded" if exact else "rounded to int8 for quantized weights"
        rounding += " and to bfloat16 for bfloat16 ones" if isa.pair_dot and not exact else ""
        self.arithmetic = f"float32 activations, {rounding} ({isa.name}, {settings.threads} threads)"
        self._recording = Recording(isa, settings.threads)
        self._multiplier = Multiplier(self._recording, exact)
        self._cache = Cache(self._recording, settings)
        self._shapes: set[tuple[int, int]] = set()  # the counts of tokens and outputs whose kernels are ready
        self._closers: list[Callable[[], object]] = [self._multiplier.end_recording]

    def embed(self, table: PackedWeight | HostCall, scale: float = 1.0) -> Rows:
        cache = self._cache
        if isinstance(table, HostCall):
            rows = self._host_call(table, [cache.token_table[:, 0]], cache.tokens)
            return self.norm(rows, None, scale=scale)
        out = self._recording.rows(table.columns, cache.tokens)
        self._multiplier.look_up(table, cache.token_table, out, scale)
        return out

    def norm(self, x: Rows, norm: Norm | None, into: Rows | None = None, scale: float = 1.0) -> Rows:
        out = into or self._recording.rows(x.columns, x.extent)
        self._recording.stage(self._copy(x, out, norm, scale=scale, add=into is not None))
        return out

    def linear(
        self,
        x: Rows,
        parts: Sequence[Linear[PackedWeight]],
        norm: Norm | None = None,
        into: Rows | None = None,
        scale: float = 1.0,
    ) -> Rows:
        starts = np.cumsum([0, *(part.weight.rows for part in parts)]).tolist()
        out = into or self._recording.rows(starts[-1], x.extent)
        products = [Product(part, out, start, scale, into is not None) for part, start in zip(parts, starts)]
        self._multiplier.multiply(x, [Feed(products, x.extent)], norm)
        return out

    def mlp(
        self, x: Rows, mlp: Mlp[PackedWeight], norm: Norm | None = None, into: Rows | None = None, scale: float = 1.0
    ) -> Rows:
        hidden = self._recording.rows(mlp.up.weight.rows, x.extent)
        self._multiplier.multiply(x, [Feed([_activated(mlp, hidden)], x.extent)], norm)
        return self.linear(hidden, [mlp.down], None, into, scale)

    def experts(
        self, x: Rows, logits: Rows, experts: Sequence[Mlp[PackedWeight]], routing: Routing, into: Rows | None = None,
        scale: float = 1.0,
    ) -> Rows:  # fmt: skip
        recording, arena, tokens = self._recording, self._recording.arena, x.extent
        slots = recording.extent(tokens.capacity * routing.top_k + len(experts) * recording.isa.tile)
        extents = [Extent(numbers, slots.capacity, tokens) for numbers in arena.zeros((len(experts), 2), np.int64)]
        hidden = recording.rows(max(expert.up.weight.rows for expert in experts), slots)
        results = recording.rows(experts[0].down.weight.rows, slots)
        out, picks = into or recording.rows(results.columns, tokens), arena.zeros((slots.capacity,), np.int64)
        choices, weights = (arena.zeros((tokens.capacity, routing.top_k), kind) for kind in (np.int64, np.float32))
        arguments = routes.Routes[Field](
            tokens.numbers, routing.top_k, len(experts), choices, weights, extents[0].numbers, picks,
            logits.buffer, logits.stride, results.buffer, results.stride, results.columns,
            out.buffer, out.stride, float(scale), into is not None,
        )  # fmt: skip
        recording.need_scratch(len(experts))
        recording.stage(recording.task(routes.choose, arguments, tokens.numbers, scores=routing.scores))
        recording.stage(recording.task(routes.assign_slots, arguments, arena.records([[1]])))  # with no tokens too
        pairs = list(zip(experts, extents))
        self._multiplier.multiply(x, [Feed([_activated(mlp, hidden)], extent, picks) for mlp, extent in pairs])
        self._multiplier.multiply(hidden, [Feed([Product(mlp.down, results)], extent) for mlp, extent in pairs])
        recording.stage(recording.task(routes.combine, arguments, tokens.numbers))
        return out

    def attention(self, qkv: Rows, attention: Attention) -> Rows:
        queries, keys = (heads * attention.head_dim for heads in (attention.heads, attention.kv_heads))
        normed = [
            self._copy(part, part, norm, piece=columns if attention.norm_projection else attention.head_dim)
            for norm, start, columns in ((attention.q_norm, 0, queries), (attention.k_norm, queries, keys))
            if norm and (part := Rows(qkv.buffer[:, start:], columns, qkv.extent))
        ]
        if normed:
            self._recording.stage(*normed)
        out = self._recording.rows(queries, qkv.extent)
        self._cache.record(qkv, attention, out)
        return out

    def outputs(self, x: Rows) -> Rows:
        out = self._recording.rows(x.columns, self._cache.outputs)
        self._recording.stage(self._copy(x, out, picks=self._cache.output_rows))
        return out

    def call(self, call: HostCall, *inputs: Rows) -> Rows:
        return self._host_call(call, [x.buffer[:, : x.columns] for x in inputs], inputs[0].extent)

    def finish(self, logits: Rows, cap: float | None = None) -> None:
        recording, arena = self._recording, self._recording.arena
        if cap:
            capping = rowwise.CapArguments[Field](logits.buffer, logits.stride, logits.columns, float(cap))
            recording.stage(recording.task(rowwise.cap_row, capping, logits.extent.numbers))
        recording.end_program()
        self._multiplier.end_recording()
        self._cache.allocate()
        self._logits = logits.buffer[:, : logits.columns]

        self._request = arena.zeros((16 + len(self._logits) * sampling.DRAW.size,))
        self._sampled = arena.zeros((len(self._logits),), np.int64)
        arguments = sampling.SampleArguments[Field](logits.buffer, logits.stride, self._request, self._sampled)
        self._sampler = program(arena, [Stage([recording.task(sampling.sample, arguments, self._request)])])
        recording.need_scratch(4 * (logits.columns + sampling.WIDTH))
        self._pool = Pool(recording.isa, arena, self.settings.threads, recording.scratch_bytes, recording.most_tasks)
        self._closers.append(weakref.finalize(self, self._pool.close))

    def run(self, chunks: Sequence[Chunk]) -> None:
        shape = self._cache.describe(chunks)
        if shape not in self._shapes:
            self._multiplier.compile_for({self._cache.tokens: shape[0], self._cache.outputs: shape[1]})
            self._shapes.add(shape)
        for piece in self._recording.pieces:
            if isinstance(piece, int):
                self._pool.run(piece)
            else:
                piece()

    def logits(self, row: int) -> Floats:
        values: Floats = self._logits[row]
        return values

    def set_logits(self, row: int, values: Floats) -> None:
        self._logits[row] = values

    def sample(self, draws: Sequence[Draw], vocabulary: int) -> list[int]:
        request = sampling.pack_request(draws, min(vocabulary, self._logits.shape[1]))
        self._request.data[: len(request)] = request
        self._pool.run(self._sampler)
        tokens: list[int] = self._sampled[: len(draws)].tolist()
        return tokens

    def close(self) -> None:
        for closer in self._closers:
            closer()
        # The weights and the cache go back to the system now, however long the caller keeps this object.
        self.__dict__ = {"settings": self.settings, "arithmetic": self.arithmetic, "_closers": []}

    def _copy(
        self, x: Rows, out: Rows, norm: Norm | None = None, *, scale: float = 1.0, add: bool = False,
        picks: Array | None = None, piece: int | None = None,
    ) -> Task[Field]:  # fmt: skip
        piece = piece or x.columns
        arguments = rowwise.CopyArguments[Field](
            x.buffer, x.stride, picks, out.buffer, out.stride, piece, x.columns // piece,
            norm_record(self._recording, norm), float(scale), add,
        )  # fmt: skip
        return self._recording.task(rowwise.copy_row, arguments, out.extent.numbers)

    def _host_call(self, call: HostCall, inputs: list[Array], extent: Extent) -> Rows:
        import torch

        out = self._recording.rows(call.columns, extent)
        result, numbers = out.buffer[:, : call.columns], extent.numbers

        def run() -> None:
            count = int(numbers[0])
            tensors = [torch.from_numpy(array[:count].copy()) for array in inputs]
            result[:count] = call.checked(*tensors).detach().float().numpy()

        self._recording.host_call(run)
        return out


def _activated(mlp: Mlp[PackedWeight], hidden: Rows) -> Product:
    return Product(mlp.up, hidden, activation=mlp.activation, gate=mlp.gate)
