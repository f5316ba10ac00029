"""GGUF files for tests, written with the `gguf` package, and a converter that does what llama.cpp's does."""

import re

import gguf
import numpy as np
from tokenizers import pre_tokenizers

Type = gguf.GGMLQuantizationType
VOCAB = 272
ALPHABET = sorted(pre_tokenizers.ByteLevel.alphabet())


def write_gguf(path, metadata, tensors=None):
    """A tensor is an array, or a pair of its bytes and its type. Keys whose value is None are left out."""
    metadata = {key: value for key, value in metadata.items() if value is not None}
    writer = gguf.GGUFWriter(path, metadata.pop("general.architecture", "llama"))
    for key, value in metadata.items():
        if type(value) is int and value >= 0:
            writer.add_uint32(key, value)
        else:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in (tensors or {}).items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def byte_vocabulary(extra=(), merges=("Ġ Ġ",), size=0, **keys):
    """The keys of a byte-level tokenizer. `extra` holds pairs of a token and its type, with ids from 256 on."""
    typed = [*((letter, 1) for letter in ALPHABET), *extra, *((merge.replace(" ", ""), 1) for merge in merges)]
    typed += [(f"[PAD{index}]", 5) for index in range(len(typed), size)]
    tokens, types = map(list, zip(*typed))
    keys = {"model": "gpt2", "pre": "gpt-2", "tokens": tokens, "token_type": types, "merges": list(merges)} | keys
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def tiny_model(model_type, **settings):
    """A random transformers model in which every norm and bias matters."""
    import torch
    import transformers

    shape = {
        "vocab_size": VOCAB, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2,
        "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256,
        "pad_token_id": None, "bos_token_id": None, "eos_token_id": None,
    }  # fmt: skip
    config = transformers.AutoConfig.for_model(model_type, **shape | settings)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "norm" in name:
                parameter += 0.2 * torch.randn_like(parameter)
            else:
                parameter.normal_(0, parameter.shape[-1] ** -0.5)
    return model


def transformers_logits(model, ids):
    import torch

    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0].float().numpy()


def convert(model, architecture, keys=None):
    """The metadata and tensors of a model. `keys` are those of the architecture beyond the usual ones."""
    config = model.config
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    usual = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": head_dim,
        "attention.value_length": head_dim,
        "attention.layer_norm_rms_epsilon": getattr(config, "rms_norm_eps", None),
        "attention.layer_norm_epsilon": getattr(config, "layer_norm_eps", None),
        "rope.freq_base": float(rope["rope_theta"]),
    }
    metadata = {f"{architecture}.{key}": value for key, value in (usual | (keys or {})).items()}
    metadata |= {"general.architecture": architecture} | byte_vocabulary(size=config.vocab_size)

    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(kind, config.num_hidden_layers)
    tensors = {}
    for name, parameter in model.named_parameters():
        values = parameter.detach().numpy()
        if architecture in ("llama", "granite") and re.search(r"\.[qk]_proj\.", name):
            values = values.reshape(-1, 2, head_dim // 2, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)
        if architecture.startswith("gemma") and name.endswith("norm.weight"):
            values = values + 1
        if expert := re.fullmatch(r"model\.layers\.(\d+)\.mlp\.experts\.(gate_up|down)_proj", name):
            roles = expert[2].split("_")
            for role, part in zip(roles, np.split(values, len(roles), axis=1)):
                tensors[f"blk.{expert[1]}.ffn_{role}_exps.weight"] = part
        else:
            stored = names.get_name(name, (".weight", ".bias"))
            tensors[stored] = values.reshape(-1) if "gate_inp_shexp" in stored else values
    return metadata, tensors
