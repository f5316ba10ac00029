"""Architectures outside the table, through transformers."""

import importlib.util
import logging
from functools import partial

import numpy as np
import pytest
import transformers

import packers
from folder_edits import edit_json, edit_tensors
from qserve import LLM, QServeError
from tiny_models import IDS, SIZES, assert_matches, build, load, oracle, quantize, reference, save, split_rows
from zoo_cases import RELATIVE_ERROR, divergence

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2}
MODELS = {
    "gpt_neox": {},
    "gpt2": {},
    "opt": {"ffn_dim": 96, "word_embed_proj_dim": 64},
    "falcon": {},
    "starcoder2": {"sliding_window": 8},
    "olmoe": EXPERTS,
    "phimoe": {"num_local_experts": 4},
    "mamba": {"state_size": 4},
}
OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class LoudConfig(LlamaConfig):
    model_type = "loud"

class LoudForCausalLM(LlamaForCausalLM):
    config_class = LoudConfig

    def forward(self, **arguments):
        result = super().forward(**arguments)
        result.logits = 2 * result.logits
        return result
"""


@pytest.mark.parametrize("model_type", MODELS)
def test_plain_weights(model_type, tmp_path):
    folder = build(tmp_path, model_type, MODELS[model_type])
    assert_matches(folder, reference(oracle(folder)))


@pytest.mark.parametrize("model_type", MODELS)
def test_gptq_weights_stay_packed(model_type, tmp_path):
    def conv1d(weight):
        tensors, values = packers.gptq(weight.T)
        return tensors, values.T

    def chosen(module):
        return module.split(".")[-1] not in (
            "embed_in",
            "embed_tokens",
            "embed_positions",
            "embeddings",
            "wte",
            "wpe",
            "word_embeddings",
            "A_log",
        )

    plain = build(tmp_path / "plain", model_type, MODELS[model_type])
    packer = conv1d if model_type == "gpt2" else partial(packers.gptq, act_order=True)
    packed = quantize(plain, tmp_path / "packed", packer, chosen)
    with edit_json(packed / "config.json") as config:
        config["quantization_config"] = {"quant_method": "gptq", "bits": 4}
    assert_matches(packed, reference(oracle(plain)))
    with load(packed) as llm:
        kept = [name for name, weight in llm.model.runner._model.named_parameters() if weight.ndim > 1]
    assert not [name for name in kept if any(word in name for word in ("proj", "dense", "attn", "fc", "gate"))]


def test_sixteen_bit_weights_are_not_widened(tmp_path):
    folder = build(tmp_path, "gpt_neox")
    with edit_tensors(folder) as tensors:
        tensors |= {name: array.astype("bfloat16") for name, array in tensors.items()}
    assert_matches(folder, reference(oracle(folder)))
    with load(folder) as llm:
        assert sum(weight.ndim > 1 for weight in llm.model.runner._model.parameters()) == 2


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_sixteen_bit_activations(dtype, tmp_path):
    plain = build(tmp_path / "plain", "starcoder2")
    packed = quantize(plain, tmp_path / "packed", packers.exl2, lambda module: ".layers." in module)
    with load(packed, dtype=dtype) as llm:
        assert divergence(llm.logits(IDS), reference(oracle(plain)))[1] < RELATIVE_ERROR[dtype]
        assert llm.generate([IDS], max_tokens=2, temperature=0, logit_bias={"7": 100})[0].token_ids == [7, 7]


def test_exl2_with_a_split_projection_and_its_own_head(tmp_path):
    plain = build(tmp_path / "plain", "glm4", {"head_dim": 16})
    with edit_tensors(plain) as tensors:
        split_rows(tensors, "gate_up_proj", {"gate_proj": 96, "up_proj": 96})
    packed = quantize(plain, tmp_path / "packed", packers.exl2, lambda module: "embed" not in module)
    with edit_json(packed / "config.json") as config, edit_tensors(plain) as tensors:
        config["tie_word_embeddings"] = True
        for mlp in ("model.layers.0.mlp", "model.layers.1.mlp"):
            halves = [tensors.pop(f"{mlp}.{half}_proj.weight") for half in ("gate", "up")]
            tensors[f"{mlp}.gate_up_proj.weight"] = np.vstack(halves)
    assert_matches(packed, reference(oracle(plain)))


def test_a_model_with_a_vision_tower_runs_on_text(tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        text_config=SIZES | {"model_type": "llama"},
        vision_config=vision | {"model_type": "clip_vision_model", "image_size": 8, "patch_size": 4},
    )
    plain = save(transformers.LlavaForConditionalGeneration(config), tmp_path / "plain")
    packed = quantize(plain, tmp_path / "packed", packers.awq, lambda m: "language_model.model.layers" in m)
    assert_matches(packed, reference(oracle(plain, transformers.LlavaForConditionalGeneration)))


@pytest.mark.parametrize("model_type", ["starcoder2", "mamba"])
def test_requests_take_turns_and_the_log_says_so(model_type, tmp_path, caplog):
    folder = build(tmp_path, model_type, MODELS[model_type])
    model, prompts = oracle(folder), [IDS[:30], IDS[:30], IDS[5:12]]
    with caplog.at_level(logging.WARNING, "qserve"), load(folder) as llm:
        results = llm.generate(prompts, max_tokens=4, temperature=0, ignore_eos=True)
    assert "one request at a time" in caplog.text and "whole text" not in caplog.text
    for prompt, result in zip(prompts, results):
        assert reference(model, prompt + result.token_ids)[-5:-1].argmax(1).tolist() == result.token_ids


@pytest.mark.parametrize("fault", ["raises", "forgets"])
def test_a_model_whose_cache_is_faulty_runs_without_it(fault, tmp_path, monkeypatch, caplog):
    folder, update = build(tmp_path, "starcoder2"), transformers.DynamicCache.update
    want = reference(oracle(folder))

    def faulty(self, keys, values, *others, **named):
        assert fault == "forgets" or not self.get_seq_length(1)
        return update(self, keys, values * (not self.get_seq_length(1)), *others, **named)

    monkeypatch.setattr(transformers.DynamicCache, "update", faulty)
    assert_matches(folder, want)
    assert "each step runs the whole text" in caplog.text


def test_a_model_that_sees_later_tokens_is_refused(tmp_path):
    with pytest.raises(QServeError, match="BertGenerationDecoder lets a token see later ones"):
        load(build(tmp_path, "bert-generation"))


def test_moshi_is_held_to_the_window_of_its_cache(tmp_path):
    folder = build(tmp_path, "moshi", {"sliding_window": 32, "ffn_dim": 64, "head_dim": 16})
    assert_matches(folder, reference(oracle(folder), IDS[:31]), ids=IDS[:31])
    with load(folder) as llm, pytest.raises(QServeError, match="32"):
        llm.logits(IDS)


def test_a_failure_in_a_later_step_is_one_line(tmp_path, monkeypatch):
    with load(build(tmp_path, "starcoder2")) as llm, pytest.raises(QServeError, match=r"cannot run.*ZeroDivisionError"):
        monkeypatch.setattr(transformers.Starcoder2Model, "forward", lambda *_, **__: 1 / 0)
        llm.logits(IDS)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda t: t.pop("model.layers.1.mlp.c_fc.weight"), "model.layers.1.mlp.c_fc.weight is missing"),
        (lambda t: t.update({"model.layers.0.extra.weight": np.ones(3, "f")}), "extra.weight is not part"),
        (lambda t: t.update({"model.norm.bias": np.ones(3, "f")}), r"model.norm.bias has shape \[3\]"),
    ],
)
def test_loading_is_strict(change, cause, tmp_path):
    folder = build(tmp_path, "starcoder2")
    with edit_tensors(folder) as tensors:
        change(tensors)
    with pytest.raises(QServeError, match=cause):
        load(folder)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"architectures": ["Starcoder2ForSequenceClassification"]}, "Starcoder2ForSequenceClassification"),
        ({"model_type": "nameless"}, "nameless"),
        ({"model_type": "t5", "architectures": ["T5ForConditionalGeneration"]}, "T5ForConditionalGeneration"),
        ({"model_type": "bert", "architectures": ["BertLMHeadModel"]}, "encoder"),
        ({"num_hidden_layers": 10**8}, "num_hidden_layers"),
        ({"intermediate_size": 10**9}, "tensors are missing"),
        ({"hidden_act": "nameless"}, "transformers cannot run Starcoder2ForCausalLM"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(settings, cause, tmp_path):
    with edit_json(build(tmp_path, "starcoder2") / "config.json") as config:
        config |= settings
    with pytest.raises(QServeError, match=cause):
        load(tmp_path)


def test_a_config_cannot_choose_the_attention_code(tmp_path):
    with edit_json(build(tmp_path, "starcoder2") / "config.json") as config:
        config |= {"attn_implementation": "no_such_kernel", "_attn_implementation": "no_such_kernel"}
    with load(tmp_path) as llm:
        assert llm.model.runner._model.config._attn_implementation == "eager"


@pytest.mark.parametrize(
    "option",
    [
        {"backend": "llvm"},
        {"backend": "triton"},
        {"kv_cache_dtype": "fp8"},
        {"kv_cache_memory_bytes": 1 << 20},
        {"max_num_seqs": 8},
        {"max_model_len": 65},
    ],
)
def test_an_option_that_cannot_be_honoured_is_an_error(option, tmp_path):
    with pytest.raises(QServeError, match=next(iter(option))):
        LLM(build(tmp_path, "starcoder2"), **option)


def test_code_runs_only_when_it_is_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder, mark = build(tmp_path / "loud", "llama"), tmp_path / "ran"
    want = 2 * reference(oracle(folder))
    (folder / "modeling_loud.py").write_text(f"{OWN_CODE}\nopen({str(mark)!r}, 'w').close()\n")
    with edit_json(folder / "config.json") as config:
        code = {"AutoConfig": "modeling_loud.LoudConfig", "AutoModelForCausalLM": "modeling_loud.LoudForCausalLM"}
        config |= {"model_type": "loud", "architectures": ["LoudForCausalLM"], "auto_map": code}
    with pytest.raises(QServeError, match=r"LoudForCausalLM.*--trust-remote-code"):
        load(folder)
    assert not mark.exists()
    assert_matches(folder, want, trust_remote_code=True)


def test_without_transformers_the_extra_is_named(tmp_path, monkeypatch):
    folder, find_spec = build(tmp_path, "starcoder2"), importlib.util.find_spec
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None if name == "transformers" else find_spec(name))
    with pytest.raises(QServeError, match=r"Starcoder2ForCausalLM.*qserve-llm\[transformers\]"):
        load(folder)
