"""Rotary frequencies from a config, in the spellings of transformers 4 and 5."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from qserve_core import Array, CheckpointError, Rope

from .config import choice, listed, number, optional_number, require_neutral, section, size

_UNIMPLEMENTED = {
    "alpha": 1, "extrapolation_factor": 1, "llama_4_scaling_beta": 0, "long_mscale": None, "short_mscale": None,
}  # fmt: skip


class _Unscaled(NamedTuple):
    frequencies: Array
    theta: float
    declared: int  # max_position_embeddings
    original: int  # the context before it was extended
    context: int | None  # the one that will be served


def rope_parameters(config: Mapping[str, Any], layer_type: str) -> Mapping[str, Any]:
    """The settings of one layer type, as transformers 5 spells them."""
    local = layer_type == "sliding_attention" and config.get("rope_local_base_freq")
    parameters = {
        "rope_type": "default",
        "rope_theta": local or config.get("rope_theta"),
        "partial_rotary_factor": config.get("partial_rotary_factor"),
    }
    for stated in (section(config, "rope_parameters"), section(config, "rope_scaling")):
        if "full_attention" in stated or "sliding_attention" in stated:
            stated = section(stated, layer_type)
        elif local:
            continue
        stated = {**stated, "rope_type": stated.get("rope_type") or stated.get("type")}
        parameters |= {key: value for key, value in stated.items() if value is not None}
    if config.get("original_max_position_embeddings"):
        parameters["original_max_position_embeddings"] = config["original_max_position_embeddings"]
    if parameters["rope_type"] == "yarn" and "long_factor" in parameters:  # the first Phi-3 configs call it so
        parameters["rope_type"] = "longrope"
    require_neutral(parameters, _UNIMPLEMENTED)
    return parameters


def longest_context(config: Mapping[str, Any]) -> int:
    """`max_position_embeddings`, which linear and yarn scaling stretch as they do in vLLM."""
    declared = size(config, "max_position_embeddings", 2048)
    parameters = rope_parameters(config, "full_attention")
    if parameters["rope_type"] == "yarn":
        original = size(parameters, "original_max_position_embeddings", declared)
        return max(declared, int(original * number(parameters, "factor", 1.0)))
    if parameters["rope_type"] == "linear" and not config.get("rope_local_base_freq"):
        return int(declared * number(parameters, "factor"))
    return declared


def build_rope(config: Mapping[str, Any], layer_type: str, head_dim: int, context: int | None) -> Rope:
    parameters = rope_parameters(config, layer_type)
    turned = int(head_dim * number(parameters, "partial_rotary_factor", 1.0))
    if turned % 2 or not 0 < turned <= head_dim:
        raise CheckpointError(f"the model's config turns {turned} of {head_dim} dimensions of a head; expected pairs")
    theta, declared = number(parameters, "rope_theta", 10000.0), size(config, "max_position_embeddings", 2048)
    original = size(parameters, "original_max_position_embeddings", declared)
    unscaled = _Unscaled(theta ** -(np.arange(0, turned, 2) / turned), theta, declared, original, context)
    frequencies, magnitude = choice(parameters, "rope_type", _SCALINGS, "default")(parameters, unscaled)
    return Rope(tuple(frequencies.tolist()), magnitude)


def _llama3(parameters: Mapping[str, Any], rope: _Unscaled) -> tuple[Array, float]:
    low, high = number(parameters, "low_freq_factor"), number(parameters, "high_freq_factor")
    turns = rope.original * rope.frequencies / (2 * math.pi)
    kept = np.clip((turns - low) / max(high - low, 1e-9), 0, 1)
    return rope.frequencies * (kept + (1 - kept) / number(parameters, "factor")), 1.0


def _yarn(parameters: Mapping[str, Any], rope: _Unscaled) -> tuple[Array, float]:
    factor, pairs = number(parameters, "factor", rope.declared / rope.original), len(rope.frequencies)

    def pair_making(turns: float) -> float:
        return pairs * math.log(rope.original / (turns * 2 * math.pi)) / max(math.log(rope.theta), 1e-9)

    def growth(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    low, high = pair_making(number(parameters, "beta_fast", 32)), pair_making(number(parameters, "beta_slow", 1))
    if parameters.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    stretched = np.clip((np.arange(pairs) - low) / (high - low or 0.001), 0, 1)
    over, under = optional_number(parameters, "mscale"), optional_number(parameters, "mscale_all_dim")
    # attn_factor, which transformers ignores, corrects the derived magnitude, as it does in SGLang.
    derived = (growth(over) / growth(under) if over and under else growth(1)) * number(parameters, "attn_factor", 1.0)
    return rope.frequencies * (1 - stretched + stretched / factor), number(parameters, "attention_factor", derived)


def _longrope(parameters: Mapping[str, Any], rope: _Unscaled) -> tuple[Array, float]:
    # The served context picks one set of factors for good, so cached keys never meet queries of the other set.
    key = "long_factor" if (rope.context or rope.declared) > rope.original else "short_factor"
    factors = [number({key: factor}, key) for factor in listed(parameters, key, len(rope.frequencies))]
    stretch = max(number(parameters, "factor", rope.declared / rope.original), 1)
    magnitude = math.sqrt(1 + math.log(stretch) / math.log(max(rope.original, 2)))
    return rope.frequencies / factors, number(parameters, "attention_factor", magnitude)


_SCALINGS: dict[str, Callable[[Mapping[str, Any], _Unscaled], tuple[Array, float]]] = {
    "default": lambda parameters, rope: (rope.frequencies, 1.0),
    "dynamic": lambda parameters, rope: (rope.frequencies, 1.0),  # it differs only past the declared context
    "linear": lambda parameters, rope: (rope.frequencies / number(parameters, "factor"), 1.0),
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "su": _longrope,
}
