"""Tiny random models, saved and run by transformers, which is the oracle."""

import shutil

import numpy as np
import torch
import transformers

from folder_edits import edit_tensors
from qserve import LLM
from qserve_kernels.synthetic import byte_tokenizer
from zoo_cases import divergence

VOCABULARY = 260
IDS = np.random.default_rng(0).integers(2, VOCABULARY - 4, 40).tolist()
SIZES = {
    "vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64,
    "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None,
}  # fmt: skip
CPU_BACKENDS = ("torch", "llvm")
transformers.logging.disable_progress_bar()


def save(model, folder, **options):
    """Save a model with every parameter random, norms and biases too."""
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        parameter.data = noise / parameter.shape[-1] ** 0.5 if parameter.ndim > 1 else parameter.data + 0.3 * noise
    model.save_pretrained(folder, **options)
    byte_tokenizer(VOCABULARY).save(str(folder / "tokenizer.json"))
    return folder


def build(folder, model_type, settings=(), **options):
    config = transformers.AutoConfig.for_model(model_type, **SIZES | dict(settings))
    return save(transformers.AutoModelForCausalLM.from_config(config), folder, **options)


def oracle(folder, loader=transformers.AutoModelForCausalLM):
    model, report = loader.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager",
        output_loading_info=True,
    )  # fmt: skip
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return model


@torch.inference_mode()
def reference(model, ids=IDS):
    return model(torch.tensor([ids]), use_cache=False).logits[0].numpy()


def load(folder, backend="torch", **options):
    """Steps are short, so that a prompt also reads the cache."""
    usual = {"dtype": "float32", "device": "cpu", "max_num_batched_tokens": 24, "threads": 1}
    return LLM(folder, backend=backend, **usual | options)


def assert_matches(folder, want, backend="torch", ids=IDS, **options):
    with load(folder, backend, **options) as llm:
        got = llm.logits(ids).numpy()
    errors = np.linalg.norm(got - want, axis=1) / np.linalg.norm(want, axis=1)
    assert errors.max() < 1e-4, (backend, errors.max(), divergence(got, want))


def quantize(folder, target, packer, chosen):
    """Copy `folder` to `target` with the chosen matrices packed, and leave in `folder` the values they stand for."""
    shutil.copytree(folder, target)
    with edit_tensors(folder) as plain, edit_tensors(target) as packed:
        for name, weight in plain.items():
            module = name.removesuffix(".weight")
            if weight.ndim == 2 and "norm" not in name and chosen(module):
                tensors, plain[name] = packer(packed.pop(name))
                packed |= {f"{module}.{suffix}": array for suffix, array in tensors.items()}
    return target


def split_rows(tensors, fused, parts):
    """Replace each fused weight by its parts, which are given as names and row counts."""
    for name in [name for name in tensors if name.endswith(f".{fused}.weight")]:
        pieces = np.split(tensors.pop(name), np.cumsum([*parts.values()])[:-1])
        tensors |= {name.replace(fused, part): piece for part, piece in zip(parts, pieces)}
