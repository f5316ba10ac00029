"""A description of a checkpoint, from its headers."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from qserve_core import Encoding, LinearMethod, ModelSpec, Plain, QServeError, StoredTensor
from qserve_kernels.columns import stored_bytes
from qserve_kernels.runner import KvDtype

from ..model.placement import kv_bytes_per_token
from ..model.spec import UnknownArchitectureError, build_spec
from ..model.weights import ModelWeights, pull_weights
from ..options import Options
from ..source import Source, open_source
from ..text.load import source_tokenizer

_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")


class _Layout(NamedTuple):
    types: list[str]
    memory: int | None  # if it has a packed form


@dataclass
class _Modules:
    """The matrices whose names differ only in their numbers."""

    count: int = 0
    weights: int = 0
    stored: dict[str, int] = field(default_factory=dict)  # bytes by tensor, since stacked experts share one
    types: Counter[str] = field(default_factory=Counter)


def inspect_model(model: str | os.PathLike[str], options: Options) -> dict[str, Any]:
    """The report, as JSON values. A checkpoint that would not load is an error, as it is when serving."""
    source = open_source(model, options.quant, options.revision)
    checkpoint, plugin = source.checkpoint, source.detection.plugin
    tensors = checkpoint.tensors.values()
    report = {
        "path": str(checkpoint.path),
        "format": plugin.name,
        "reason": source.detection.reason,
        "files": sorted({tensor.file.name for tensor in tensors}),
        "stored_bytes": sum(tensor.nbytes for tensor in tensors),
        "dtypes": {
            "tensors": dict(Counter(tensor.dtype for tensor in tensors).most_common()),
            "activations": list(plugin.dtype_policy("cpu").supported),
        },
    }
    notes: list[str] = []
    config, rows = source.loader.config(), None
    try:
        spec = build_spec(config)
    except UnknownArchitectureError as error:
        report["architecture"] = str(config.get("model_type"))
        notes.append(f"{error}; it can run only through transformers")
    else:
        report |= _model(source, spec, options, notes)
        rows = spec.vocab_size
    report["tokenizer"] = _tokenizer(source, options, rows, notes)
    return report | {"notes": [*checkpoint.notes, *notes]}


def _model(source: Source, spec: ModelSpec, options: Options, notes: list[str]) -> dict[str, Any]:
    weights = pull_weights(source.loader, spec)
    groups, memory = _survey(weights, notes)
    matrices = sum(group.weights for group in groups.values())
    matrix_bytes = sum(sum(group.stored.values()) for group in groups.values())
    tied = weights.head.weight is weights.embedding
    if spec.tied and not tied:
        notes.append("the config ties the head to the embedding, but a head is stored, and is used")
    if not spec.fits_float16:
        notes.append("this family's activations overflow float16")
    return {
        "architecture": spec.architecture,
        "shape": _shape(spec),
        "parameters": matrices + sum(len(vector) for vector in weights.vectors.values()),
        "bits_per_weight": round(8 * matrix_bytes / matrices, 3),
        "modules": [
            {
                "name": name,
                "count": group.count,
                "weights": group.weights,
                "bits_per_weight": round(8 * sum(group.stored.values()) / group.weights, 3),
                "types": dict(group.types.most_common()),
            }
            for name, group in groups.items()
        ],
        "head": "tied to the embedding" if tied else "stored separately",
        "memory": _memory(spec, memory, options),
    }


def _shape(spec: ModelSpec) -> dict[str, int]:
    sizes = ("hidden_size", "mlp_size", "heads", "kv_heads", "head_dim", "vocab_size", "context")
    shape = {"layers": len(spec.layers)} | {name: getattr(spec, name) for name in sizes}
    if windows := [layer.window for layer in spec.layers if layer.window]:
        shape |= {"window": windows[0], "windowed_layers": len(windows)}
    if spec.experts:
        shape |= {"experts": spec.experts.count, "experts_per_token": spec.experts.top_k}
    return shape


def _survey(weights: ModelWeights, notes: list[str]) -> tuple[dict[str, _Modules], int]:
    """The groups of matrices, and the memory that a backend needs for all of them."""
    groups: dict[str, _Modules] = {}
    layouts: dict[Hashable, _Layout] = {}  # laying a weight out takes a while, and most layers are alike
    memory = unpacked = 0
    for name, method in weights.matrices.items():
        parts = {suffix: tensor for suffix, tensor in weights.sources[name].items() if suffix != "bias"}
        likeness = (method.rows, method.columns, *((suffix, part.dtype, part.shape) for suffix, part in parts.items()))
        if likeness not in layouts:
            layouts[likeness] = _layout(method, parts)
        layout = layouts[likeness]
        group = groups.setdefault(_NUMBER.sub("*", name.removesuffix(".weight")), _Modules())
        group.count += 1
        group.weights += method.rows * method.columns
        group.stored |= {part.name: part.nbytes for part in parts.values()}
        group.types.update(layout.types)
        memory += layout.memory or sum(part.nbytes for part in parts.values())
        unpacked += layout.memory is None
    if unpacked:
        notes.append(f"{unpacked} matrices have no packed form, so the tuned kernels cannot run them")
    return groups, memory


def _layout(method: LinearMethod, parts: Mapping[str, StoredTensor]) -> _Layout:
    packed = method.packed()
    if packed is None:
        return _Layout(sorted({part.dtype for part in parts.values()}), None)
    if parts.keys() == {"weight"}:  # the container names its type
        return _Layout([parts["weight"].dtype], stored_bytes(packed))
    return _Layout(sorted({_describe(segment.encoding) for segment in packed.segments}), stored_bytes(packed))


def _describe(encoding: Encoding | Plain) -> str:
    return encoding.dtype if isinstance(encoding, Plain) else f"{encoding.bits}-bit g{encoding.group}"


def _memory(spec: ModelSpec, weights: int, options: Options) -> dict[str, int]:
    context = options.max_model_len or spec.context
    if context > spec.context:
        raise QServeError(f"max_model_len is {context}, but the model's context is {spec.context}")
    wide: KvDtype = "float32" if options.activation_dtype == "float32" else "float16"
    cache = context * kv_bytes_per_token(spec, wide if options.kv_cache_dtype == "auto" else "fp8_e4m3")
    return {"context": context, "weight_bytes": weights, "kv_cache_bytes": cache, "total_bytes": weights + cache}


def _tokenizer(source: Source, options: Options, rows: int | None, notes: list[str]) -> dict[str, Any] | None:
    try:
        tokenizer = source_tokenizer(source, options.tokenizer)
    except QServeError as error:  # the weights can still run with another tokenizer
        notes.append(str(error))
        return None
    vocabulary, backend = tokenizer.vocabulary, tokenizer.backend
    stop_ids = sorted(index for index in vocabulary.stop_ids if 0 <= index < tokenizer.size)
    description = {
        "kind": _kind(backend),
        "tokens": tokenizer.size,
        "added_to_prompts": [backend.id_to_token(index) for index in tokenizer.encode("", add_special_tokens=True)],
        "stop_tokens": [backend.id_to_token(index) for index in stop_ids],
        "chat_templates": list(vocabulary.chat_templates),
    }
    notes.extend(_tokenizer_oddities(description, rows))
    return description


def _kind(backend: Any) -> str:
    model = type(backend.model).__name__
    if getattr(backend.model, "byte_fallback", False):
        return f"SentencePiece {model}"
    return f"byte-level {model}" if "ByteLevel" in repr(backend.decoder) else model


def _tokenizer_oddities(description: Mapping[str, Any], rows: int | None) -> Iterator[str]:
    tokens = description["tokens"]
    if rows and rows > tokens:
        yield f"the head has {rows - tokens} more rows than there are tokens; they are never sampled"
    if rows and rows < tokens:
        yield f"the tokenizer has {tokens - rows} more tokens than the embedding has rows"
    if not description["stop_tokens"]:
        yield "no token ends a generation"
    if not description["chat_templates"]:
        yield "there is no chat template, so only raw completions work"
