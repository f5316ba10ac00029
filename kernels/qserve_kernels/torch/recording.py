"""Recording ops as closures over symbolic values, and replaying them, for the backends whose tensors are torch's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from qserve_core import Floats

from ..ops import Backend, HostCall
from ..runner import Draw, Settings
from . import sampling
from .arithmetic import soft_cap, to_tensor, torch_dtype

Step = TypeVar("Step")


@dataclass(eq=False)
class Value:
    """Stands for a [tokens, columns] tensor. Ops read `dtype` as they replay, since the logits get theirs last."""

    columns: int
    dtype: torch.dtype


class _Op(NamedTuple):
    function: Callable[..., Tensor]
    inputs: tuple[Value | None, ...]
    output: Value


class Recorder(Backend[Value], Generic[Step]):
    """`Step` is what the ops need to know of a batch."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.host_dtype = settings.dtype
        self.arithmetic = f"{settings.dtype} activations, float32 sums"
        self._device, self._dtype = settings.device, torch_dtype(settings.dtype)
        self._ops: list[_Op] = []
        self._last_use: dict[Value | None, int] = {}
        self._logits = torch.empty(0, 0)

    def _record(self, output: Value, function: Callable[..., Tensor], *inputs: Value | None) -> Value:
        """On each replay, `output` becomes `function(step, *inputs)`, with tensors in place of the values."""
        self._last_use |= dict.fromkeys(inputs, len(self._ops))
        self._ops.append(_Op(function, inputs, output))
        return output

    def _replay(self, step: Step) -> Tensor:
        """The result of the last op."""
        live: dict[Value | None, Tensor] = {}
        for index, (function, inputs, output) in enumerate(self._ops):
            live[output] = function(step, *map(live.get, inputs))
            for value in inputs:
                if self._last_use[value] == index and value is not output:
                    live.pop(value, None)
        return live[self._ops[-1].output]

    def _widen(self, call: HostCall, inputs: Sequence[Value]) -> None:
        for value in inputs if call.precise else ():
            value.dtype = torch.float32

    def _host_call(self, call: HostCall, inputs: Sequence[Tensor]) -> Tensor:
        return call.checked(*(x if call.precise or not x.is_floating_point() else x.to(self._dtype) for x in inputs))

    def finish(self, logits: Value, cap: float | None = None) -> None:
        logits.dtype = torch.float32
        self._record(logits, lambda step, x: soft_cap(x, cap), logits)

    @torch.inference_mode()
    def sample(self, draws: Sequence[Draw], vocabulary: int) -> list[int]:
        return sampling.sample(self._logits[:, :vocabulary], draws)

    def close(self) -> None:
        """Free the weights and the cache, which the ops' closures hold in a cycle with the backend."""
        self._ops.clear()

    def logits(self, row: int) -> Floats:
        return self._logits[row].cpu().numpy()

    @torch.inference_mode()
    def set_logits(self, row: int, values: Floats) -> None:
        self._logits[row] = to_tensor(values, self._device)
