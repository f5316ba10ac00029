"""The architecture table. Each row says how a family differs from Llama."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from qserve_core import Architecture, ExpertSpec

from .config import activation, listed, number, optional_number, size

Config: TypeAlias = Mapping[str, Any]
MAX_EXPERTS = 1024


def _every_layer(config: Config, layer: int) -> bool:
    return True


def _window_boundary(config: Config) -> int:
    return size(config, "max_window_layers", 28) if config.get("max_window_layers") != 0 else 0


def _late_layers(config: Config, layer: int) -> bool:
    return bool(config.get("use_sliding_window")) and layer >= _window_boundary(config)


def _early_even_layers(config: Config, layer: int) -> bool:
    return bool(config.get("use_sliding_window")) and layer % 2 == 0 and layer < _window_boundary(config)


def _all_but_every(period: int) -> Callable[[Config, int], bool]:
    return lambda config, layer: (layer + 1) % size(config, "sliding_window_pattern", period) != 0


def _mixtral(config: Config) -> Config:
    experts = ExpertSpec(
        size(config, "num_local_experts", config.get("num_experts", 8), MAX_EXPERTS),
        size(config, "num_experts_per_tok", 2),
        size(config, "intermediate_size"),
        renormalize=True,
        router="block_sparse_moe.gate",
        modules=("block_sparse_moe.experts.{}",),
        projections=("w1", "w3", "w2"),
    )
    return {"experts": experts}


def _qwen_experts(config: Config, shared_width: int = 0) -> Config:
    step, dense = size(config, "decoder_sparse_step", 1), listed(config, "mlp_only_layers")
    layers = range(size(config, "num_hidden_layers"))
    experts = ExpertSpec(
        size(config, "num_experts", config.get("num_local_experts"), MAX_EXPERTS),
        size(config, "num_experts_per_tok"),
        size(config, "moe_intermediate_size"),
        renormalize=bool(config.get("norm_topk_prob")),
        shared_width=shared_width,
        dense_layers=frozenset(layer for layer in layers if layer in dense or (layer + 1) % step),
    )
    return {"experts": experts}


def _adapters(config: Config) -> Config:
    experts = ExpertSpec(
        size(config, "num_experts", limit=MAX_EXPERTS),
        size(config, "topk"),
        size(config, "adapter_dim"),
        renormalize=True,
        router="mlp.moe_adapter.router",
        modules=("mlp.moe_adapter.experts.{}", "mlp.moe_adapter.experts.expert_{}"),
        projections=("adapter_down", "adapter_up"),
        adapter_scale=number(config, "moe_scaling", 1.0),
    )
    return {"experts": experts}


def _dense_or_adapted(config: Config) -> Config:
    # Camelidae keeps the model type of its base.
    return _adapters(config) if config.get("adapter_dim") else {}


def _gemma(config: Config) -> Config:
    named = activation(config, "hidden_act", "gelu")
    return {
        "activation": "gelu_tanh" if named == "gelu" else named,  # the first Gemma configs mean the tanh form by it
        "norm_offset": 1.0,
        "embedding_scale": size(config, "hidden_size") ** 0.5,
    }


def _gemma2(config: Config) -> Config:
    return {
        **_gemma(config),
        "activation": activation(config, "hidden_activation", "gelu_pytorch_tanh"),
        "norm_placement": "sandwich",
        "attention_scale": number(config, "query_pre_attn_scalar", 256) ** -0.5,
        "attention_cap": optional_number(config, "attn_logit_softcapping"),
        "logit_cap": optional_number(config, "final_logit_softcapping"),
        "fits_float16": False,
    }


def _cohere(config: Config) -> Config:
    return {
        "norm": "layer",
        "norm_epsilon": number(config, "layer_norm_eps", 1e-5),
        "norm_placement": "parallel",
        "qk_norm": "head" if config.get("use_qk_norm") else None,
        "adjacent_rotary": True,
        "logit_scale": number(config, "logit_scale", 0.0625),
    }


def _granite(config: Config) -> Config:
    return {
        "embedding_scale": number(config, "embedding_multiplier", 1.0),
        "residual_scale": number(config, "residual_multiplier", 1.0),
        "attention_scale": number(config, "attention_multiplier", 1.0),
        "logit_scale": 1 / number(config, "logits_scaling", 1.0),
    }


_TIED = {"tie_word_embeddings": True}
_WINDOW = {"sliding_window": 4096}
_GEMMA = _TIED | _WINDOW | {"head_dim": 256, "max_position_embeddings": 8192}
_GEMMA3 = _GEMMA | {
    "vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
    "num_attention_heads": 8, "num_key_value_heads": 4, "max_position_embeddings": 131072,
    "rope_theta": 1e6, "rope_local_base_freq": 1e4,
}  # fmt: skip

ARCHITECTURES = (
    Architecture("llama", ("LlamaForCausalLM", "LLaMAForCausalLM"), _dense_or_adapted),
    Architecture("mistral", ("MistralForCausalLM",), _dense_or_adapted, _WINDOW, _every_layer),
    Architecture("mixtral", ("MixtralForCausalLM",), _mixtral, {"rope_theta": 1e6, "rms_norm_eps": 1e-5}, _every_layer),
    Architecture("qwen2", ("Qwen2ForCausalLM",), _dense_or_adapted, _WINDOW, _late_layers),
    Architecture(
        "qwen2_moe",
        ("Qwen2MoeForCausalLM",),
        lambda config: _qwen_experts(config, size(config, "shared_expert_intermediate_size")),
        _WINDOW,
        _early_even_layers,
    ),
    Architecture(
        "qwen3", ("Qwen3ForCausalLM",), lambda config: {"qk_norm": "head"}, _WINDOW | {"head_dim": 128}, _late_layers
    ),
    Architecture(
        "qwen3_moe",
        ("Qwen3MoeForCausalLM",),
        lambda config: {**_qwen_experts(config), "qk_norm": "head"},
        _WINDOW,
        lambda config, layer: bool(config.get("use_sliding_window")),
    ),
    Architecture(
        "phi3",
        ("Phi3ForCausalLM",),
        defaults={"rms_norm_eps": 1e-5, "max_position_embeddings": 4096},
        windowed=_every_layer,
    ),
    Architecture("gemma", ("GemmaForCausalLM",), _gemma, _GEMMA),
    Architecture(
        "gemma2",
        ("Gemma2ForCausalLM",),
        _gemma2,
        _GEMMA | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
        lambda config, layer: layer % 2 == 0,
    ),
    Architecture(
        "gemma3_text",
        ("Gemma3ForCausalLM", "Gemma3ForConditionalGeneration"),
        lambda config: {**_gemma2(config), "qk_norm": "head", "attention_cap": None},
        _GEMMA3,
        _all_but_every(6),
    ),
    Architecture("cohere", ("CohereForCausalLM",), _cohere, _TIED | {"rope_theta": 5e5}),
    Architecture(
        "cohere2",
        ("Cohere2ForCausalLM",),
        _cohere,
        _TIED | _WINDOW,
        _all_but_every(4),
        rotary_in_global_layers=False,
    ),
    Architecture("granite", ("GraniteForCausalLM",), _granite),
    Architecture(
        "olmo2",
        ("Olmo2ForCausalLM",),
        lambda config: {"norm_placement": "post", "qk_norm": "projection"},
        {"rms_norm_eps": 1e-5},
    ),
    Architecture("sparsetral", ("MistralForCausalLM",), _adapters, _WINDOW, _every_layer),
    Architecture("camelidae", ("LlamaForCausalLM",), _adapters),
    Architecture("qwen2idae", ("Qwen2ForCausalLM",), _adapters, _WINDOW, _late_layers),
)
