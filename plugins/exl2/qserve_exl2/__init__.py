"""EXL2 checkpoints, as exllamav2's converter writes them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from qserve_core import Checkpoint, Claim, Format, Peer, WeightLoader, hookimpl

from .loader import CONVERTED, SUFFIXES, Exl2Loader, is_exl3
from .weight import WIDTHS
from .writer import RECIPES, write_exl2


@hookimpl
def qserve_format() -> Format:
    return Format(
        contract=1,
        summary="EXL2 with widths and group sizes mixed in one layer",
        tensors=SUFFIXES,
        types=tuple(f"{width}-bit" for width in WIDTHS),
        head="quantized and padded, and used even if the config ties it",
        model_types=tuple(dict.fromkeys(CONVERTED.values())),
    )


@hookimpl
def qserve_claim(checkpoint: Checkpoint) -> Claim | None:
    if any("q_weight" in module for module in checkpoint.modules.values()):
        return Claim("q_weight tensors")
    # The loader refuses EXL3 by name, unless a plugin that reads it is installed.
    return Claim("in fact EXL3, its successor", fallback=True) if is_exl3(checkpoint) else None


@hookimpl
def qserve_loader(checkpoint: Checkpoint) -> WeightLoader:
    return Exl2Loader(checkpoint)


@hookimpl
def qserve_random_writers() -> Mapping[str, Callable[[Mapping[str, Any], Path], Path]]:
    return {f"{bits}bpw-h6": functools.partial(write_exl2, bits) for bits in RECIPES}


@hookimpl
def qserve_peers() -> list[Peer]:
    return [Peer("exllamav2", "exllamav2", Path(__file__).with_name("peer.py"))]
