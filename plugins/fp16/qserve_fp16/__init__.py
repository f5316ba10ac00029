"""Unquantized Hugging Face checkpoints, which the core's `WeightLoader` reads as it is."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from qserve_core import FLOAT_NAMES, Checkpoint, Claim, Format, Peer, WeightLoader, hookimpl
from qserve_kernels.synthetic import write_random


@hookimpl
def qserve_format() -> Format:
    return Format(
        contract=1,
        summary="Unquantized weights in a Hugging Face folder",
        tensors=("weight",),
        types=FLOAT_NAMES,
        head="plain; tied to the embedding if none is stored",
    )


@hookimpl
def qserve_claim(checkpoint: Checkpoint) -> Claim | None:
    if checkpoint.container != "huggingface":
        return None
    # Integer buffers, such as position ids and causal masks, are single rows or have four dimensions.
    dtypes = {t.dtype for t in checkpoint.tensors.values() if len(t.shape) in (2, 3) and t.shape[0] > 1}
    if not dtypes or not dtypes <= set(FLOAT_NAMES):
        return None
    return Claim(f"every matrix is {' or '.join(sorted(dtypes))}", fallback=True)


@hookimpl
def qserve_loader(checkpoint: Checkpoint) -> WeightLoader:
    return WeightLoader(checkpoint)


@hookimpl
def qserve_random_writers() -> Mapping[str, Callable[[Mapping[str, Any], Path], Path]]:
    return {dtype: functools.partial(write_random, dtype=dtype) for dtype in FLOAT_NAMES}


@hookimpl
def qserve_peers() -> list[Peer]:
    return [Peer("torch", "torch", Path(__file__).with_name("peer.py"))]
