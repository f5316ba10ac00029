"""Writing any checkpoint as a plain Hugging Face folder."""

from __future__ import annotations

import contextlib
import json
import os
import re
import secrets
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from qserve_core import FLOAT_NAMES, FloatName, Floats, LinearMethod, ModelSpec, QServeError, Vocabulary, read_json

from ..model.spec import build_spec, find_architecture, text_config
from ..model.weights import ModelWeights, pull_weights
from ..options import Options
from ..source import Source, open_source
from ..text.load import source_tokenizer
from .tensor_file import LazyTensor, data_bytes, write_tensors

SLAB_VALUES = 1 << 20
_TEXT_TOWER = re.compile(r"^language_model\.|(?<=^model\.)language_model\.")
_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
_FUSED_FAMILIES = ("phi3",)
# The families that have a switch in their config for the biases of each part of a layer
_BIAS_SWITCHES = {
    "self_attn": ("attention_bias", "llama qwen3 qwen3_moe gemma gemma2 gemma3_text cohere cohere2 granite olmo2"),
    "mlp": ("mlp_bias", "llama granite"),
}
_ALWAYS_BIASED = {"qwen2": _FUSED["qkv_proj"], "qwen2_moe": _FUSED["qkv_proj"], "qwen2idae": _FUSED["qkv_proj"]}


def export_model(model: str | os.PathLike[str], out: Path, options: Options) -> FloatName:
    """Write the folder `out`, which must be new or empty, and give the dtype of its weights."""
    try:
        if os.path.lexists(out) and not (out.is_dir() and not any(out.iterdir())):
            raise QServeError(f"{out} exists already, and export never overwrites; name a new or empty folder")
        source = open_source(model, options.quant, options.revision)
        if out.resolve().is_relative_to(source.checkpoint.path.resolve()):
            raise QServeError(f"{out} is inside the checkpoint, which qserve never writes to")
        with _staged(out) as folder:
            return _write(source, folder, options)
    except OSError as error:
        raise QServeError(f"cannot write {out}: {error.strerror}") from None


@contextlib.contextmanager
def _staged(out: Path) -> Iterator[Path]:
    """A hidden folder whose files reach `out` only once all of them are written."""
    exists = out.is_dir()  # then it may be a mount point or the working directory, so it must stay
    stage = (out if exists else out.parent) / f".export-{secrets.token_hex(4)}"
    stage.mkdir(parents=True)
    try:
        yield stage
        if not exists:
            stage.rename(out)
        elif any(file != stage for file in out.iterdir()):
            raise QServeError(f"{out} is no longer empty, and export never overwrites")
        else:
            for file in sorted(stage.iterdir(), key=lambda file: file.name == "config.json"):
                file.rename(out / file.name)
    finally:
        shutil.rmtree(stage, ignore_errors=True)


def _write(source: Source, folder: Path, options: Options) -> FloatName:
    spec = build_spec(source.loader.config())
    weights = pull_weights(source.loader, spec)
    vocabulary = source_tokenizer(source, options.tokenizer).vocabulary
    tensors = _as_transformers_fuses(_tensors(weights, spec), spec)
    switches = _complete_biases(tensors, spec)
    dtype = _dtype(source, options)
    needed, free = data_bytes(tensors.values(), dtype), shutil.disk_usage(folder).free
    if needed > free:
        raise QServeError(f"the export needs {needed:,} bytes of disk space, and {free:,} are free")

    runs_in = "bfloat16" if dtype == "float16" and not spec.fits_float16 else dtype
    config = _plain_config(source.loader.config()) | switches | {"dtype": runs_in, "torch_dtype": runs_in}
    config["tie_word_embeddings"] = weights.head.weight is weights.embedding
    _write_json(folder / "config.json", config)
    origin = source.checkpoint.path
    stops = {"eos_token_id": sorted(vocabulary.stop_ids)} if vocabulary.stop_ids else {}
    _write_json(folder / "generation_config.json", read_json(origin / "generation_config.json") | stops)
    for code in origin.glob("*.py") if "auto_map" in config else ():
        shutil.copyfile(code, folder / code.name)
    _write_tokenizer(vocabulary, folder)
    write_tensors(folder / "model.safetensors", tensors, dtype)
    return dtype


def _dtype(source: Source, options: Options) -> FloatName:
    """Unquantized weights keep their dtype. Quantized ones lose least in float16, of the 16-bit types."""
    stored = {tensor.dtype for tensor in source.checkpoint.tensors.values() if len(tensor.shape) > 1}
    narrowest = stored - {"float32"} or stored  # routers are often wider than the rest
    wanted = narrowest if options.dtype == "auto" else {options.activation_dtype}
    return next((name for name in FLOAT_NAMES if wanted == {name}), "float16")


def _plain_config(config: Mapping[str, Any]) -> dict[str, Any]:
    text = {key: value for key, value in text_config(config).items() if key != "quantization_config"}
    if config.get("text_config"):  # the other towers are left behind
        row = find_architecture(text)
        text |= {"architectures": [row.classes[0]], "model_type": row.model_type}
    return text


