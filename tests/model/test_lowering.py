"""Weights that only dequantize, or bring a kernel, on each backend."""

from functools import partial

import pytest
import torch

import packers
from folder_edits import values
from qserve_core import Kernel, LinearMethod, WeightLoader
from tiny_models import CPU_BACKENDS, assert_matches, build, oracle, quantize, reference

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


@pytest.mark.parametrize("backend", CPU_BACKENDS)
@pytest.mark.parametrize("chosen", [("",), ("k_proj", "down_proj", "lm_head")], ids=["all", "some"])
@pytest.mark.parametrize("kind", [Slow, OwnKernel])
@pytest.mark.parametrize("model_type", MODELS)
def test_a_plugins_own_methods_are_used(model_type, kind, chosen, backend, tmp_path, monkeypatch):
    plain = build(tmp_path / "plain", model_type, MODELS[model_type])
    packed = quantize(plain, tmp_path / "packed", partial(packers.gptq, act_order=True), lambda m: "proj" in m)
    linear, methods = WeightLoader.linear, {}

    def wrapped(self, module, rows, columns):
        method = linear(self, module, rows, columns)
        return methods.setdefault(module, kind(method)) if module.endswith(chosen) else method

    monkeypatch.setattr(WeightLoader, "linear", wrapped)
    assert_matches(packed, reference(oracle(plain)), backend)
    always_run = [method for module, method in methods.items() if "embed" not in module and ".experts." not in module]
    assert all(method.calls for method in always_run)
