"""What becomes of a kernel's float32 results: bias, activation, gate, scale and residual."""

from __future__ import annotations

from typing import Literal, NamedTuple, TypeAlias

import triton
import triton.language as tl
from torch import Tensor

from qserve_core import Activation

from .hardware import rounded

Merge: TypeAlias = Literal["store", "add", "multiply"]  # with what is there


class Output(NamedTuple):
    """Where results go, as a kernel argument."""

    ptr: Tensor
    stride: int
    columns: int
    scale: float
    MERGE: tl.constexpr
    ACTIVATION: tl.constexpr
    GATED: tl.constexpr  # whether results come in pairs, of which the first is activated and multiplies the second

    def part(self, start: int, stop: int) -> Output:
        """Only those columns."""
        return self._replace(ptr=self.ptr[:, start:stop], columns=min(stop, self.columns) - start)


def output(
    tensor: Tensor,
    scale: float = 1.0,
    merge: Merge = "store",
    activation: Activation | None = None,
    gated: bool = False,
) -> Output:
    constants = map(tl.constexpr, (merge, activation or "", gated))
    return Output(tensor, tensor.stride(0), tensor.shape[1], float(scale), *constants)


@triton.jit
def _activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        x *= tl.sigmoid(x)
    elif ACTIVATION == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    elif ACTIVATION == "gelu_tanh":
        x *= tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    return x


@triton.jit
def write(out: Output, y: tl.tensor, tokens: tl.tensor, live: tl.tensor, columns: tl.tensor) -> None:
    """The indices and `live` broadcast to the shape of `y`. Columns past the end are dropped."""
    ptr, mask = out.ptr + tokens.to(tl.int64) * out.stride + columns, live & (columns < out.columns)
    y *= out.scale
    if out.MERGE == "add":
        y += tl.load(ptr, mask, 0.0).to(tl.float32)
    elif out.MERGE == "multiply":
        y *= tl.load(ptr, mask, 0.0).to(tl.float32)
    tl.store(ptr, rounded(y, ptr.dtype.element_ty), mask)


@triton.jit
def finish_product(
    out: Output, y: tl.tensor, tokens: tl.tensor, live: tl.tensor, bias_ptr: tl.tensor, base: tl.tensor,
    block: tl.tensor,
) -> None:  # fmt: skip
    """`y` is [tokens, rows] for one block of a member's rows, which starts at row `base` of the whole matrix."""
    if bias_ptr is not None:
        y += tl.load(bias_ptr + base + tl.arange(0, y.shape[1]))[None, :]
    if out.GATED:
        gate, up = tl.split(tl.reshape(y, y.shape[0], y.shape[1] // 2, 2))
        y = _activate(gate, out.ACTIVATION) * up
    else:
        y = _activate(y, out.ACTIVATION)
    write(out, y, tokens, live, block * y.shape[1] + tl.arange(0, y.shape[1])[None, :])
