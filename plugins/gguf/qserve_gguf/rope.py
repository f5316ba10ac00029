"""The rotary settings of a file, as a Hugging Face config spells them."""

from __future__ import annotations

import math
from typing import Any

from qserve_core import FLOAT_NAMES, Checkpoint

from .metadata import Metadata


def rope_config(keys: Metadata, checkpoint: Checkpoint, head_dim: int) -> dict[str, Any]:
    config: dict[str, Any] = {"rope_theta": keys.get("rope.freq_base", float, 10000.0)}
    turned = keys.size("rope.dimension_count", head_dim, head_dim)
    if turned != head_dim:
        share = turned / head_dim  # readers multiply and truncate, so it must not round down
        config["partial_rotary_factor"] = share if int(share * head_dim) == turned else math.nextafter(share, 1)
    scaling = _scaling(keys, checkpoint, turned // 2)
    if scaling and scaling["rope_type"] == "longrope":  # Phi-3 looks for it at the top
        config["original_max_position_embeddings"] = scaling["original_max_position_embeddings"]
    return config | {"rope_scaling": scaling}


def _scaling(keys: Metadata, checkpoint: Checkpoint, pairs: int) -> dict[str, Any] | None:
    kind, context = keys.get("rope.scaling.type", str, "linear"), keys.size("context_length")
    if kind not in ("none", "linear", "yarn", "longrope"):
        raise keys.error("rope.scaling.type", f"is {kind!r:.60}; expected none, linear, yarn or longrope")
    factor = keys.get("rope.scaling.factor", float, keys.get("rope.scale_linear", float, 0.0))
    factor = factor if factor and kind in ("linear", "yarn") else 1.0
    magnitude = keys.get("rope.scaling.attn_factor", float, 1.0)
    original = keys.get("rope.scaling.original_context_length", int, 0) or context
    divisors = _divisors(checkpoint, pairs)
    if kind == "longrope" and not divisors:
        raise keys.error("rope.scaling.type", "is longrope, but tensor rope_factors_long.weight is missing")
    if kind == "yarn" and factor != 1:
        if divisors:
            raise keys.error("rope.scaling.type", "is yarn, which cannot be combined with stored rotary factors")
        growth = keys.get("rope.scaling.yarn_attn_factor", float, 1 + 0.1 * math.log(max(factor, 1)))
        return {
            "rope_type": "yarn",
            "factor": factor,
            "original_max_position_embeddings": original,
            "attention_factor": magnitude * growth,
            "beta_fast": keys.get("rope.scaling.yarn_beta_fast", float, 32.0),
            "beta_slow": keys.get("rope.scaling.yarn_beta_slow", float, 1.0),
        }
    if not divisors and magnitude == 1:
        return None if factor == 1 else {"rope_type": "linear", "factor": factor}
    # Longrope is the one spelling that can hold any divisors, such as those of Llama 3's scaling.
    short, long = divisors or 2 * [[1.0] * pairs]
    return {
        "rope_type": "longrope",
        "short_factor": [divisor * factor for divisor in short],
        "long_factor": [divisor * factor for divisor in long],
        "factor": max(context / original, 1.0),
        "original_max_position_embeddings": original,
        "attention_factor": magnitude,
    }


def _divisors(checkpoint: Checkpoint, pairs: int) -> list[list[float]]:
    """The stored divisors of the frequencies, for short and for long contexts, if there are any."""
    for modules in (("rope_freqs", "rope_freqs"), ("rope_factors_short", "rope_factors_long")):
        if any(module in checkpoint.modules for module in modules):
            tensors = (checkpoint.take(f"{module}.weight", FLOAT_NAMES, (pairs,)) for module in modules)
            return [tensor.read().astype(float).tolist() for tensor in tensors]
    return []
