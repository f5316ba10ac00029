"""GPTQ checkpoints, as AutoGPTQ, GPTQModel, optimum, TGI and GPTQ-for-LLaMa write them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from qserve_core import Checkpoint, Claim, Format, Peer, WeightLoader, hookimpl

from .loader import GptqLoader
from .settings import Settings
from .weight import WIDTHS
from .writer import write_gptq


@hookimpl
def qserve_format() -> Format:
    return Format(
        contract=1,
        summary="GPTQ with any group size, act-order, and v1 or v2 zero points",
        tensors=("qweight", "qzeros", "scales", "g_idx"),
        types=tuple(f"{width}-bit" for width in WIDTHS),
        head="plain or quantized; tied to the embedding if none is stored",
    )


@hookimpl
def qserve_claim(checkpoint: Checkpoint) -> Claim | None:
    modules = checkpoint.modules.values()
    if any({"B", "s"} <= module.keys() for module in modules):
        return Claim("B and s tensors, which are Marlin's", fallback=True)  # so that the loader refuses it by name
    quantized = [module for module in modules if "qweight" in module]
    if not quantized or "awq" in Settings(checkpoint).methods:
        return None
    for module in quantized:
        # AWQ has the same names, but packs its codes along the outputs.
        if "scales" not in module or "zeros" in module or module["qweight"].shape[1:] == module["scales"].shape[1:]:
            return Claim("qweight tensors packed along the inputs")
    return Claim("qweight tensors", fallback=True) if "gptq" in Settings(checkpoint).methods else None


@hookimpl
def qserve_loader(checkpoint: Checkpoint) -> WeightLoader:
    return GptqLoader(checkpoint)


@hookimpl
def qserve_random_writers() -> Mapping[str, Callable[[Mapping[str, Any], Path], Path]]:
    variants = {
        "4bit-g128-actorder": (4, 128, True),
        "4bit-g128": (4, 128, False),
        "4bit-g32-actorder": (4, 32, True),
        "8bit-g128": (8, 128, False),
        "3bit-g128-actorder": (3, 128, True),
        "2bit-g64": (2, 64, False),
    }
    return {name: functools.partial(write_gptq, *variant) for name, variant in variants.items()}


@hookimpl
def qserve_peers() -> list[Peer]:
    return [Peer("auto-gptq", "auto-gptq", Path(__file__).with_name("peer.py"))]
