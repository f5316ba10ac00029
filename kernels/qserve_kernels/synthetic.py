"""Random Llama checkpoints for benchmarks. A plugin's writer only says how to store one matrix."""

from __future__ import annotations

import functools
import json
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from qserve_core import Array, FloatName, Indices, QServeError

from .bits import pack_down

if TYPE_CHECKING:
    import tokenizers

SPECIAL_TOKENS = ("<s>", "</s>")
_POOL = 1_000_003  # drawing every plain value would take longer than writing it; a prime keeps rows apart


@dataclass(frozen=True)
class Matrix:
    """A [rows, columns] weight to be made up. The same module always gets the same numbers."""

    module: str
    rows: int
    columns: int
    source: str  # names its input, which q, k and v share, as do gate and up

    @property
    def deviation(self) -> float:
        """The standard deviation of weights that keep activations near one."""
        return float(self.columns**-0.5)

    def words(self, *shape: int) -> Array:
        """Random bits, as int32."""
        return _generator(f"{self.module} {shape}").integers(2**32, size=shape, dtype=np.uint32).view(np.int32)

    def codes(self, width: int, inputs: int, outputs: int) -> Array:
        """Int32 words that pack `inputs` codes down each of `outputs` columns, with a mean of 2**(width - 1)."""
        pool, units = _code_pool(width), -(-inputs // 32)
        start = _generator(f"{self.module} {width}").integers(pool.shape[1])
        planes = [np.resize(np.roll(plane, start), (units, outputs)) for plane in pool]
        return np.stack(planes, 1).reshape(-1, outputs)[: -(-inputs * width // 32)]

    def scales(self, width: int, *shape: int) -> Array:
        """Float16 scales under which uniform codes of `width` bits have about the right deviation."""
        spread = _generator(self.module).random(shape, np.float32) + 0.5
        return np.asarray(spread * (self.deviation * 12**0.5 / 2**width), np.float16)

    def permutation(self) -> Indices:
        """An order of the inputs. As in a calibrated model, it depends on `source` alone."""
        return _generator(self.source).permutation(self.columns).astype(np.int32)

    def plain(self, dtype: FloatName = "float16") -> dict[str, Array]:
        count = self.rows * self.columns
        pool = _generator(self.module).standard_normal(min(count, _POOL), np.float32) * self.deviation
        return {"weight": np.resize(pool.astype(dtype), (self.rows, self.columns))}


Store: TypeAlias = Callable[[Matrix], Mapping[str, Array]]  # a matrix's tensors, by suffix


def write_random(
    config: Mapping[str, Any],
    folder: Path,
    store: Store | None = None,
    *,
    head: Store | None = None,
    quantization: Mapping[str, Any] | None = None,
    dtype: FloatName = "float16",
) -> Path:
    """Write a whole Hugging Face folder, holding one layer in memory at a time.

    `store` makes the layers' matrices and `head` the head; what neither makes is plain `dtype`, or tied.
    """
    from safetensors.numpy import save_file

    count = config["num_hidden_layers"] + 2
    files: dict[str, str] = {}
    for number, shard in enumerate(_shards(config, store, head, dtype), 1):
        name = f"model-{number:05}-of-{count:05}.safetensors"
        save_file(shard, folder / name, {"format": "pt"})
        files |= dict.fromkeys(shard, name)
        shard.clear()
    settings = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", **config}
    settings |= {"dtype": dtype, "torch_dtype": dtype, "bos_token_id": 0, "eos_token_id": 1}
    documents = {
        "config.json": settings | ({"quantization_config": quantization} if quantization else {}),
        "model.safetensors.index.json": {"metadata": {}, "weight_map": files},
        "tokenizer_config.json": dict(zip(("bos_token", "eos_token"), SPECIAL_TOKENS)),
    }
    for name, content in documents.items():
        (folder / name).write_text(json.dumps(content, indent=2), encoding="utf-8")
    byte_tokenizer(config["vocab_size"]).save(str(folder / "tokenizer.json"), pretty=False)
    return folder


def byte_tokenizer(size: int) -> tokenizers.Tokenizer:
    """`SPECIAL_TOKENS`, a token for each byte, and then fillers that decode to short words."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    tokens = [*SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    if size < len(tokens):
        raise QServeError(f"a random checkpoint needs a vocabulary of at least {len(tokens)} tokens, not {size}")
    tokens += [f"Ġt{index}" for index in range(len(tokens), size)]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(SPECIAL_TOKENS))
    return tokenizer


def _generator(name: str) -> np.random.Generator:
    return np.random.default_rng(zlib.crc32(name.encode()))


@functools.cache
def _code_pool(width: int) -> Array:
    # Without code 0 the weights have a mean of zero. Any other mean adds up over a row, and overflows float16.
    return pack_down(_generator("codes").integers(1, 2**width, (32, 65537), np.uint8), width)


def _shards(
    config: Mapping[str, Any], store: Store | None, head: Store | None, dtype: FloatName
) -> Iterator[dict[str, Array]]:
    hidden, width, heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
    head_dim = config.get("head_dim") or hidden // heads
    queries, keys = heads * head_dim, (config.get("num_key_value_heads") or heads) * head_dim
    shapes = {
        "self_attn.q_proj": (queries, hidden, "attention"),
        "self_attn.k_proj": (keys, hidden, "attention"),
        "self_attn.v_proj": (keys, hidden, "attention"),
        "self_attn.o_proj": (hidden, queries, "heads"),
        "mlp.gate_proj": (width, hidden, "mlp"),
        "mlp.up_proj": (width, hidden, "mlp"),
        "mlp.down_proj": (hidden, width, "gated"),
    }

    def tensors(matrix: Matrix, how: Store | None) -> dict[str, Array]:
        stored = how(matrix) if how else matrix.plain(dtype)
        return {f"{matrix.module}.{suffix}": np.ascontiguousarray(array) for suffix, array in stored.items()}

    def norms(*modules: str) -> dict[str, Array]:
        return {f"{module}.weight": np.ones(hidden, dtype) for module in modules}

    yield tensors(Matrix("model.embed_tokens", config["vocab_size"], hidden, "tokens"), None)
    for layer in (f"model.layers.{index}" for index in range(config["num_hidden_layers"])):
        shard = norms(f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm")
        for name, (rows, columns, source) in shapes.items():
            shard |= tensors(Matrix(f"{layer}.{name}", rows, columns, f"{layer}.{source}"), store)
        yield shard
    tied = config.get("tie_word_embeddings") and not head
    yield norms("model.norm") | ({} if tied else tensors(Matrix("lm_head", config["vocab_size"], hidden, "end"), head))
