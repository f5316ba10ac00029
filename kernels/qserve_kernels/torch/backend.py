"""`TorchBackend`: each op computes in float32, and rounds its result to the activation dtype."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from qserve_core import PackedWeight

from ..ops import Attention, HostCall, Linear, Mlp, Norm, Routing
from ..runner import Chunk, Settings
from . import arithmetic
from .arithmetic import Layer, normalizer
from .attention import PagedAttention
from .recording import Recorder, Value
from .weights import StoredWeight


class TorchBackend(Recorder[Sequence[Chunk]]):
    name = "torch"

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._stored: dict[PackedWeight, StoredWeight] = {}

    def embed(self, table: PackedWeight | HostCall, scale: float = 1.0) -> Value:
        lookup = (lambda ids: self._host_call(table, [ids])) if isinstance(table, HostCall) else self._lookup(table)

        def rows(chunks: Sequence[Chunk]) -> Tensor:
            return lookup(self._indices([token for chunk in chunks for token in chunk.tokens]))

        return self._op(rows, [], table.columns, None, scale)

    def norm(self, x: Value, norm: Norm | None, into: Value | None = None, scale: float = 1.0) -> Value:
        return self._layer(lambda x: x, x, x.columns, norm, into, scale)

    def linear(
        self, x: Value, parts: Sequence[Linear[PackedWeight]], norm: Norm | None = None, into: Value | None = None,
        scale: float = 1.0,
    ) -> Value:  # fmt: skip
        layer = arithmetic.linear(parts, self._multiplier, self._device)
        return self._layer(layer, x, sum(part.weight.rows for part in parts), norm, into, scale)

    def mlp(
        self, x: Value, mlp: Mlp[PackedWeight], norm: Norm | None = None, into: Value | None = None, scale: float = 1.0
    ) -> Value:
        layer = arithmetic.mlp(mlp, self._multiplier, self._device)
        return self._layer(layer, x, mlp.down.weight.rows, norm, into, scale)

    def experts(
        self, x: Value, logits: Value, experts: Sequence[Mlp[PackedWeight]], routing: Routing,
        into: Value | None = None, scale: float = 1.0,
    ) -> Value:  # fmt: skip
        layers = [arithmetic.mlp(expert, self._multiplier, self._device) for expert in experts]
        columns = experts[0].down.weight.rows

        def mix(chunks: Sequence[Chunk], x: Tensor, logits: Tensor) -> Tensor:
            return arithmetic.mix_experts(x, logits, layers, routing, columns)

        return self._op(mix, [x, logits], columns, into, scale)

    def attention(self, qkv: Value, attention: Attention) -> Value:
        return self._op(PagedAttention(attention, self.settings), [qkv], attention.heads * attention.head_dim)

    def outputs(self, x: Value) -> Value:
        def wanted(chunks: Sequence[Chunk], x: Tensor) -> Tensor:
            ends = accumulate(len(chunk.tokens) for chunk in chunks)
            return x[
                self._indices([row for chunk, end in zip(chunks, ends) for row in range(end - chunk.outputs, end)])
            ]

        return self._op(wanted, [x], x.columns)

    def call(self, call: HostCall, *inputs: Value) -> Value:
        self._widen(call, inputs)
        return self._op(lambda chunks, *tensors: self._host_call(call, tensors), inputs, call.columns)

    def finish(self, logits: Value, cap: float | None = None) -> None:
        super().finish(logits, cap)
        self._stored.clear()

    @torch.inference_mode()
    def run(self, chunks: Sequence[Chunk]) -> None:
        self._logits = self._replay(chunks)

    def _op(
        self, function: Callable[..., Tensor], inputs: Sequence[Value], columns: int, into: Value | None = None,
        scale: float = 1.0,
    ) -> Value:  # fmt: skip
        output = into or Value(columns, self._dtype)

        def op(chunks: Sequence[Chunk], base: Tensor | None, *tensors: Tensor) -> Tensor:
            result = function(chunks, *tensors).float() * scale
            return (result if base is None else base + result).to(output.dtype)

        return self._record(output, op, into, *inputs)

    def _layer(
        self, layer: Layer, x: Value, columns: int, norm: Norm | None, into: Value | None, scale: float
    ) -> Value:
        normalize = normalizer(norm, self._device)
        return self._op(lambda chunks, x: layer(normalize(x)), [x], columns, into, scale)

    def _store(self, weight: PackedWeight) -> StoredWeight:
        if weight not in self._stored:
            self._stored[weight] = StoredWeight(weight, self._device)
        return self._stored[weight]

    def _multiplier(self, weight: PackedWeight) -> Layer:
        return self._store(weight).multiply

    def _lookup(self, weight: PackedWeight) -> Layer:
        return self._store(weight).dequantize

    def _indices(self, values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self._device)
