"""Host calls for weights with no packed form: they dequantize a slab at a time, or bring their own kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from qserve_core import Indices, LinearMethod, PluginError, Target

from .ops import HostCall, Linear, Mlp, Routing
from .torch import arithmetic
from .torch.arithmetic import Layer, to_tensor, torch_dtype


def lookup(table: LinearMethod, target: Target) -> HostCall:
    return _host_call(lambda ids: _rows(table, ids.cpu().numpy(), target), table.columns, target)


def linear(parts: Sequence[Linear[LinearMethod]], target: Target) -> HostCall:
    multipliers = _Multipliers(target)
    layer = arithmetic.linear(parts, multipliers, target.device)
    return _host_call(layer, sum(part.weight.rows for part in parts), target, multipliers.capturable)


def mlp(mlp: Mlp[LinearMethod], target: Target) -> HostCall:
    multipliers = _Multipliers(target)
    layer = arithmetic.mlp(mlp, multipliers, target.device)
    return _host_call(layer, mlp.down.weight.rows, target, multipliers.capturable)


def experts(experts: Sequence[Mlp[LinearMethod]], routing: Routing, target: Target) -> HostCall:
    """A call of the tokens and their router logits."""
    layers = [arithmetic.mlp(expert, _Multipliers(target), target.device) for expert in experts]
    columns = experts[0].down.weight.rows
    return _host_call(
        partial(arithmetic.mix_experts, experts=layers, routing=routing, columns=columns), columns, target
    )


class _Multipliers:
    """Makes each weight's multiply, and notes whether a CUDA graph may record them all."""

    def __init__(self, target: Target) -> None:
        self._target, self.capturable = target, True

    def __call__(self, method: LinearMethod) -> Layer:
        target, kernel = self._target, method.kernel(self._target)
        self.capturable &= kernel is not None and kernel.capturable
        if kernel:
            return lambda x: kernel.multiply(x.to(torch_dtype(target.dtype)))
        every = np.arange(method.rows)
        return lambda x: arithmetic.multiply_slabs(x, method.rows, lambda slab: _rows(method, every[slab], target))


def _rows(method: LinearMethod, rows: Indices, target: Target) -> Tensor:
    values, expected = method.dequantize(rows), (len(rows), method.columns)
    if values.shape != expected:
        raise PluginError(f"{type(method).__name__}.dequantize must return shape {expected}, not {values.shape}")
    return to_tensor(values, target.device).float()


def _host_call(function: Callable[..., Tensor], columns: int, target: Target, capturable: bool = False) -> HostCall:
    dtype = torch_dtype(target.dtype)

    @torch.inference_mode()
    def call(*inputs: Tensor) -> Tensor:
        if not len(inputs[0]):  # plugins need not handle an empty batch
            return inputs[0].new_empty(0, columns, dtype=dtype)
        return function(*inputs).to(dtype)

    return HostCall(call, columns, capturable)
