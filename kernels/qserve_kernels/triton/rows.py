"""The kernel that moves rows of activations: it picks, normalizes, reorders and adds them."""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..ops import Norm
from ..torch.arithmetic import to_tensor
from .card import Card
from .epilogue import Output, write
from .hardware import take_turn


class StoredNorm(NamedTuple):
    """A norm, as a kernel argument."""

    weight: Tensor
    epsilon: float
    CENTERED: tl.constexpr


def store_norm(norm: Norm | None, device: str, dtype: torch.dtype) -> StoredNorm | None:
    if norm is None:
        return None
    return StoredNorm(to_tensor(norm.weight, device).to(dtype), float(norm.epsilon), tl.constexpr(norm.centered))


@triton.jit
def _mean_power(
    x_ptr: tl.tensor, width: tl.tensor, center: tl.tensor, SQUARE: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    total = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, width, BLOCK):
        at = start + tl.arange(0, BLOCK)
        x = tl.where(at < width, tl.load(x_ptr + at, at < width, 0.0).to(tl.float32) - center, 0.0)
        total += x * x if SQUARE else x
    return tl.sum(total, 0) / width


@triton.jit
def rows_kernel(
    x_ptr: tl.tensor, width: tl.tensor, sources_ptr: tl.tensor, norm: StoredNorm, inputs_ptr: tl.tensor,
    chosen_ptr: tl.tensor, out: Output, FANOUT: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    take_turn(OVERLAP)
    token = tl.program_id(0)
    if chosen_ptr is not None:
        member = tl.load(chosen_ptr + token)
        if member < 0:
            return
        inputs_ptr += member * out.columns
    source = token // FANOUT if sources_ptr is None else tl.load(sources_ptr + token)
    x_ptr += source.to(tl.int64) * width
    if norm is not None:
        mean = _mean_power(x_ptr, width, 0.0, False, BLOCK) if norm.CENTERED else 0.0
        factor = tl.rsqrt(_mean_power(x_ptr, width, mean, True, BLOCK) + norm.epsilon)
    for start in range(0, out.columns, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        at = columns if inputs_ptr is None else tl.load(inputs_ptr + columns, columns < out.columns, width)
        x = tl.load(x_ptr + at, at < width, 0.0).to(tl.float32)
        if norm is not None:
            x = (x - mean) * factor * tl.load(norm.weight + at, at < width, 0.0).to(tl.float32)
        write(out, x, token, True, columns)


def move_rows(
    card: Card, x: Tensor, out: Output, norm: StoredNorm | None = None, sources: Tensor | None = None,
    inputs: Tensor | None = None, chosen: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Output row `t` is row `sources[t]` of `x`, normalized. Without `sources`, rows repeat to fill the output.

    Its columns are those that `inputs[chosen[t]]` names, and zeros where that is past the end.
    """
    count, width = len(out.ptr), x.shape[1]
    fanout = count // len(x) if sources is None and count else 1
    block = min(triton.next_power_of_2(max(width, 128)), 4096)
    arguments = x, width, sources, norm, inputs, chosen, out, fanout, block
    card.launch(rows_kernel, (count,), *arguments, warps=8 if block > 1024 else 4)
    return out.ptr
