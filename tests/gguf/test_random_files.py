"""The writers of random files for benchmarks."""

import gguf
import pytest

from qserve import LLM
from qserve_core import installed_plugins

WRITERS = installed_plugins().plugin("gguf").call("qserve_random_writers")
CONFIG = {
    "hidden_size": 256, "intermediate_size": 288, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "vocab_size": 300,
}  # fmt: skip


@pytest.mark.parametrize(("variant", "experts"), [*((variant, 0) for variant in WRITERS), ("Q4_K_M", 8)])
def test_a_random_model_has_logits_of_about_one(tmp_path, variant, experts):
    path = WRITERS[variant](CONFIG | {"num_local_experts": experts}, tmp_path)
    with LLM(path, backend="torch", dtype="float32") as llm:
        assert llm.source.loader.config()["model_type"] == ("mixtral" if experts else "llama")
        assert 0.5 < llm.logits(llm.tokenizer.encode("A packed weight")).std() < 2


def test_the_usual_variant_mixes_types_as_llama_quantize_does_for_smollm2(tmp_path):
    name, write = next(iter(WRITERS.items()))
    shape = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 30, "tie_word_embeddings": True}
    tensors = gguf.GGUFReader(write(CONFIG | shape, tmp_path)).tensors
    types = {tensor.name.removesuffix(".weight"): tensor.tensor_type.name for tensor in tensors}
    wider = {0, 1, 2, 5, 8, 11, 14, 17, 20, 23, 26, 27, 28, 29}
    assert (name, types["token_embd"], "output" in types) == ("Q4_K_M", "Q8_0", False)
    for layer in range(30):
        got = [types[f"blk.{layer}.{module}"] for module in ("attn_q", "attn_v", "ffn_down")]
        assert got == (["Q5_0", "Q8_0", "Q6_K"] if layer in wider else ["Q5_0", "Q5_0", "Q4_K"])
