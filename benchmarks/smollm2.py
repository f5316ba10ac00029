"""SmolLM2-135M-Instruct from the Hub as a GGUF file, with the tensors and tokenizer of llama.cpp's converter."""

from __future__ import annotations

import ctypes
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from safetensors.torch import load_file

from qserve_gguf.synthetic import add_settings

REPO = "HuggingFaceTB/SmolLM2-135M-Instruct"


def read_json(name: str) -> Any:
    return json.loads(Path(hf_hub_download(REPO, name)).read_text(encoding="utf-8"))


def read_weights() -> Iterator[tuple[str, NDArray[np.float32]]]:
    for name, tensor in sorted(load_file(hf_hub_download(REPO, "model.safetensors")).items()):
        yield name, tensor.float().numpy()


def interleave_halves(weight: NDArray[np.float32], head_dim: int) -> NDArray[np.float32]:
    """Reorder each head's rows: Hugging Face rotates (i, i + d/2), GGUF llama (2i, 2i + 1)."""
    order = np.arange(head_dim).reshape(2, -1).T.ravel()
    return weight.reshape(-1, head_dim, weight.shape[1])[:, order].reshape(weight.shape)


def add_model(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    head_dim = config["hidden_size"] // config["num_attention_heads"]
    writer.add_type("model")
    writer.add_name("SmolLM2 135M Instruct")
    writer.add_license("apache-2.0")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    add_settings(writer, config | {"head_dim": head_dim, "num_local_experts": 0})
    writer.add_vocab_size(config["vocab_size"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weight in read_weights():
        target = names.get_name(name, try_suffixes=(".weight",))
        if target is None:
            raise ValueError(f"{name}: no GGUF name for this tensor")
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            weight = interleave_halves(weight, head_dim)
        writer.add_tensor(target, weight if weight.ndim == 1 else weight.astype(np.float16))


def add_tokenizer(writer: gguf.GGUFWriter) -> None:
    tokenizer, settings = read_json("tokenizer.json"), read_json("tokenizer_config.json")
    ids: dict[str, int] = tokenizer["model"]["vocab"]
    tokens = sorted(ids, key=ids.__getitem__)
    special = {token["content"] for token in tokenizer["added_tokens"] if token["special"]}
    merges = [m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if t in special else gguf.TokenType.NORMAL for t in tokens])
    writer.add_token_merges(merges)
    writer.add_bos_token_id(ids[settings["bos_token"]])
    writer.add_eos_token_id(ids[settings["eos_token"]])
    writer.add_unk_token_id(ids[settings["unk_token"]])
    writer.add_pad_token_id(ids[settings["pad_token"]])
    writer.add_chat_template(settings["chat_template"])
    writer.add_add_space_prefix(False)
    writer.add_add_bos_token(False)


def write_q4_k_m(folder: Path) -> Path:
    import llama_cpp

    plain, quantized = folder / "F16.gguf", folder / "SmolLM2-135M-Instruct-Q4_K_M.gguf"
    writer = gguf.GGUFWriter(plain, "llama")
    add_model(writer, read_json("config.json"))
    add_tokenizer(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_K_M
    if llama_cpp.llama_model_quantize(bytes(plain), bytes(quantized), ctypes.byref(settings)):
        raise RuntimeError("llama.cpp could not quantize the model")
    plain.unlink()
    return quantized
