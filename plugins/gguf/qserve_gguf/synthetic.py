"""Random files for benchmarks. Blocks are made up directly, with no quantizing, and llama.cpp loads them too."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np

from qserve_core import Array
from qserve_kernels.synthetic import SPECIAL_TOKENS, byte_tokenizer

from .recipes import Recipe
from .tensor_types import BLOCK_TYPES, FLOAT_TYPES, BlockWeight

POOL_BLOCKS = 2048  # a tensor draws its blocks from so many
_SCALE_AT = {"Q2_K": 80, "Q3_K": 108, "Q6_K": 208}  # in the other types, the scale opens the block


class _Tensor(NamedTuple):
    module: str
    shape: tuple[int, ...]
    kind: str


def write_random(recipe: str, config: Mapping[str, Any], folder: Path) -> Path:
    """Write a Llama, or a Mixtral, holding one tensor in memory at a time."""
    heads = config["num_attention_heads"]
    defaults = {
        "head_dim": config["hidden_size"] // heads, "num_key_value_heads": heads, "num_local_experts": 0,
        "num_experts_per_tok": 2, "max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "rope_theta": 1e4,
    }  # fmt: skip
    stated = {**config, **(config.get("rope_parameters") or {})}
    config = defaults | {key: value for key, value in stated.items() if value is not None}
    path, tensors = folder / f"random-{recipe}.gguf", list(_tensors(recipe, config))
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{recipe}"])
    add_settings(writer, config)
    _add_tokenizer(writer, config["vocab_size"])
    for module, shape, name in tensors:
        kind = gguf.GGMLQuantizationType[name]
        byte_shape = gguf.quant_shape_to_byte_shape(shape, kind)
        writer.add_tensor_info(f"{module}.weight", byte_shape, np.dtype(np.uint8), math.prod(byte_shape), kind)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        generator = np.random.default_rng(0)
        for tensor in tensors:
            writer.write_tensor_data(_content(tensor, generator))
    finally:
        writer.close()  # type: ignore[no-untyped-call, unused-ignore]
    return path


def add_settings(writer: gguf.GGUFWriter, config: Mapping[str, Any]) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_rope_dimension_count(config["head_dim"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    if config["num_local_experts"]:
        writer.add_expert_count(config["num_local_experts"])
        writer.add_expert_used_count(config["num_experts_per_tok"])


def _add_tokenizer(writer: gguf.GGUFWriter, size: int) -> None:
    ids = byte_tokenizer(size - 1).get_vocab()
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([*sorted(ids, key=ids.__getitem__), "ĠĠ"])
    writer.add_token_merges(["Ġ Ġ"])  # llama.cpp needs at least one
    specials = len(SPECIAL_TOKENS)
    writer.add_token_types([gguf.TokenType.CONTROL] * specials + [gguf.TokenType.NORMAL] * (size - specials))
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(1)


def _tensors(name: str, config: Mapping[str, Any]) -> Iterator[_Tensor]:
    hidden, width, experts = config["hidden_size"], config["intermediate_size"], config["num_local_experts"]
    queries, keys = (config[heads] * config["head_dim"] for heads in ("num_attention_heads", "num_key_value_heads"))
    recipe = Recipe(name, config["num_hidden_layers"], queries // keys, experts)
    roles = {"token_embd": "output"} if config.get("tie_word_embeddings") else {n: n for n in ("token_embd", "output")}
    for module, role in roles.items():
        yield _Tensor(module, (config["vocab_size"], hidden), recipe.tensor_type(role, 0, hidden))
    yield _Tensor("output_norm", (hidden,), "F32")
    shapes = {
        "attn_q": (queries, hidden), "attn_k": (keys, hidden), "attn_v": (keys, hidden),
        "attn_output": (hidden, queries),
        "ffn_gate": (width, hidden), "ffn_up": (width, hidden), "ffn_down": (hidden, width),
    }  # fmt: skip
    for layer in range(recipe.layers):
        yield from (_Tensor(f"blk.{layer}.{norm}", (hidden,), "F32") for norm in ("attn_norm", "ffn_norm"))
        if experts:
            yield _Tensor(f"blk.{layer}.ffn_gate_inp", (experts, hidden), "F32")
        for role, shape in shapes.items():
            module, kind = f"blk.{layer}.{role}", recipe.tensor_type(role, layer, shape[1])
            stacked = experts and role.startswith("ffn")
            yield _Tensor(f"{module}_exps", (experts, *shape), kind) if stacked else _Tensor(module, shape, kind)


def _content(tensor: _Tensor, generator: np.random.Generator) -> Array:
    if len(tensor.shape) == 1:
        return np.ones(tensor.shape, np.float32)
    columns = tensor.shape[-1]
    values = BLOCK_TYPES[tensor.kind].values if tensor.kind in BLOCK_TYPES else math.gcd(columns, 64)
    picks = generator.integers(POOL_BLOCKS, size=math.prod(tensor.shape) // values)
    return _pool(tensor.kind, values, columns**-0.5).take(picks, axis=0)


@functools.lru_cache(32)
def _pool(name: str, values: int, deviation: float) -> Array:
    """Blocks, as [blocks, bytes], whose values have a mean of zero and the given deviation."""
    generator = np.random.default_rng(0)
    if name not in BLOCK_TYPES:
        floats = generator.normal(0, deviation, (POOL_BLOCKS, values))
        return floats.astype(FLOAT_TYPES[gguf.GGMLQuantizationType[name]]).view(np.uint8)
    kind, at = BLOCK_TYPES[name], _SCALE_AT.get(name, 0)
    blocks = generator.integers(256, size=(POOL_BLOCKS, kind.nbytes), dtype=np.uint8)
    middle = (2**kind.encoding.bits - 1) / 2 * (1 if kind.encoding.block else -1)  # Q5_1 adds its offset
    factors = [1.0, middle] if kind.encoding.offset == "min" else [1.0]
    scales = blocks[:, at : at + 2 * len(factors)].view(np.float16)
    scales[:] = factors
    unscaled = BlockWeight(kind, blocks).dequantize(np.arange(POOL_BLOCKS)).std()
    # Signs alternate, since any bias in the codes would add up over a row.
    spread = generator.uniform(0.5, 1.5, POOL_BLOCKS) * np.resize([1, -1], POOL_BLOCKS)
    scales[:] = np.outer(spread * deviation / unscaled, factors)
    return blocks
