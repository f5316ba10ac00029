"""GGUF's architectures, and the Hugging Face config that each file stands for."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from qserve_core import Checkpoint, CheckpointError

from .metadata import Metadata
from .rope import rope_config

Config: TypeAlias = dict[str, Any]
MAX_LAYERS = 1024
MAX_HEAD_DIM = 1024


@dataclass(frozen=True)
class _File:
    keys: Metadata  # those of the architecture
    checkpoint: Checkpoint
    shared: Config  # the settings that all architectures have

    def has(self, module: str) -> bool:
        return module in self.checkpoint.modules

    def columns(self, module: str) -> int:
        return self.checkpoint.take(f"{module}.weight").shape[-1]

    def scale(self, key: str, default: float = 1.0) -> float:
        """A multiplier, which llama.cpp leaves out if it is 0."""
        return self.keys.get(key, float, 0.0) or default


@dataclass(frozen=True)
class Family:
    model_type: str
    class_name: str
    settings: Callable[[_File], Config] = lambda file: {}
    permuted: bool = False  # whether the converter made the rotary pairs of Q and K adjacent
    norm_offset: float = 0.0  # what the converter added to every norm weight
    post_norms: bool = False  # whether `post_attention_layernorm` acts on the output of attention


def _biases(file: _File) -> Config:
    return {"attention_bias": "blk.0.attn_q.bias" in file.checkpoint.tensors}


def _experts(file: _File, count_key: str) -> Config:
    return {count_key: file.keys.size("expert_count"), "num_experts_per_tok": file.keys.size("expert_used_count")}


def _qwen_experts(file: _File, renormalized: bool) -> Config:
    # The keys for the widths may be absent, so the shapes decide.
    width = file.columns("blk.0.ffn_down_exps" if not file.has("blk.0.ffn_down.0") else "blk.0.ffn_down.0")
    return _experts(file, "num_experts") | {"moe_intermediate_size": width, "norm_topk_prob": renormalized}


def _qwen2_moe(file: _File) -> Config:
    return _qwen_experts(file, False) | {"shared_expert_intermediate_size": file.columns("blk.0.ffn_down_shexp")}


def _phi3(file: _File) -> Config:
    return {"sliding_window": file.keys.get("attention.sliding_window", int, 0) or None}


def _windows(file: _File, period: int, default: int) -> Config:
    """All layers but every `period`th have the window, unless the file has a pattern of its own."""
    key, count = "attention.sliding_window_pattern", file.shared["num_hidden_layers"]
    window = file.keys.get("attention.sliding_window", int, default)
    if isinstance(file.keys.raw(key, period), np.ndarray):
        windowed = file.keys.numbers(key, count)
    else:
        windowed = np.arange(1, count + 1) % file.keys.size(key, period)
    kinds = ["sliding_attention" if window and flag else "full_attention" for flag in windowed]
    return {"sliding_window": window or file.shared["max_position_embeddings"], "layer_types": kinds}


def _gemma(file: _File) -> Config:
    return {"hidden_act": "gelu_pytorch_tanh"}


def _query_scalar(file: _File, layers_of_27b: int) -> Config:
    """No key holds it, and the 27B models alone do not use the head size."""
    config = file.shared
    is_27b = config["num_hidden_layers"] == layers_of_27b
    scalar = config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
    return {"query_pre_attn_scalar": scalar}


def _gemma2(file: _File) -> Config:
    caps = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
    stated = {key: file.keys.get(key, float, default) or None for key, default in caps.items()}
    return _gemma(file) | _windows(file, 2, 4096) | _query_scalar(file, 46) | stated


def _gemma3(file: _File) -> Config:
    own = {
        "final_logit_softcapping": file.keys.get("final_logit_softcapping", float, 0.0) or None,
        "rope_local_base_freq": file.keys.get("rope.freq_base_swa", float, 10000.0),
    }
    return _gemma(file) | _windows(file, 6, 0) | _query_scalar(file, 62) | own


def _cohere(file: _File) -> Config:
    epsilon = file.keys.get("attention.layer_norm_epsilon", float)
    return {"layer_norm_eps": epsilon, "logit_scale": file.scale("logit_scale")}


def _granite(file: _File) -> Config:
    if not file.keys.get("rope.scaling.finetuned", bool, True):
        raise file.keys.error("rope.scaling.finetuned", "is false: Granite without rotary positions is not supported")
    return _biases(file) | {
        "embedding_multiplier": file.scale("embedding_scale"),
        "residual_multiplier": file.scale("residual_scale"),
        "attention_multiplier": file.scale("attention.scale", file.shared["head_dim"] ** -0.5),
        "logits_scaling": file.scale("logit_scale"),
    }


def _olmo2(file: _File) -> Config:
    if file.keys.get("attention.sliding_window", int, 0):
        raise file.keys.error("attention.sliding_window", "is set, so this is OLMo 3, which is not supported")
    return {}


MIXTRAL = Family("mixtral", "MixtralForCausalLM", lambda file: _experts(file, "num_local_experts"), permuted=True)
FAMILIES = {
    "llama": Family("llama", "LlamaForCausalLM", _biases, permuted=True),
    "qwen2": Family("qwen2", "Qwen2ForCausalLM"),
    "qwen2moe": Family("qwen2_moe", "Qwen2MoeForCausalLM", _qwen2_moe),
    "qwen3": Family("qwen3", "Qwen3ForCausalLM", _biases),
    "qwen3moe": Family("qwen3_moe", "Qwen3MoeForCausalLM", lambda file: _qwen_experts(file, True)),
    "phi3": Family("phi3", "Phi3ForCausalLM", _phi3),
    "gemma": Family("gemma", "GemmaForCausalLM", _gemma, norm_offset=1.0),
    "gemma2": Family("gemma2", "Gemma2ForCausalLM", _gemma2, norm_offset=1.0, post_norms=True),
    "gemma3": Family("gemma3_text", "Gemma3ForCausalLM", _gemma3, norm_offset=1.0, post_norms=True),
    "command-r": Family(
        "cohere", "CohereForCausalLM", lambda file: _cohere(file) | {"use_qk_norm": file.has("blk.0.attn_q_norm")}
    ),
    "cohere2": Family("cohere2", "Cohere2ForCausalLM", lambda file: _cohere(file) | _windows(file, 4, 4096)),
    "granite": Family("granite", "GraniteForCausalLM", _granite, permuted=True),
    "olmo2": Family("olmo2", "Olmo2ForCausalLM", _olmo2, post_norms=True),
}


def find_family(metadata: Metadata) -> tuple[Family, Metadata]:
    """A file's family, and the keys of its architecture."""
    kind = metadata.get("general.type", str, "model")
    if kind in ("adapter", "mmproj", "imatrix"):
        raise CheckpointError(f"{metadata.file}: this file is of type {kind}, not a language model")
    name = metadata.get("general.architecture", str)
    if name not in FAMILIES:
        raise CheckpointError(
            f"{metadata.file}: the GGUF architecture {name!r:.60} is not supported; these are: {', '.join(FAMILIES)}"
        )
    keys = metadata.under(name)
    return MIXTRAL if name == "llama" and keys.get("expert_count", int, 0) else FAMILIES[name], keys


