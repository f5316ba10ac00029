"""Split models against transformers and the zoo, and the splits that are refused."""

import time

import numpy as np
import pytest

import packers
from qserve import LLM, QServeError
from qserve.parallel import watch
from qserve.parallel.share import take_share
from qserve.source import open_source
from qserve_core import LinearMethod
from qserve_kernels.sharding import Shard
from threaded_ranks import leader, logits
from tiny_models import IDS, build, load, oracle, quantize, reference
from zoo_cases import CONTEXT, assert_matches_golden, golden, model_path

BIASES = {"attention_bias": True, "mlp_bias": True}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
MODELS = {
    "biases, and a tied head of odd size": ("llama", BIASES | {"tie_word_embeddings": True, "vocab_size": 263}, 3),
    "three KV heads": ("llama", {"hidden_size": 96, "num_attention_heads": 6, "num_key_value_heads": 3}, 2),
    "scaled residuals and logits": ("granite", BIASES | {"residual_multiplier": 0.4, "logits_scaling": 2.0}, 2),
    "norms after branches, and caps": ("gemma2", {"head_dim": 32, "final_logit_softcapping": 3.0}, 2),
    "parallel branches, and a norm for each head": ("cohere", {"use_qk_norm": True}, 3),
    "a shared expert": ("qwen2_moe", EXPERTS | {"shared_expert_intermediate_size": 80}, 2),
    "a norm over all heads": ("olmo2", {}, 2),
    "a norm over all heads, with unequal copies of keys": ("olmo2", {}, 3),
}  # fmt: skip
PLAIN = model_path("fp16-llama-bf16")


def assert_close(got, want):
    assert (np.linalg.norm(got - want, axis=1) / np.linalg.norm(want, axis=1)).max() < 1e-4


@pytest.mark.parametrize("name", MODELS)
def test_split_models_match_transformers(name, tmp_path):
    kind, settings, ranks = MODELS[name]
    want = reference(oracle(build(tmp_path, kind, settings)))
    for backend in ("torch", "llvm"):
        with leader([tmp_path] * ranks, backend=backend) as runner:
            assert_close(logits(runner, IDS), want)


@pytest.mark.parametrize(
    ("packer", "settings"),
    [
        pytest.param(lambda weight: packers.gptq(weight, act_order=True), {}, id="shuffled g_idx"),
        pytest.param(lambda weight: packers.gptq(weight, group=128), {}, id="three groups"),
        pytest.param(packers.exl2, {"hidden_size": 96, "intermediate_size": 96}, id="EXL2"),
    ],
)
def test_two_ranks_match_one_and_the_reference(packer, settings, tmp_path):
    folder = build(tmp_path / "plain", "llama", {"hidden_size": 128, "intermediate_size": 384} | settings)
    packed = quantize(folder, tmp_path / "packed", packer, lambda module: "proj" in module)
    with load(packed, "llvm") as alone, leader([packed] * 2) as runner:
        split = logits(runner, IDS)
        assert_close(split, alone.logits(IDS).numpy())
    assert_close(split, reference(oracle(folder)))


@pytest.mark.parametrize(
    ("case", "ranks"), [("fp16-sparsetral", 2), ("gguf-mixtral-q2_k-legacy", 2), ("exl2-llama-allwidths-padded", 4)]
)
def test_adapters_experts_and_a_padded_head(case, ranks):
    with leader([model_path(case)] * ranks, backend="torch", max_model_len=CONTEXT) as runner:
        assert_matches_golden(case, logits(runner, golden(case)["input_ids"].tolist()), "float32")


def test_logits_are_not_rounded_to_the_activation_dtype():
    with leader([PLAIN] * 2, backend="torch", dtype="bfloat16") as runner:
        got = logits(runner, golden("fp16-llama-bf16")["input_ids"].tolist())
    assert_matches_golden("fp16-llama-bf16", got, "bfloat16")
    assert (got.view(np.uint32) & 0xFFFF).astype(bool).mean() > 0.9


@pytest.mark.parametrize("case", ["gguf-llama-tied-q6_k", "exl2-llama-4.0bpw-h6", "gptq-llama-4bit-g128-actorder"])
def test_a_rank_holds_its_share_alone(case):
    whole, *halves = (take_share(open_source(model_path(case)), Shard(*at)) for at in ((0, 1), (0, 2), (1, 2)))
    assert all(half.nbytes < 0.6 * whole.nbytes for half in halves)
    assert all((half.weights.head.weight is half.weights.embedding) == ("tied" in case) for half in halves)


def test_ranks_agree_on_the_smallest_cache():
    with leader([PLAIN] * 2, {"kv_cache_memory_bytes": 100_000}, backend="torch") as runner:
        first, second = (rank.backend.settings for rank in runner.ranks)
    assert first == second and first.context == first.pages * 32 < 200


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        (model_path("gptq-llama-4bit-v2"), {}, "differ in their checkpoint"),
        (PLAIN, {"dtype": "bfloat16"}, "differ in their dtype"),
        (PLAIN, {"device": "größe"}, "rank 1 failed: device must be .* 'größe'"),
    ],
)
def test_a_rank_that_differs_or_cannot_load_is_named(model, options, cause):
    with pytest.raises(QServeError, match=cause), leader([PLAIN, model], options, backend="torch"):
        pass


def test_idle_ranks_wait_and_a_stuck_one_is_named(monkeypatch):
    with leader([PLAIN] * 3, backend="torch") as runner:
        monkeypatch.setattr(watch, "PATIENCE", 6)
        time.sleep(14 * watch.TICK)
        logits(runner, IDS[:1])
        runner.ranks[1].backend.run = lambda chunks: (runner.ranks[1].group.watch.ended.wait(), 1 / 0)
        with pytest.raises(QServeError, match=r"stuck for \d+ s on rank 1$"):
            logits(runner, IDS[:1])


def test_an_impossible_split_says_which_sizes_work():
    with pytest.raises(QServeError, match="4 attention heads; sizes from 1 to 4 work"):
        LLM(PLAIN, tensor_parallel_size=5)


def test_a_weight_with_no_packed_form_is_refused(monkeypatch):
    source = open_source(PLAIN)
    linear = source.loader.linear

    def opaque(module, rows, columns):
        packed = linear(module, rows, columns)
        return LinearMethod(rows, columns) if module.endswith("1.mlp.up_proj") else packed

    monkeypatch.setattr(source.loader, "linear", opaque)
    with pytest.raises(QServeError, match=r"layers\.1\.mlp\.up_proj\.weight cannot be split.*no packed form"):
        take_share(source, Shard(0, 2))


def test_a_model_that_runs_through_transformers_is_refused(tmp_path):
    with pytest.raises(QServeError, match="cannot honour tensor_parallel_size=2"):
        LLM(build(tmp_path, "gpt_neox"), tensor_parallel_size=2)
