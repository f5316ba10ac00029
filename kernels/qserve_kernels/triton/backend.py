"""`TritonBackend`: the ops as kernel launches, and decode steps as CUDA graphs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
from torch import Tensor

from qserve_core import PackedWeight, QServeError, Rope

from ..ops import Attention, HostCall, Linear, Mlp, Norm, Routing
from ..runner import PAGE, Chunk, Draw, OverlappingRunner, Settings
from ..torch.arithmetic import turns
from ..torch.recording import Recorder, Value
from ..torch.sampling import sample_on_device
from .attention import PagedAttention
from .card import Card
from .epilogue import Output, output
from .experts import Experts
from .graphs import Graphs
from .hardware import COMPILED
from .linear import FeedForward, Projection, Store, look_up
from .rows import move_rows, store_norm
from .step import SHORT_CHUNK, Step, StepBuffer, describe

BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)  # tokens in the steps that become graphs


class TritonBackend(Recorder[Step], OverlappingRunner):
    name = "triton"

    def __init__(self, settings: Settings, card: Card | None = None) -> None:
        super().__init__(settings)
        self._on_gpu = settings.device.startswith("cuda")
        if settings.device == "cpu" and COMPILED:
            raise QServeError("the triton backend runs on a CPU only under TRITON_INTERPRET=1")
        if self._on_gpu and not COMPILED:
            raise QServeError(f"the triton backend cannot run on {settings.device} under TRITON_INTERPRET=1")
        self.arithmetic += ", with int16 inputs to quantized matrix-vector products"
        self._card = card or Card.find(settings.device)
        self._store = Store(self._card, settings.threads)
        self._turns: dict[Rope, Tensor] = {}
        self._capturable = True
        self._sampled = torch.empty(0)
        self._buckets: dict[int, tuple[StepBuffer, Callable[[], Tensor]]] = {}
        self._graphs = Graphs(settings.device, min(BUCKETS[-1], settings.max_outputs)) if self._on_gpu else None

    def embed(self, table: PackedWeight | HostCall, scale: float = 1.0) -> Value:
        if isinstance(table, HostCall):
            ids = self._record(Value(1, torch.int64), lambda step: step.ids.long())
            return self._call(table, [ids], scale)
        matrix, result = self._store.matrix([[table]]), Value(table.columns, self._dtype)

        def rows(step: Step) -> Tensor:
            return look_up(self._card, matrix, step.ids, self._output(result, len(step.ids), None, scale))

        return self._record(result, rows)

    def norm(self, x: Value, norm: Norm | None, into: Value | None = None, scale: float = 1.0) -> Value:
        stored, result = store_norm(norm, self._device, torch.float32), into or Value(x.columns, self._dtype)

        def normalize(step: Step, x: Tensor, base: Tensor | None) -> Tensor:
            return move_rows(self._card, x, self._output(result, len(x), base, scale), stored)

        return self._record(result, normalize, x, into)

    def linear(
        self, x: Value, parts: Sequence[Linear[PackedWeight]], norm: Norm | None = None, into: Value | None = None,
        scale: float = 1.0,
    ) -> Value:  # fmt: skip
        return self._layer(Projection(self._card, self._store.stacks([parts])), x, norm, into, scale)

    def mlp(
        self, x: Value, mlp: Mlp[PackedWeight], norm: Norm | None = None, into: Value | None = None, scale: float = 1.0
    ) -> Value:
        return self._layer(FeedForward(self._card, self._store, [mlp]), x, norm, into, scale)

    def experts(
        self, x: Value, logits: Value, experts: Sequence[Mlp[PackedWeight]], routing: Routing,
        into: Value | None = None, scale: float = 1.0,
    ) -> Value:  # fmt: skip
        mixture = Experts(self._card, self._store, experts, routing)
        result = into or Value(experts[0].down.weight.rows, self._dtype)

        def mix(step: Step, x: Tensor, logits: Tensor, base: Tensor | None) -> Tensor:
            return mixture(x, logits, self._output(result, len(x), base, scale))

        return self._record(result, mix, x, logits, into)

    def attention(self, qkv: Value, attention: Attention) -> Value:
        rope = attention.rope
        if rope and rope not in self._turns:
            self._turns[rope] = torch.cat(turns(rope, torch.arange(self.settings.context, device=self._device)), 1)
        layer = PagedAttention(self._card, attention, self.settings, self._turns[rope] if rope else None)
        return self._record(Value(attention.heads * attention.head_dim, self._dtype), layer, qkv)

    def outputs(self, x: Value) -> Value:
        result = Value(x.columns, self._dtype)

        def wanted(step: Step, x: Tensor) -> Tensor:
            return move_rows(self._card, x, self._output(result, len(step.outputs)), sources=step.outputs)

        return self._record(result, wanted, x)

    def call(self, call: HostCall, *inputs: Value) -> Value:
        self._widen(call, inputs)
        return self._call(call, inputs, 1.0)

    def finish(self, logits: Value, cap: float | None = None) -> None:
        super().finish(logits, cap)
        self._store.clear()
        if self._on_gpu:  # kernels read weights before they wait for earlier work
            torch.cuda.synchronize(self._device)

    def run(self, chunks: Sequence[Chunk]) -> None:
        self._run(chunks, None)

    def run_ahead(self, chunks: Sequence[Chunk]) -> None:
        self._run(chunks, self._sampled)

    @torch.inference_mode()
    def start_sampling(self, draws: Sequence[Draw], vocabulary: int) -> Callable[[], list[int]]:
        with self._current():
            self._sampled = sample_on_device(self._logits[:, :vocabulary], draws)
            tokens = self._sampled.to("cpu", non_blocking=True)  # into pinned memory of its own
            arrival = torch.cuda.current_stream().record_event() if self._on_gpu else None

        def wait() -> list[int]:
            if arrival is not None:
                arrival.synchronize()
            return tokens.tolist()

        return wait

    def close(self) -> None:
        super().close()
        self._buckets.clear()
        self._turns.clear()
        self._graphs = None

    @torch.no_grad()
    def _run(self, chunks: Sequence[Chunk], sampled: Tensor | None) -> None:
        lengths = [len(chunk.tokens) for chunk in chunks]
        bucket = next((size for size in BUCKETS if size >= sum(lengths)), None)
        with self._current():
            if bucket and self._capturable and max(lengths) <= SHORT_CHUNK:
                self._logits = self._run_padded(chunks, bucket, sampled)
            else:
                numbers, places = describe(chunks)
                buffer = StepBuffer(places, len(numbers) - places[-1].start, self._device)
                buffer.fill(numbers, sampled)
                self._logits = self._replay(buffer.step)

    def _run_padded(self, chunks: Sequence[Chunk], bucket: int, sampled: Tensor | None) -> Tensor:
        numbers, places = describe(chunks, bucket, min(bucket, self.settings.max_outputs))
        if bucket in self._buckets:
            buffer, replay = self._buckets[bucket]
            buffer.fill(numbers, sampled)
            return replay()
        buffer = StepBuffer(places, bucket * -(-self.settings.context // PAGE), self._device)
        buffer.fill(numbers, sampled)
        replay = partial(self._replay, buffer.step)
        logits = replay()  # this compiles and loads the kernels, which a capture cannot do
        self._buckets[bucket] = buffer, self._graphs.capture(replay, logits) if self._graphs else replay
        return logits

    def _current(self) -> AbstractContextManager[object]:
        """Triton launches on the thread's current device."""
        return torch.cuda.device(self._device) if self._on_gpu else nullcontext()

    def _output(self, result: Value, rows: int, base: Tensor | None = None, scale: float = 1.0) -> Output:
        if base is not None:
            return output(base, scale, "add")
        return output(self._card.empty(rows, result.columns, dtype=result.dtype), scale)

    def _layer(
        self, layer: Projection | FeedForward, x: Value, norm: Norm | None, into: Value | None, scale: float
    ) -> Value:
        # The matrix-vector kernel loads a norm's weights just as it does its inputs.
        stored, result = store_norm(norm, self._device, self._dtype), into or Value(layer.rows, self._dtype)

        def multiply(step: Step, x: Tensor, base: Tensor | None) -> Tensor:
            out = self._output(result, len(x), base, scale)
            layer(x, stored, out)
            return out.ptr

        return self._record(result, multiply, x, into)

    def _call(self, call: HostCall, inputs: Sequence[Value], scale: float) -> Value:
        self._capturable &= call.capturable
        result = Value(call.columns, self._dtype)

        def own_copy(step: Step, *tensors: Tensor) -> Tensor:  # later ops add to it in place
            values = self._host_call(call, tensors).contiguous()
            return move_rows(self._card, values, self._output(result, len(values), None, scale))

        return self._record(result, own_copy, *inputs)
