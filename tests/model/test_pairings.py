"""Pairings of format and architecture that the zoo lacks, against transformers on the values that the codes mean."""

from functools import partial

import numpy as np
import pytest

import packers
from folder_edits import edit_json, edit_tensors
from qserve import QServeError
from tiny_models import CPU_BACKENDS, assert_matches, build, load, oracle, quantize, reference, split_rows

WINDOW = {"sliding_window": 8}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
MODELS = {
    "mixtral": {"num_local_experts": 4},
    "qwen2_moe": EXPERTS | {"shared_expert_intermediate_size": 96},
    "qwen3_moe": EXPERTS | {"norm_topk_prob": True},
    "phi3": {},
    "gemma": {"head_dim": 32},
    "gemma2": WINDOW | {"head_dim": 32},
    "gemma3_text": WINDOW | {"head_dim": 32, "sliding_window_pattern": 2},
    "cohere": {"use_qk_norm": True, "attention_bias": True},
    "cohere2": WINDOW | {"sliding_window_pattern": 2},
    "granite": {"residual_multiplier": 0.4, "attention_multiplier": 0.2, "mlp_bias": True},
    "olmo2": {},
}
NOT_CONVERTED = {"qwen2_moe": "Qwen2MoeForCausalLM", "olmo2": "Olmo2ForCausalLM"}
ACT_ORDER = partial(packers.gptq, act_order=True)


def in_layers(module):
    return ".layers." in module


def no_routers(module):
    return in_layers(module) and not module.endswith("gate")


def check(tmp_path, model_type, packer, chosen, backend="torch"):
    plain = build(tmp_path / "plain", model_type, MODELS[model_type])
    packed = quantize(plain, tmp_path / "packed", packer, chosen)
    assert_matches(packed, reference(oracle(plain)), backend)


@pytest.mark.parametrize("backend", CPU_BACKENDS)
@pytest.mark.parametrize("model_type", MODELS)
def test_gptq(model_type, backend, tmp_path):
    check(tmp_path, model_type, ACT_ORDER, no_routers, backend)


@pytest.mark.parametrize("backend", CPU_BACKENDS)
@pytest.mark.parametrize("model_type", ["mixtral", "qwen2_moe"])
def test_gptq_with_quantized_routers_and_head(model_type, backend, tmp_path):
    check(tmp_path, model_type, partial(ACT_ORDER, sym=True), lambda module: "embed" not in module, backend)


@pytest.mark.parametrize("model_type", ["mixtral", "phi3", "cohere"])
def test_awq(model_type, tmp_path):
    check(tmp_path, model_type, packers.awq, no_routers)


@pytest.mark.parametrize("backend", CPU_BACKENDS)
@pytest.mark.parametrize("model_type", [name for name in MODELS if name not in NOT_CONVERTED])
def test_exl2_as_the_converter_saves_it(model_type, backend, tmp_path):
    plain = build(tmp_path / "plain", model_type, MODELS[model_type])
    with edit_tensors(plain) as tensors:
        tensors.setdefault("lm_head.weight", tensors["model.embed_tokens.weight"])
        split_rows(tensors, "qkv_proj", {"q_proj": 64, "k_proj": 32, "v_proj": 32})
        split_rows(tensors, "gate_up_proj", {"gate_proj": 96, "up_proj": 96})
    packed = quantize(plain, tmp_path / "packed", packers.exl2, lambda m: no_routers(m) or m == "lm_head")
    with edit_tensors(packed) as tensors:
        for name in [name for name in tensors if name.endswith(("q_norm.weight", "k_norm.weight"))]:
            tensors[name] = np.broadcast_to(tensors[name], (4 if "q_norm" in name else 2, tensors[name].shape[-1]))
    with edit_json(plain / "config.json") as config, edit_tensors(plain) as tensors:
        config["tie_word_embeddings"] = False
        for layer in (f"model.layers.{index}" for index in range(2) if model_type == "phi3"):
            for fused, parts in {"self_attn.qkv": ["q", "k", "v"], "mlp.gate_up": ["gate", "up"]}.items():
                names = [f"{layer}.{fused.partition('.')[0]}.{part}_proj.weight" for part in parts]
                tensors[f"{layer}.{fused}_proj.weight"] = np.vstack([tensors.pop(name) for name in names])
    assert_matches(packed, reference(oracle(plain)), backend)


@pytest.mark.parametrize("model_type", NOT_CONVERTED)
def test_exl2_of_an_architecture_that_its_converter_does_not_know_is_refused(model_type, tmp_path):
    plain = build(tmp_path / "plain", model_type, MODELS[model_type])
    with pytest.raises(QServeError, match=NOT_CONVERTED[model_type]):
        load(quantize(plain, tmp_path / "packed", packers.exl2, no_routers))
