"""Files converted from tiny random transformers models give those models' logits, and export back to them."""

import math
from dataclasses import dataclass, field

import gguf
import numpy as np
import pytest
import transformers

from gguf_files import VOCAB, Type, convert, tiny_model, transformers_logits, write_gguf
from qserve import LLM, QServeError
from qserve.options import Options
from qserve.tools.export import export_model
from zoo_cases import divergence

IDS = np.random.default_rng(0).integers(VOCAB, size=48).tolist()
SHORT, LONG = np.linspace(1, 2, 6, dtype=np.float32), np.linspace(2, 9, 6, dtype=np.float32)
EXPERTS = {"expert_count": 4, "expert_used_count": 2}
QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
WINDOW = {"attention.sliding_window": 8}


@dataclass
class Case:
    architecture: str
    model_type: str
    settings: dict = field(default_factory=dict)  # of the transformers config
    keys: dict = field(default_factory=dict)
    tensors: dict = field(default_factory=dict)

    def build(self):
        model = tiny_model(self.model_type, **self.settings)
        metadata, tensors = convert(model, self.architecture, self.keys)
        if model.config.rope_parameters.get("rope_type") == "llama3":
            plain = model.config.rope_parameters["rope_theta"] ** -(np.arange(0, 16, 2) / 16)
            tensors["rope_freqs.weight"] = (plain / model.model.rotary_emb.inv_freq.numpy()).astype(np.float32)
        return model, metadata, tensors | self.tensors


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1e4, **parameters}}


def phi3(original):
    factors = {"short_factor": SHORT.tolist(), "long_factor": LONG.tolist()}
    settings = rope("longrope", partial_rotary_factor=0.75, **factors) | {"original_max_position_embeddings": original}
    keys = {
        "rope.dimension_count": 12,
        "rope.scaling.original_context_length": original,
        "rope.scaling.attn_factor": math.sqrt(1 + math.log(256 / original) / math.log(original)),
        "attention.sliding_window": 0,
    }
    return Case("phi3", "phi3", settings, keys, {"rope_factors_short.weight": SHORT, "rope_factors_long.weight": LONG})


CASES = {
    "llama-permutation-with-biases": Case("llama", "llama", {"attention_bias": True, "mlp_bias": True}),
    "llama-stated-head-size": Case("llama", "llama", {"hidden_size": 80, "head_dim": 32}),
    "llama-tied-with-keys-by-layer": Case(
        "llama", "llama", {"tie_word_embeddings": True}, {"feed_forward_length": [96, 96]}
    ),
    "llama3-stored-divisors": Case(
        "llama",
        "llama",
        rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=32),
    ),
    "llama-factor-with-no-type": Case("llama", "llama", rope("linear", factor=4.0), {"rope.scale_linear": 4.0}),
    "mixtral-stacked": Case("llama", "mixtral", {"num_local_experts": 4}, EXPERTS),
    "qwen2-yarn-not-permuted": Case(
        "qwen2",
        "qwen2",
        rope("yarn", factor=4.0, original_max_position_embeddings=64),
        {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 64},
    ),
    "qwen2moe-not-renormalized": Case(
        "qwen2moe", "qwen2_moe", QWEN_EXPERTS | {"shared_expert_intermediate_size": 64}, EXPERTS
    ),
    "qwen3": Case("qwen3", "qwen3", {"head_dim": 32}),
    "qwen3moe-renormalized": Case(
        "qwen3moe", "qwen3_moe", QWEN_EXPERTS | {"norm_topk_prob": True}, EXPERTS | {"expert_feed_forward_length": 32}
    ),
    "phi3-partial-rotary-short-factors": phi3(64),
    "phi3-long-factors": phi3(32),
    "gemma-baked-norms": Case("gemma", "gemma", {"head_dim": 32}, {"rope.freq_base": None}),
    "gemma2-unusual-caps-and-window": Case(
        "gemma2",
        "gemma2",
        {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 8}
        | {"attn_logit_softcapping": 5.0, "final_logit_softcapping": 3.0},
        WINDOW | {"attn_logit_softcapping": 5.0, "final_logit_softcapping": 3.0},
    ),
    "gemma3-scaled-global-layers": Case(
        "gemma3",
        "gemma3_text",
        {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 8, "num_hidden_layers": 6}
        | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        WINDOW | {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0},
    ),
    "command-r": Case("command-r", "cohere", {"logit_scale": 0.5}, {"logit_scale": 0.5}),
    "command-r-qk-norms": Case("command-r", "cohere", {"use_qk_norm": True}, {"logit_scale": 0.0625}),
    "cohere2": Case(
        "cohere2", "cohere2", {"sliding_window": 8, "num_hidden_layers": 4}, WINDOW | {"logit_scale": 0.0625}
    ),
    "granite": Case(
        "granite",
        "granite",
        {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "attention_multiplier": 0.1, "logits_scaling": 2.0},
        {"embedding_scale": 3.0, "residual_scale": 0.4, "attention.scale": 0.1, "logit_scale": 2.0},
    ),
    "olmo2": Case("olmo2", "olmo2"),
}


def logits_of(path):
    with LLM(path, backend="torch", dtype="float32", max_model_len=64) as llm:
        return llm.logits(IDS).numpy()