def _matrix(method: LinearMethod) -> LazyTensor:
    def slabs() -> Iterator[Floats]:
        step = max(1, SLAB_VALUES // method.columns)
        for start in range(0, method.rows, step):
            yield method.dequantize(np.arange(start, min(start + step, method.rows)))

    return LazyTensor((method.rows, method.columns), slabs)


def _vector(values: Floats) -> LazyTensor:
    return LazyTensor(values.shape, lambda: [values])


def _tensors(weights: ModelWeights, spec: ModelSpec) -> dict[str, LazyTensor]:
    tensors = {name: _matrix(method) for name, method in weights.matrices.items()}
    for name, values in weights.vectors.items():
        by_head = spec.qk_norm == "head" and name.endswith((".q_norm.weight", ".k_norm.weight"))
        tensors[name] = _vector(_head_norm(name, values, spec) if by_head else values)
    return {_TEXT_TOWER.sub("", name): tensor for name, tensor in tensors.items()}


def _head_norm(name: str, values: Floats, spec: ModelSpec) -> Floats:
    """Command-R has a row for each head. The other families share one, which some quantizers repeat."""
    rows = values.reshape(-1, spec.head_dim)
    if spec.norm == "layer":
        return np.resize(rows, (spec.heads if ".q_norm." in name else spec.kv_heads, spec.head_dim))
    if (rows != rows[0]).any():
        raise QServeError(f"{name} differs from head to head, which transformers' {spec.architecture} cannot hold")
    return values[: spec.head_dim]


def _as_transformers_fuses(tensors: dict[str, LazyTensor], spec: ModelSpec) -> dict[str, LazyTensor]:
    """Quantizers split and fuse projections as they like, but transformers knows one way for each family."""
    for name in list(tensors):
        parent, _, leaf = name.rpartition(".")[0].rpartition(".")
        suffix = name.rpartition(".")[2]
        for fused, parts in _FUSED.items():
            names = [f"{parent}.{part}.{suffix}" for part in parts]
            if spec.architecture in _FUSED_FAMILIES:
                if leaf == parts[0] and all(part in tensors for part in names):
                    tensors[f"{parent}.{fused}.{suffix}"] = _stacked([tensors.pop(part) for part in names])
            elif leaf == fused:
                whole = tensors.pop(name)
                shares = (spec.heads, spec.kv_heads, spec.kv_heads) if fused == "qkv_proj" else (1, 1)
                ends = (np.cumsum([0, *shares]) * whole.shape[0] // sum(shares)).tolist()
                tensors |= {part: _cut(whole, start, stop) for part, start, stop in zip(names, ends, ends[1:])}
    return tensors


def _stacked(parts: list[LazyTensor]) -> LazyTensor:
    shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
    return LazyTensor(shape, lambda: (piece for part in parts for piece in part.pieces()))


def _cut(whole: LazyTensor, start: int, stop: int) -> LazyTensor:
    def pieces() -> Iterator[Floats]:
        at = 0
        for piece in whole.pieces():
            if at < stop and at + len(piece) > start:
                yield piece[max(start - at, 0) : stop - at]
            at += len(piece)

    return LazyTensor((stop - start, *whole.shape[1:]), pieces)


def _complete_biases(tensors: dict[str, LazyTensor], spec: ModelSpec) -> dict[str, bool]:
    """Add the zero biases that transformers expects, and give the config keys that make it read them all.

    qserve applies any bias that is stored, whereas transformers would drop one that its config does not announce.
    """
    projections = [name.removesuffix(".weight") for name in tensors if name.endswith("_proj.weight")]
    expected = {name for name in projections if name.endswith(_ALWAYS_BIASED.get(spec.architecture, ()))}
    switches = {}
    for part, (key, families) in _BIAS_SWITCHES.items():
        if spec.architecture in families.split():
            members = [name for name in projections if f".{part}." in name]
            switches[key] = any(f"{name}.bias" in tensors for name in members)
            expected.update(members if switches[key] else ())
    for name in tensors:
        if name.endswith(".bias") and name.removesuffix(".bias") not in expected:
            raise QServeError(
                f"transformers' {spec.architecture} has no place for {name}, so its output would be wrong"
            )
    for name in sorted(expected):
        tensors.setdefault(f"{name}.bias", _vector(np.zeros(tensors[f"{name}.weight"].shape[0], np.float32)))
    return switches


def _write_tokenizer(vocabulary: Vocabulary, folder: Path) -> None:
    (folder / "tokenizer.json").write_text(vocabulary.tokenizer.to_str(), encoding="utf-8")
    # This class takes tokenizer.json as it is; a family's own would replace parts of it.
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
    templates = vocabulary.chat_templates
    if templates.keys() == {"default"}:
        (folder / "chat_template.jinja").write_text(templates["default"], encoding="utf-8", newline="")
    elif templates:  # their names are untrusted, so they do not become file names
        settings["chat_template"] = [{"name": name, "template": text} for name, text in templates.items()]
    _write_json(folder / "tokenizer_config.json", {**vocabulary.special_tokens, **settings})


def _write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
