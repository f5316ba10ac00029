"""The arithmetic of the ops in plain torch. Results are float32, whatever comes in."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeAlias, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from qserve_core import Activation, Array, Rope

from ..ops import Linear, Mlp, Norm, Routing

W = TypeVar("W")
Layer: TypeAlias = Callable[[Tensor], Tensor]

SLAB_VALUES = 1 << 21  # how many weights exist unpacked at once
ACTIVATIONS: dict[Activation, Layer] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


def torch_dtype(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, {"fp8_e4m3": "float8_e4m3fn", "fp8_e5m2": "float8_e5m2"}.get(name, name))
    return dtype


def to_tensor(array: Array, device: torch.device | str) -> Tensor:
    """A contiguous copy, since the array may be a read-only view of a checkpoint."""
    array = np.array(array, order="C")
    if array.dtype == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).to(device)
    return torch.from_numpy(array).to(device)


def staged(source: Tensor, target: Tensor) -> Tensor:
    """`source`, ready for a copy that does not wait for the work queued on the device of `target`.

    Each call pins memory of its own, which torch hands out again only after the copy has ended.
    """
    return source.pin_memory() if target.is_cuda else source


def slabs(rows: int, columns: int, values: int = SLAB_VALUES) -> Iterator[slice]:
    """Runs of rows that hold about that many values."""
    height = max(1, values // columns)
    return (slice(start, min(start + height, rows)) for start in range(0, rows, height))


def multiply_slabs(x: Tensor, rows: int, values: Callable[[slice], Tensor]) -> Tensor:
    """`x` times a weight of which `values` gives some rows."""
    x = x.float()
    out = x.new_empty(len(x), rows)
    for slab in slabs(rows, x.shape[1]) if len(x) else ():
        out[:, slab] = x @ values(slab).T
    return out


def linear(parts: Sequence[Linear[W]], multiplier: Callable[[W], Layer], device: str) -> Layer:
    layers = [(multiplier(part.weight), 0.0 if part.bias is None else to_tensor(part.bias, device)) for part in parts]
    return lambda x: torch.cat([multiply(x).float() + bias for multiply, bias in layers], 1)


def mlp(weights: Mlp[W], multiplier: Callable[[W], Layer], device: str) -> Layer:
    up, down = (linear([part], multiplier, device) for part in (weights.up, weights.down))
    activate = ACTIVATIONS[weights.activation]
    if weights.gate is None:
        return lambda x: down(activate(up(x)))
    gate = linear([weights.gate], multiplier, device)
    return lambda x: down(activate(gate(x)) * up(x))


def route(logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    """Each token's experts and their weights, both [tokens, top_k]."""
    logits = logits.float()
    chosen = logits.argsort(dim=1, descending=True, stable=True)[:, : routing.top_k]
    if routing.scores == "softmax":
        return chosen, logits.softmax(1).gather(1, chosen)
    picked = logits.gather(1, chosen)
    return chosen, picked.sigmoid() if routing.scores == "sigmoid" else picked.softmax(1)


def mix_experts(x: Tensor, logits: Tensor, experts: Sequence[Layer], routing: Routing, columns: int) -> Tensor:
    chosen, weights = route(logits, routing)
    out = x.new_zeros(len(x), columns, dtype=torch.float32)
    for expert in sorted(set(chosen.flatten().tolist())):
        tokens, ranks = torch.where(chosen == expert)
        out[tokens] += experts[expert](x[tokens]) * weights[tokens, ranks, None]
    return out


def normalizer(norm: Norm | None, device: str, span: int | None = None) -> Layer:
    """The norm, with statistics over each run of `span` columns, or else the whole row."""
    if norm is None:
        return Tensor.float
    weight = to_tensor(norm.weight, device)

    def normalize(x: Tensor) -> Tensor:
        x = torch.unflatten(x.float(), 1, (-1, span or x.shape[1]))
        if norm.centered:
            x = x - x.mean(2, keepdim=True)
        return (x * (x.square().mean(2, keepdim=True) + norm.epsilon).rsqrt()).flatten(1) * weight

    return normalize


def turns(rope: Rope, positions: Tensor) -> tuple[Tensor, Tensor]:
    """The cosines and sines, [positions, frequencies]. Angles are float64, as float32 blurs distant positions."""
    angles = positions[:, None] * torch.tensor(rope.frequencies, dtype=torch.float64, device=positions.device)
    return (angles.cos() * rope.magnitude).float(), (angles.sin() * rope.magnitude).float()


def soft_cap(x: Tensor, cap: float | None) -> Tensor:
    return x if cap is None else cap * torch.tanh(x / cap)
