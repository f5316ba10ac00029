"""GGUF files, as llama.cpp writes them. A file holds the weights, the config and the tokenizer."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from qserve_core import Checkpoint, Claim, DtypePolicy, Format, Peer, WeightLoader, hookimpl

from .container import CONTAINER, SIDE_FILES, SUFFIX, open_gguf
from .families import FAMILIES, MIXTRAL
from .loader import GgufLoader
from .recipes import RECIPES
from .tensor_types import BLOCK_TYPES


@hookimpl
def qserve_format() -> Format:
    return Format(
        contract=1,
        summary="llama.cpp's GGUF files, whole or split",
        tensors=("weight",),
        types=("F32", "F16", "BF16", *BLOCK_TYPES),
        head="quantized like any tensor; tied to the embedding if none is stored",
        file_suffix=SUFFIX,
        side_files=SIDE_FILES,
        model_types=("mistral", MIXTRAL.model_type, *(family.model_type for family in FAMILIES.values())),
    )


@hookimpl
def qserve_open(path: Path) -> Checkpoint | None:
    return open_gguf(path)


@hookimpl
def qserve_claim(checkpoint: Checkpoint) -> Claim | None:
    if checkpoint.container != CONTAINER:
        return None
    counts = Counter(tensor.dtype for tensor in checkpoint.tensors.values() if len(tensor.shape) > 1)
    types = ", ".join(name for name, _ in counts.most_common())
    return Claim(f"a GGUF file with matrices in {types}" if types else "a GGUF file with no matrices")


@hookimpl
def qserve_loader(checkpoint: Checkpoint) -> WeightLoader:
    return GgufLoader(checkpoint)


@hookimpl
def qserve_dtype_policy(device: str) -> DtypePolicy:
    # A file does not say which dtype its model was trained in, and bfloat16 has the range for all of them.
    return DtypePolicy(preferred="bfloat16" if device == "cuda" else None)


@hookimpl
def qserve_random_writers() -> Mapping[str, Callable[[Mapping[str, Any], Path], Path]]:
    from .synthetic import write_random

    return {recipe: functools.partial(write_random, recipe) for recipe in RECIPES}


@hookimpl
def qserve_peers() -> list[Peer]:
    return [Peer("llama.cpp", "llama-cpp-python", Path(__file__).with_name("peer.py"))]
