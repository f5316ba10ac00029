"""The `WeightLoader`: Hugging Face's names and conventions over a GGUF file's."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from qserve_core import Checkpoint, Floats, Indices, LinearMethod, PackedWeight, Vocabulary, WeightLoader

from .families import Family, build_config, find_family
from .metadata import Metadata
from .tensor_types import BLOCK_TYPES, BlockWeight

_OUTER_MODULES = {"model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output"}
_LAYER_MODULES = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.qkv_proj": "attn_qkv",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "mlp.gate": "ffn_gate_inp",
    "block_sparse_moe.gate": "ffn_gate_inp",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "mlp.shared_expert.gate_proj": "ffn_gate_shexp",
    "mlp.shared_expert.up_proj": "ffn_up_shexp",
    "mlp.shared_expert.down_proj": "ffn_down_shexp",
}
_EXPERT_MODULES = {
    "gate_proj": "ffn_gate", "up_proj": "ffn_up", "down_proj": "ffn_down", "gate_up_proj": "ffn_gate_up",
    "w1": "ffn_gate", "w3": "ffn_up", "w2": "ffn_down",
}  # fmt: skip
_LAYER = re.compile(r"model\.layers\.(\d+)\.(.+)")
_EXPERT = re.compile(r"model\.layers\.(\d+)\.\w+\.experts\.(\d+)\.(\w+)")


class GgufLoader(WeightLoader):
    """The architecture is looked at only when the model is asked for, so any file can lend its tokenizer."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self._metadata = Metadata(checkpoint.config, checkpoint.path)

    @functools.cached_property
    def _family(self) -> Family:
        return find_family(self._metadata)[0]

    @functools.cached_property
    def _config(self) -> Mapping[str, Any]:
        return build_config(*find_family(self._metadata), self.checkpoint)

    def config(self) -> Mapping[str, Any]:
        return self._config

    def vocabulary(self) -> Vocabulary:
        from .vocabulary import read_vocabulary

        return read_vocabulary(self._metadata, self.checkpoint.notes)

    def stored_name(self, module: str) -> str:
        modules = self.checkpoint.modules
        if (expert := _EXPERT.fullmatch(module)) and expert[3] in _EXPERT_MODULES:
            stem = f"blk.{expert[1]}.{_EXPERT_MODULES[expert[3]]}"
            return f"{stem}.{expert[2]}" if f"{stem}.0" in modules else f"{stem}_exps"  # early files are not stacked
        layer = _LAYER.fullmatch(module)
        if not layer:
            return _OUTER_MODULES.get(module, module)
        block, name = f"blk.{layer[1]}", layer[2]
        if name == "post_attention_layernorm" and self._family.post_norms:
            return f"{block}.post_attention_norm"
        if name == "mlp.gate_up_proj" and self._family.model_type == "phi3" and f"{block}.ffn_gate" not in modules:
            return f"{block}.ffn_up"
        return f"{block}.{_LAYER_MODULES.get(name, name)}"

    def linear(self, module: str, rows: int, columns: int) -> LinearMethod:
        stored = self.stored_name(module)
        tensor = self.checkpoint.take(f"{stored}.weight")
        if stored.endswith("_exps") and (expert := _EXPERT.fullmatch(module)):
            count = self._config.get("num_experts") or self._config["num_local_experts"]
            data = self.checkpoint.take(tensor.name, shape=(count, rows, columns)).read()[int(expert[2])]
        else:
            shape = (columns,) if rows == 1 and len(tensor.shape) == 1 else (rows, columns)
            data = self.checkpoint.take(tensor.name, shape=shape).read().reshape(rows, -1)
        kind = BLOCK_TYPES.get(tensor.dtype)
        method = BlockWeight(kind, data) if kind else PackedWeight.from_values(data)
        order = self._original_order(module, rows)
        return method if order is None else method.take_rows(order)

    def vector(self, module: str, suffix: str, *sizes: int) -> Floats:
        values = super().vector(module, suffix, *sizes)
        if suffix == "weight":
            return values - np.float32(self._family.norm_offset)
        order = self._original_order(module, len(values))
        return values if order is None else values[order]

    def _original_order(self, module: str, rows: int) -> Indices | None:
        """The stored row of each original row, where the converter has made a head's rotary pairs adjacent."""
        name = module.rpartition(".")[2]
        if not self._family.permuted or name not in ("q_proj", "k_proj", "qkv_proj"):
            return None
        head_dim = self._config["head_dim"]
        turned = int(head_dim * self._config.get("partial_rotary_factor", 1))
        order = np.arange(rows).reshape(-1, head_dim)
        heads = order[: -self._config["num_key_value_heads"]] if name == "qkv_proj" else order
        heads[:] = heads[:, np.r_[0:turned:2, 1:turned:2, turned:head_dim]]
        return order.reshape(-1)
