"""Weights that only dequantize, or bring a kernel, on each backend."""

import contextlib
from functools import partial

import pytest
import torch

import packers
from folder_edits import values
from qserve_core import Kernel, LinearMethod, WeightLoader
from tiny_models import CPU_BACKENDS, IDS, assert_matches, build, oracle, quantize, reference
from triton_interpreter import HAS_TRITON, ON_GPU, interpreted

SOME = ("k_proj", "down_proj", "lm_head")
MODELS = {
    "phi3": {"tie_word_embeddings": True},
    "cohere": {"attention_bias": True},
    "qwen2_moe": {
        "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32,
    },
}  # fmt: skip


class Slow(LinearMethod):
    def __init__(self, source):
        super().__init__(source.rows, source.columns)
        self.source, self.calls = source, 0

    def dequantize(self, rows):
        self.calls += 1
        return self.source.dequantize(rows)


class OwnKernel(Slow):
    def packed(self):
        return self.source.packed()

    def kernel(self, target):
        weight = torch.from_numpy(values(self.source))

        def multiply(x):
            self.calls += 1
            assert x.dtype == getattr(torch, target.dtype)
            return x @ weight.T

        return Kernel(multiply)


def check(model_type, kind, chosen, backend, tmp_path, monkeypatch, ids=IDS, **options):
    plain = build(tmp_path / "plain", model_type, MODELS[model_type])
    packed = quantize(plain, tmp_path / "packed", partial(packers.gptq, act_order=True), lambda m: "proj" in m)
    linear, methods = WeightLoader.linear, {}

    def wrapped(self, module, rows, columns):
        method = linear(self, module, rows, columns)
        return methods.setdefault(module, kind(method)) if module.endswith(chosen) else method

    monkeypatch.setattr(WeightLoader, "linear", wrapped)
    assert_matches(packed, reference(oracle(plain), ids), backend, ids, **options)
    always_run = [method for module, method in methods.items() if "embed" not in module and ".experts." not in module]
    assert all(method.calls for method in always_run)


@pytest.mark.parametrize("backend", CPU_BACKENDS)
@pytest.mark.parametrize("chosen", [("",), SOME], ids=["all", "some"])
@pytest.mark.parametrize("kind", [Slow, OwnKernel])
@pytest.mark.parametrize("model_type", MODELS)
def test_a_plugins_own_methods_are_used(model_type, kind, chosen, backend, tmp_path, monkeypatch):
    check(model_type, kind, chosen, backend, tmp_path, monkeypatch)


@pytest.mark.skipif(not HAS_TRITON, reason="Triton is missing")
@pytest.mark.parametrize(("model_type", "kind"), [("phi3", OwnKernel), ("qwen2_moe", Slow)])
def test_they_are_used_on_triton(model_type, kind, tmp_path, monkeypatch):
    with contextlib.nullcontext() if ON_GPU else interpreted():
        check(model_type, kind, SOME, "triton", tmp_path, monkeypatch, IDS[:6], device="cuda" if ON_GPU else "cpu")
