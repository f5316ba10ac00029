"""Which type llama-quantize gives each matrix of a Llama or a Mixtral, under each of its common recipes."""

from __future__ import annotations

from dataclasses import dataclass

from .tensor_types import BLOCK_TYPES

# The type of most matrices
RECIPES = {
    "Q4_K_M": "Q4_K", "Q4_0": "Q4_0", "Q8_0": "Q8_0", "Q2_K": "Q2_K", "Q6_K": "Q6_K",
    "IQ4_XS": "IQ4_XS", "IQ2_M": "IQ2_S", "F16": "F16", "BF16": "BF16",
}  # fmt: skip
_SHORT_BLOCKS = {"Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}  # the other types of 256 fall back to IQ4_NL


@dataclass(frozen=True)
class Recipe:
    name: str
    layers: int
    queries_per_key: int
    experts: int

    def tensor_type(self, role: str, layer: int, columns: int) -> str:
        """`role` is a name such as `ffn_down`. An embedding that is also the head has the role `output`."""
        if RECIPES[self.name] not in BLOCK_TYPES:
            return self.name
        wish = self._exceptions(layer).get(role) or RECIPES[self.name]
        if columns % BLOCK_TYPES[wish].values == 0:
            return wish
        if columns % 32:
            return "F16"
        return "Q8_0" if role == "output" else _SHORT_BLOCKS.get(wish, "IQ4_NL")

    def _exceptions(self, layer: int) -> dict[str, str | None]:
        eighth, grouped, mixtral = self.layers // 8, self.queries_per_key >= 4, self.experts == 8
        early = layer < eighth
        if self.name == "IQ2_M":
            return {
                "output": "Q5_K",
                "token_embd": "IQ3_S",
                "attn_v": "Q4_K" if grouped or self.experts >= 4 else "IQ3_S",
                "attn_k": "Q4_K" if mixtral else None,
                "attn_output": "Q5_K" if mixtral else "IQ3_S",
                "ffn_down": "IQ3_S" if early else None,
            }
        chosen: dict[str, str | None] = {"output": "Q8_0" if self.name == "Q8_0" else "Q6_K"}
        if self.name == "Q4_K_M" and (early or layer >= 7 * self.layers // 8 or (layer - eighth) % 3 == 2):
            chosen |= {"attn_v": "Q6_K", "ffn_down": "Q6_K"}
        if self.name == "Q2_K":
            chosen |= {"attn_v": "Q4_K" if grouped else "Q3_K", "attn_output": "Q3_K", "ffn_down": "Q3_K"}
        if self.name == "IQ4_XS":
            chosen |= {"attn_v": "Q5_K" if grouped else None, "ffn_down": "Q5_K" if early else None}
        if mixtral:
            wider = self.name in ("Q2_K", "Q4_K_M", "IQ4_XS")
            chosen |= {"attn_k": "Q8_0", "attn_v": "Q8_0", "attn_output": "Q5_K" if wider else None}
        return chosen
