"""The hooks that a format plugin implements. Its entry point, in the group `qserve`, gives the format's name."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pluggy

from .checkpoint import Checkpoint
from .dtypes import DtypePolicy
from .loader import WeightLoader
from .peers import Peer
from .spec import Architecture

CONTRACT = 1
SHARED_KERNELS = {"torch": "shared", "triton": "shared", "llvm": "shared"}

hookimpl = pluggy.HookimplMarker("qserve")
_hookspec = pluggy.HookspecMarker("qserve")


@dataclass(frozen=True)
class Format:
    """What a plugin declares about itself."""

    contract: int  # the version of this contract that the plugin was written for; write the number itself
    summary: str
    tensors: tuple[str, ...]  # the tensors of one quantized module
    types: tuple[str, ...]  # the widths or block types that it reads
    head: str  # how it stores the head and the embedding
    kernels: Mapping[str, str] = field(default_factory=SHARED_KERNELS.copy)  # by backend
    file_suffix: str | None = None  # of its own container, so that a download fetches the right files
    model_types: tuple[str, ...] | None = None  # the architectures that it can hold, if not all
    side_files: tuple[str, ...] = ()  # words in the names of files with its suffix that are not models


@dataclass(frozen=True)
class Claim:
    """A plugin's statement that a checkpoint is in its format."""

    reason: str
    fallback: bool = False  # yields to any other claim


@_hookspec
def qserve_format() -> Format | None:
    """Declare the format. Required."""


@_hookspec
def qserve_open(path: Path) -> Checkpoint | None:
    """Open a file or folder in the plugin's own container, reading headers only; `None` if it is not one."""


@_hookspec
def qserve_claim(checkpoint: Checkpoint) -> Claim | None:
    """Claim a checkpoint, judging by its tensors first and its config second. Required."""


@_hookspec
def qserve_loader(checkpoint: Checkpoint) -> WeightLoader | None:
    """The loader for a claimed checkpoint. Required. Raise `CheckpointError` for a layout that it cannot read."""


@_hookspec
def qserve_dtype_policy(device: str) -> DtypePolicy | None:
    """The activation dtypes on "cpu" or "cuda". By default all are supported."""


@_hookspec
def qserve_architectures() -> Sequence[Architecture] | None:
    """Rows to add to the architecture table."""


@_hookspec
def qserve_random_writers() -> Mapping[str, Callable[[Mapping[str, Any], Path], Path]] | None:
    """Writers of random checkpoints for benchmarks, by variant, the usual one first.

    Each takes a Llama config and an empty folder, and returns the path to load.
    """


@_hookspec
def qserve_peers() -> Sequence[Peer] | None:
    """Other programs that read the format, which benchmarks time beside qserve."""