def build_config(family: Family, keys: Metadata, checkpoint: Checkpoint) -> Config:
    hidden, heads = keys.size("embedding_length"), keys.size("attention.head_count")
    head_dim = keys.size("attention.key_length", hidden // heads, MAX_HEAD_DIM)
    if keys.size("attention.value_length", head_dim) != head_dim:
        raise keys.error("attention.value_length", "differs from the length of a key, which is not supported")
    if not keys.get("attention.causal", bool, True):
        raise keys.error("attention.causal", "is false: this is an embedding model, which cannot generate")
    shared = {
        "architectures": [family.class_name],
        "model_type": family.model_type,
        "vocab_size": checkpoint.take("token_embd.weight", shape=(None, hidden)).shape[0],
        "hidden_size": hidden,
        "intermediate_size": keys.size("feed_forward_length"),
        "num_hidden_layers": keys.size("block_count", limit=MAX_LAYERS),
        "num_attention_heads": heads,
        "num_key_value_heads": keys.size("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "max_position_embeddings": keys.size("context_length"),
        "tie_word_embeddings": "output" not in checkpoint.modules,
        **rope_config(keys, checkpoint, head_dim),
        **_token_ids(keys.under("tokenizer.ggml")),
    }
    config = shared | family.settings(_File(keys, checkpoint, shared))
    if "layer_norm_eps" not in config:
        config["rms_norm_eps"] = keys.get("attention.layer_norm_rms_epsilon", float)
    return config


def _token_ids(keys: Metadata) -> Config:
    # Some config classes default to a padding id that a smaller vocabulary does not have.
    ids = {name: keys.get(name, int) if name in keys else None for name in ("bos_token_id", "eos_token_id")}
    return ids | {"pad_token_id": None}