def assert_close(got, want):
    assert np.abs(got - want).max() < 2e-4 * np.abs(want).max(), divergence(got, want)


@pytest.mark.parametrize("name", CASES)
def test_a_converted_model_runs_and_exports_as_the_original(tmp_path, name):
    model, metadata, tensors = CASES[name].build()
    path, want = write_gguf(tmp_path / "model.gguf", metadata, tensors), transformers_logits(model, IDS)
    assert_close(logits_of(path), want)
    export_model(path, tmp_path / "out", Options(dtype="float32"))
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", attn_implementation="eager")
    assert_close(transformers_logits(exported, IDS), want)


def test_tensors_of_mixed_types_are_placed_by_name_not_by_order(tmp_path):
    _, metadata, tensors = Case("llama", "llama").build()
    kinds = {"attn_q": "Q4_0", "attn_k": "Q8_0", "attn_v": "Q5_1", "ffn_gate": "BF16", "ffn_up": "Q4_1"}
    kinds = {f"blk.0.{module}.weight": Type[kind] for module, kind in kinds.items()}
    quantized = {name: (gguf.quantize(tensors[name], kind), kind) for name, kind in kinds.items()}
    plain = tensors | {name: gguf.dequantize(*pair) for name, pair in quantized.items()}
    mixed = write_gguf(tmp_path / "mixed.gguf", metadata, dict(reversed((tensors | quantized).items())))
    assert_close(logits_of(mixed), logits_of(write_gguf(tmp_path / "plain.gguf", metadata, plain)))


def test_a_quantized_embedding_is_also_the_head(tmp_path):
    model, metadata, tensors = CASES["llama-tied-with-keys-by-layer"].build()
    blocks = gguf.quantize(tensors["token_embd.weight"], Type.Q4_0)
    tensors["token_embd.weight"][:] = gguf.dequantize(blocks, Type.Q4_0)  # it shares the model's memory
    path = write_gguf(tmp_path / "model.gguf", metadata, tensors | {"token_embd.weight": (blocks, Type.Q4_0)})
    assert_close(logits_of(path), transformers_logits(model, IDS))


def test_experts_stored_one_by_one_agree_with_stacked_ones(tmp_path):
    model, metadata, tensors = CASES["mixtral-stacked"].build()
    for name in [name for name in tensors if "_exps" in name]:
        tensors |= {name.replace("_exps", f".{index}"): part for index, part in enumerate(tensors.pop(name))}
    assert_close(logits_of(write_gguf(tmp_path / "model.gguf", metadata, tensors)), transformers_logits(model, IDS))


@pytest.mark.parametrize(
    ("name", "fused", "parts"),
    [
        ("llama-permutation-with-biases", "attn_qkv", ("attn_q", "attn_k", "attn_v")),
        ("qwen3moe-renormalized", "ffn_gate_up_exps", ("ffn_gate_exps", "ffn_up_exps")),
    ],
)
def test_fused_projections_are_read_and_exported_apart(tmp_path, name, fused, parts):
    model, metadata, tensors = CASES[name].build()
    for first in [stored for stored in tensors if f".{parts[0]}." in stored]:
        pieces = [tensors.pop(first.replace(parts[0], part)) for part in parts]
        tensors[first.replace(parts[0], fused)] = np.concatenate(pieces, axis=max(pieces[0].ndim - 2, 0))
    path, want = write_gguf(tmp_path / "model.gguf", metadata, tensors), transformers_logits(model, IDS)
    assert_close(logits_of(path), want)
    export_model(path, tmp_path / "out", Options(dtype="float32"))
    assert_close(transformers_logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out"), IDS), want)


@pytest.mark.parametrize(
    ("keys", "changed", "cause"),
    [
        ({"general.architecture": "mamba"}, {}, "architecture 'mamba' is not supported"),
        ({"general.type": "adapter"}, {}, "of type adapter"),
        ({"llama.block_count": None}, {}, r"llama\.block_count is missing"),
        ({"llama.block_count": "two"}, {}, r"llama\.block_count is 'two'"),
        ({"llama.feed_forward_length": [96, 64]}, {}, "feed_forward_length differs from layer to layer"),
        ({"llama.rope.scaling.type": "novel"}, {}, r"scaling\.type is 'novel'"),
        ({"llama.rope.scaling.type": "longrope"}, {}, r"rope_factors_long\.weight is missing"),
        ({}, {"blk.1.ffn_up.weight": None}, r"blk\.1\.ffn_up\.weight is missing"),
        ({}, {"blk.0.attn_k.weight": np.ones((64, 64), "f")}, r"attn_k\.weight has shape \[64, 64\], expected \[32,"),
        ({}, {"blk.0.attn_sinks.weight": np.ones(4, "f")}, r"attn_sinks\.weight is not part of this architecture"),
    ],
)
def test_what_cannot_be_run_is_refused_by_name(tmp_path, keys, changed, cause):
    _, metadata, tensors = Case("llama", "llama").build()
    tensors = {name: tensor for name, tensor in (tensors | changed).items() if tensor is not None}
    with pytest.raises(QServeError, match=cause):
        logits_of(write_gguf(tmp_path / "model.gguf", metadata | keys, tensors))
