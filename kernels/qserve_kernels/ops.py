"""The ops that the decoder is written against, and what a backend does with them.

The decoder calls the ops once. That call packs the weights and records a step, which `run` then replays for any
batch. A value `T` stands for a [tokens, columns] tensor that exists only during a replay.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, Literal, TypeVar

from qserve_core import Activation, FloatName, Floats, PackedWeight, PluginError, Rope

from .runner import Runner

if TYPE_CHECKING:
    import torch

T = TypeVar("T")
W = TypeVar("W")


@dataclass(frozen=True, eq=False)
class Norm:
    """x / sqrt(mean(x^2) + epsilon) * weight, after subtracting the mean if `centered`."""

    weight: Floats
    epsilon: float
    centered: bool = False


@dataclass(frozen=True, eq=False)
class Linear(Generic[W]):
    weight: W
    bias: Floats | None = None


@dataclass(frozen=True, eq=False)
class Mlp(Generic[W]):
    """down(activation(gate(x)) * up(x)), or down(activation(up(x))) with no gate."""

    gate: Linear[W] | None
    up: Linear[W]
    down: Linear[W]
    activation: Activation


@dataclass(frozen=True)
class Routing:
    """A token takes the `top_k` experts with the highest logits (the first of equals), weighted by `scores`."""

    top_k: int
    scores: Literal["softmax", "renormalized", "sigmoid"]  # "renormalized" is a softmax over the chosen alone


@dataclass(frozen=True, eq=False)
class Attention:
    """One layer's causal attention. Each call of the op gets a KV cache of its own."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rope: Rope | None
    window: int | None = None  # how many positions a token sees, itself included
    cap: float | None = None  # scaled scores become cap * tanh(score / cap)
    # Before the rotation. A weight covers the whole projection; statistics cover a head unless `norm_projection`.
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    norm_projection: bool = False


@dataclass(frozen=True)
class HostCall:
    """Torch code inside a step: a plugin's method, or a collective. It may overwrite its first input only if it
    returns it. It gets and gives [tokens, columns] tensors of `Backend.host_dtype`, perhaps with no rows."""

    function: Callable[..., torch.Tensor]
    columns: int  # of the result
    capturable: bool = False  # whether a CUDA graph may record it
    precise: bool = False  # whether it gets float32 whatever the dtype, for inputs that come straight from `linear`

    def checked(self, *inputs: torch.Tensor) -> torch.Tensor:
        """The function's result, checked, since kernels check no bounds."""
        result, expected = self.function(*inputs), (len(inputs[0]), self.columns)
        if result.shape != expected or result.device != inputs[0].device:
            found = f"{tuple(result.shape)} on {result.device}"
            raise PluginError(f"a kernel must return shape {expected} on {inputs[0].device}, not {found}")
        return result


class Backend(Runner, Generic[T]):
    """Records a step through the ops, ending with `finish`, and then replays it.

    An op with `into` adds its result, times `scale`, to that value in place and returns it. An op with `norm` applies
    that to `x` first. A `PackedWeight` object that is used twice, as a tied head is, is stored once.
    """

    host_dtype: FloatName  # of the tensors that a host call sees

    @abstractmethod
    def embed(self, table: PackedWeight | HostCall, scale: float = 1.0) -> T:
        """The rows of the step's tokens, times `scale`. A host call gets the ids, as an int64 vector."""

    @abstractmethod
    def norm(self, x: T, norm: Norm | None, into: T | None = None, scale: float = 1.0) -> T:
        """`x` normalized, or just copied, times `scale`."""

    @abstractmethod
    def linear(
        self,
        x: T,
        parts: Sequence[Linear[PackedWeight]],
        norm: Norm | None = None,
        into: T | None = None,
        scale: float = 1.0,
    ) -> T:
        """The outputs of all parts side by side, times `scale`."""

    @abstractmethod
    def mlp(
        self, x: T, mlp: Mlp[PackedWeight], norm: Norm | None = None, into: T | None = None, scale: float = 1.0
    ) -> T:
        """The MLP's output times `scale`. `into` may be `x` itself."""

    @abstractmethod
    def experts(
        self, x: T, logits: T, experts: Sequence[Mlp[PackedWeight]], routing: Routing, into: T | None = None,
        scale: float = 1.0,
    ) -> T:  # fmt: skip
        """The weighted sum of each token's experts, times `scale`. Only those experts are read. `into` may be `x`."""

    @abstractmethod
    def attention(self, qkv: T, attention: Attention) -> T:
        """Store the step's keys and values, then attend. `qkv` holds all query heads, then keys, then values."""

    @abstractmethod
    def outputs(self, x: T) -> T:
        """Only the rows of `x` whose tokens need logits, in order. There may be none."""

    @abstractmethod
    def call(self, call: HostCall, *inputs: T) -> T:
        """The result of a host call, which has the rows of its first input."""

    @abstractmethod
    def finish(self, logits: T, cap: float | None = None) -> None:
        """End the recording. `logits` comes straight from `linear` or `call`, and `cap` is a soft cap on it."""
