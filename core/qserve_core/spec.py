"""`ModelSpec`: everything in which one decoder differs from another."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

Activation: TypeAlias = Literal["silu", "gelu", "gelu_tanh"]


@dataclass(frozen=True)
class Rope:
    """Dimensions i and i + len(frequencies) of a head turn by position * frequencies[i]; later ones do not turn."""

    frequencies: tuple[float, ...]
    magnitude: float = 1.0  # multiplies the cosines and sines


@dataclass(frozen=True)
class LayerSpec:
    rope: Rope | None
    window: int | None = None  # how many positions a token sees, itself included


@dataclass(frozen=True)
class ExpertSpec:
    """Routed experts. Names are relative to a layer, and `{}` stands for an expert's number."""

    count: int
    top_k: int
    width: int
    renormalize: bool  # whether the chosen experts' softmax weights are scaled to sum to one
    router: str = "mlp.gate"
    modules: tuple[str, ...] = ("mlp.experts.{}",)  # spellings, of which a checkpoint uses one
    projections: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")  # an ungated expert has two
    shared_width: int = 0  # of an expert that every token takes, behind a sigmoid gate
    adapter_scale: float | None = None  # if set, the experts adapt a dense MLP's output and do not replace it
    dense_layers: frozenset[int] = frozenset()


@dataclass(frozen=True)
class ModelSpec:
    architecture: str
    vocab_size: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_dim: int
    context: int
    layers: tuple[LayerSpec, ...]
    attention_scale: float
    norm_epsilon: float
    tied: bool = False  # whether the embedding may stand in for a head that is not stored
    activation: Activation = "silu"
    norm: Literal["rms", "layer"] = "rms"
    norm_offset: float = 0.0  # added to every norm weight
    # pre: before each branch; post: after; sandwich: both; parallel: one norm feeds attention and the MLP
    norm_placement: Literal["pre", "post", "sandwich", "parallel"] = "pre"
    qk_norm: Literal["head", "projection"] | None = None  # the span over which q and k are normalized
    adjacent_rotary: bool = False  # whether the stored weights turn dimensions 2i and 2i + 1 together
    attention_cap: float | None = None
    logit_cap: float | None = None
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    experts: ExpertSpec | None = None
    fits_float16: bool = True  # false for families whose activations are known to pass 65504


@dataclass(frozen=True)
class Architecture:
    """A row of the architecture table: how a family differs from Llama."""

    model_type: str
    classes: tuple[str, ...]  # as listed under `architectures` in config.json
    # `ModelSpec` fields, from the config
    traits: Callable[[Mapping[str, Any]], Mapping[str, Any]] = lambda config: {}
    defaults: Mapping[str, Any] = field(default_factory=dict)  # for keys that a config leaves out
    # whether a layer has the sliding window, for a config with no `layer_types`
    windowed: Callable[[Mapping[str, Any], int], bool] = lambda config, layer: False
    rotary_in_global_layers: bool = True
