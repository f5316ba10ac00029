"""Every row of the architecture table against transformers."""

import numpy as np
import pytest
import torch
import transformers

from folder_edits import edit_json, edit_tensors, pull
from qserve import QServeError
from qserve.model.architectures import ARCHITECTURES
from tiny_models import CPU_BACKENDS, IDS, SIZES, assert_matches, build, load, oracle, reference, save, split_rows
from zoo_cases import divergence

WINDOW = {"sliding_window": 8}
QWEN_WINDOW = WINDOW | {"use_sliding_window": True, "max_window_layers": 1}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
SHARED = EXPERTS | {"shared_expert_intermediate_size": 80}
GEMMA = WINDOW | {"head_dim": 32, "query_pre_attn_scalar": 20}
MODELS = {
    "llama": ("llama", {}),
    "llama with biases, tied": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "llama with a stated head size": ("llama", {"hidden_size": 80, "head_dim": 32}),
    "llama of odd sizes": (
        "llama",
        {"hidden_size": 54, "intermediate_size": 77, "num_attention_heads": 3, "num_key_value_heads": 1,
         "vocab_size": 263, "hidden_act": "gelu", "rms_norm_eps": 0.01},
    ),
    "mistral": ("mistral", WINDOW),
    "mistral without a window": ("mistral", {"sliding_window": None}),
    "mixtral": ("mixtral", WINDOW | {"num_local_experts": 4}),
    "qwen2 with an unused window": ("qwen2", WINDOW),
    "qwen2 with a window": ("qwen2", QWEN_WINDOW),
    "qwen2_moe": ("qwen2_moe", SHARED | QWEN_WINDOW),
    "qwen2_moe with dense layers": (
        "qwen2_moe",
        SHARED | {"norm_topk_prob": True, "num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
    ),
    "qwen3": ("qwen3", QWEN_WINDOW | {"head_dim": 32, "attention_bias": True}),
    "qwen3_moe": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True, "head_dim": 32}),
    "qwen3_moe with a dense layer": ("qwen3_moe", EXPERTS | QWEN_WINDOW | {"mlp_only_layers": [0]}),
    "phi3": ("phi3", WINDOW),
    "phi3 with partial rotary": ("phi3", {"partial_rotary_factor": 0.75, "tie_word_embeddings": True}),
    "gemma": ("gemma", {"head_dim": 32}),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma2 without caps": (
        "gemma2",
        GEMMA | {"attn_logit_softcapping": None, "final_logit_softcapping": None, "hidden_activation": "silu"},
    ),
    "gemma3": ("gemma3_text", GEMMA | {"num_hidden_layers": 6}),
    "gemma3 with scaled global layers": (
        "gemma3_text",
        GEMMA | {"sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "cohere": ("cohere", {"logit_scale": 0.5}),
    "cohere with q and k norms": ("cohere", {"use_qk_norm": True, "attention_bias": True, "layer_norm_eps": 0.01}),
    "cohere2": ("cohere2", WINDOW | {"num_hidden_layers": 4}),
    "granite": (
        "granite",
        {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "attention_multiplier": 0.1, "logits_scaling": 2.0,
         "mlp_bias": True},
    ),
    "olmo2": ("olmo2", {}),
}  # fmt: skip
ADAPTED = {"sparsetral": "mistral", "camelidae": "llama", "qwen2idae": "qwen2"}


def test_every_row_is_covered():
    assert {row.model_type for row in ARCHITECTURES} == {kind for kind, _ in MODELS.values()} | ADAPTED.keys()


@pytest.mark.parametrize("backend", CPU_BACKENDS)
@pytest.mark.parametrize("name", MODELS)
def test_logits_match_transformers(name, backend, tmp_path):
    folder = build(tmp_path, *MODELS[name])
    assert_matches(folder, reference(oracle(folder)), backend)


@pytest.mark.parametrize("name", ["qwen2 with a window", "qwen2_moe", "qwen3", "gemma2", "gemma3", "cohere2"])
def test_windows_fall_on_the_same_layers_without_layer_types(name, tmp_path):
    folder = build(tmp_path, *MODELS[name])
    want = reference(oracle(folder))
    with edit_json(folder / "config.json") as config:
        assert len(set(config.pop("layer_types"))) == 2
    assert_matches(folder, want)


def test_biases_apply_though_no_key_announces_them(tmp_path):
    folder = build(tmp_path, "llama", {"attention_bias": True})
    want = reference(oracle(folder))
    with edit_json(folder / "config.json") as config:
        del config["attention_bias"]
    assert_matches(folder, want)


def test_a_tied_model_may_store_only_its_head(tmp_path):
    folder = build(tmp_path, "llama", {"tie_word_embeddings": True})
    want = reference(oracle(folder))
    with edit_tensors(folder) as tensors:
        tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    assert_matches(folder, want)


def test_phi3_may_store_its_projections_split(tmp_path):
    folder = build(tmp_path, "phi3")
    want = reference(oracle(folder))
    with edit_tensors(folder) as tensors:
        split_rows(tensors, "qkv_proj", {"q_proj": 64, "k_proj": 32, "v_proj": 32})
        split_rows(tensors, "gate_up_proj", {"gate_proj": 96, "up_proj": 96})
    assert_matches(folder, want)


@pytest.mark.parametrize("name", ["mixtral", "qwen2_moe", "qwen3_moe"])
def test_experts_may_be_stacked_as_transformers_holds_them(name, tmp_path):
    folder = build(tmp_path / "stacked", *MODELS[name], save_original_format=False)
    assert_matches(folder, reference(oracle(folder)))
    stacked, apart = (
        {name: parts["weight"].nbytes for name, parts in pull(path).sources.items()}
        for path in (folder, build(tmp_path / "apart", *MODELS[name]))
    )
    assert stacked == apart


def test_mixtral_may_use_the_names_of_other_families(tmp_path):
    folder = build(tmp_path, *MODELS["mixtral"])
    want = reference(oracle(folder))
    with edit_tensors(folder) as tensors:
        for old, new in {"block_sparse_moe": "mlp", "w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}.items():
            for name in [name for name in tensors if old in name]:
                tensors[name.replace(old, new)] = tensors.pop(name)
    assert_matches(folder, want)


@pytest.mark.parametrize("original_names", [True, False])
def test_gemma3_runs_without_its_vision_tower(original_names, tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=SIZES | GEMMA | {"sliding_window_pattern": 2},
        vision_config=vision | {"image_size": 8, "patch_size": 4},
        mm_tokens_per_image=4,
    )
    folder = save(transformers.Gemma3ForConditionalGeneration(config), tmp_path, save_original_format=original_names)
    assert_matches(folder, reference(oracle(folder, transformers.Gemma3ForConditionalGeneration)))


def adapted_model(folder, base, expert_name):
    """Add adapters to a saved model, and give the logits that their description calls for."""
    model, generator = oracle(build(folder, base)), torch.Generator().manual_seed(1)
    with edit_tensors(folder) as tensors:
        for index, layer in enumerate(model.model.layers):
            router, down, up = (torch.randn(s, generator=generator) / 6 for s in ((4, 64), (4, 24, 64), (4, 64, 24)))
            prefix = f"model.layers.{index}.mlp.moe_adapter"
            tensors[f"{prefix}.router.weight"] = router.numpy()
            for n in range(4):
                tensors[f"{prefix}.experts.{expert_name.format(n)}.adapter_down.weight"] = down[n].numpy()
                tensors[f"{prefix}.experts.{expert_name.format(n)}.adapter_up.weight"] = up[n].numpy()

            def adapt(_, inputs, y, router=router, down=down, up=up):
                scores, chosen = (inputs[0][0] @ router.T).topk(2)
                hidden = torch.nn.functional.gelu(torch.einsum("tkah,th->tka", down[chosen], y[0]))
                return y + 0.25 * torch.einsum("tk,tkha,tka->th", scores.softmax(1), up[chosen], hidden)

            layer.mlp.register_forward_hook(adapt)
    return reference(model)


@pytest.mark.parametrize("backend", CPU_BACKENDS)
@pytest.mark.parametrize(("model_type", "base"), [*ADAPTED.items(), ("llama", "llama")])
def test_mixture_of_adapters(model_type, base, backend, tmp_path):
    want = adapted_model(tmp_path, base, "{}" if model_type == "sparsetral" else "expert_{}")
    with edit_json(tmp_path / "config.json") as config:
        config |= {"model_type": model_type, "num_experts": 4, "topk": 2, "adapter_dim": 24, "moe_scaling": 0.25}
        config["architectures"] = [f"modeling_{model_type}.{config['architectures'][0]}"]
    assert_matches(tmp_path, want, backend)


@pytest.mark.parametrize(
    ("model_type", "cause"), [("other", "modeling_x.MistralForCausalLM"), ("mistral", "moe_adapter")]
)
def test_a_model_is_never_run_without_its_extra_tensors(model_type, cause, tmp_path):
    adapted_model(tmp_path, "mistral", "{}")
    with edit_json(tmp_path / "config.json") as config:
        config |= {"model_type": model_type, "architectures": ["modeling_x.MistralForCausalLM"]}
    with pytest.raises(QServeError, match=cause):
        assert_matches(tmp_path, None)


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_activations_past_the_range_of_float16_are_held_by_default(backend, tmp_path):
    folder = build(tmp_path, *MODELS["gemma3 with scaled global layers"])
    with edit_tensors(folder) as tensors:
        tensors["model.layers.0.post_feedforward_layernorm.weight"] *= 3e5
        tensors["model.layers.0.mlp.up_proj.weight"] *= 1e5
    want = reference(oracle(folder))
    with load(folder, backend, dtype="auto") as llm:
        assert divergence(llm.logits(IDS), want)[1] < 0.02


def test_logits_that_are_not_finite_are_an_error(tmp_path):
    folder = build(tmp_path, "llama")
    with edit_tensors(folder) as tensors:
        tensors["model.layers.0.mlp.up_proj.weight"][0, 0] = np.nan
    with load(folder) as llm, pytest.raises(QServeError, match="finite"):
        llm.generate([IDS], max_tokens=2, temperature=0)
