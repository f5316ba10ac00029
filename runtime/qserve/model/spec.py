"""From a config to a `ModelSpec`, by way of the architecture table."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from qserve_core import Architecture, CheckpointError, LayerSpec, ModelSpec, installed_plugins

from .architectures import ARCHITECTURES
from .config import MAX_SIZE, activation, choice, listed, number, require_neutral, section, size
from .rope import build_rope, longest_context

MAX_LAYERS = 1024
MAX_HEAD_DIM = 512
# Settings that some runtimes honour in these families, each with the value under which it changes nothing.
_UNIMPLEMENTED = {
    "is_causal": True, "use_bidirectional_attention": False, "add_cross_attention": False, "alibi": False,
    "clip_qkv": None, "attention_chunk_size": None, "llama_4_scaling": None, "no_rope_layers": None,
    "per_layer_config": None, "rotary_pct": 1, "use_parallel_block": True,
}  # fmt: skip


class UnknownArchitectureError(CheckpointError):
    """No row of the table fits the config."""


def text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """The language model's part of a config that may describe other towers too."""
    outer = {key: config[key] for key in ("architectures", "tie_word_embeddings") if key in config}
    return {**section(config, "text_config"), **outer} if config.get("text_config") else config


def class_name(config: Mapping[str, Any]) -> str | None:
    """The class that the config names, without any module in front of it."""
    return next((str(name).rpartition(".")[2] for name in listed(config, "architectures")), None)


def find_architecture(config: Mapping[str, Any]) -> Architecture:
    """The row that both the model type and the class agree with."""
    model_type, name = config.get("model_type"), class_name(config)
    rows = [*installed_plugins().architectures(), *ARCHITECTURES]
    for row in rows if model_type or name else ():
        if model_type in (None, row.model_type) and name in (None, *row.classes):
            return row
    raise UnknownArchitectureError(f"{describe_architecture(config)} is not one that qserve runs natively")


def describe_architecture(config: Mapping[str, Any]) -> str:
    names = [*listed(config, "architectures")[:1], f"(model_type {config.get('model_type')})"]
    return f"the architecture {' '.join(map(str, names)):.200}"


def build_spec(config: Mapping[str, Any], context: int | None = None) -> ModelSpec:
    """`context` is the length that will be served, on which some rotary scalings depend."""
    config = text_config(config)
    row = find_architecture(config)
    config = {**row.defaults, **config}
    require_neutral(config, _UNIMPLEMENTED)
    hidden, heads = size(config, "hidden_size"), size(config, "num_attention_heads")
    head_dim, kv_heads = (
        size(config, "head_dim", hidden // heads, MAX_HEAD_DIM),
        size(config, "num_key_value_heads", heads),
    )
    if heads % kv_heads:
        raise CheckpointError(f"the model's config has {heads} heads, which {kv_heads} KV heads do not divide")
    spec = ModelSpec(
        architecture=row.model_type,
        vocab_size=size(config, "vocab_size"),
        hidden_size=hidden,
        mlp_size=size(config, "intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        context=min(longest_context(config), MAX_SIZE),
        layers=_layers(config, row, head_dim, context),
        attention_scale=head_dim**-0.5,
        norm_epsilon=number(config, "rms_norm_eps", 1e-6),
        tied=bool(config.get("tie_word_embeddings")),
        activation=activation(config, "hidden_act", "silu"),
    )
    spec = replace(spec, **row.traits(config))
    if spec.experts and spec.experts.top_k > spec.experts.count:
        raise CheckpointError(f"the model's config routes to {spec.experts.top_k} of {spec.experts.count} experts")
    return spec


def _layers(config: Mapping[str, Any], row: Architecture, head_dim: int, context: int | None) -> tuple[LayerSpec, ...]:
    count = size(config, "num_hidden_layers", limit=MAX_LAYERS)
    window = size(config, "sliding_window", limit=2**31 - 1) if config.get("sliding_window") else None
    if config.get("layer_types"):
        kinds = listed(config, "layer_types", count)
    else:
        kinds = ["sliding_attention" if window and row.windowed(config, n) else "full_attention" for n in range(count)]
    if not window and "sliding_attention" in kinds:
        raise CheckpointError("the model's config has sliding_attention among its layer_types, but no sliding_window")
    global_rope = build_rope(config, "full_attention", head_dim, context) if row.rotary_in_global_layers else None
    layers = {
        "full_attention": LayerSpec(global_rope),
        "sliding_attention": LayerSpec(build_rope(config, "sliding_attention", head_dim, context), window),
    }
    return tuple(choice({"layer_types": kind}, "layer_types", layers) for kind in kinds)
