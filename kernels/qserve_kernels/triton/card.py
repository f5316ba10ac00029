"""The card that kernels launch on, and the table of their tile shapes."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Tile(NamedTuple):
    """What one program of the matrix-matrix kernel takes at a time."""

    tokens: int
    rows: int
    columns: int
    warps: int
    stages: int


@dataclass(frozen=True)
class Tuning:
    """The defaults fit the 99 KB of shared memory that every card from sm_80 on gives a program."""

    # The first tile that holds a step's tokens is taken, or else the last.
    packed: tuple[Tile, ...] = (Tile(16, 64, 128, 4, 4), Tile(32, 64, 128, 4, 4), Tile(64, 64, 128, 4, 3))
    plain: tuple[Tile, ...] = (Tile(16, 64, 128, 4, 4), Tile(64, 64, 64, 4, 4), Tile(128, 128, 64, 8, 3))
    float32: tuple[Tile, ...] = (Tile(16, 64, 32, 4, 2), Tile(32, 64, 32, 4, 2))  # if either side is
    vector_rows: int = 8  # for one program of the matrix-vector kernel
    vector_warps: int = 4
    expand_tokens: int = 256  # above this, unpacking a weight once beats doing so for every tile of tokens
    programs_per_processor: int = 3  # sums are split until a launch has about this many
    attention_bytes: int = 1 << 13  # of the keys in one turn
    attention_stages: int = 3


INTERPRETER = 0
_FEW_PROGRAMS = Tile(16, 128, 256, 4, 1), Tile(256, 128, 256, 4, 1)  # the interpreter pays by the operation
TUNINGS = {
    INTERPRETER: Tuning(_FEW_PROGRAMS, _FEW_PROGRAMS, _FEW_PROGRAMS, vector_rows=128),
    90: Tuning(plain=(*Tuning.plain, Tile(256, 128, 64, 8, 4)), attention_bytes=1 << 14),
}


@dataclass(frozen=True)
class Card:
    device: str
    capability: int  # 90 for sm_90
    processors: int

    @classmethod
    def find(cls, device: str) -> Card:
        if device == "cpu":
            return cls(device, INTERPRETER, 1)
        properties = torch.cuda.get_device_properties(device)
        return cls(device, properties.major * 10 + properties.minor, properties.multi_processor_count)

    @cached_property
    def tuning(self) -> Tuning:
        return TUNINGS.get(self.capability, Tuning())

    @cached_property
    def counters(self) -> Tensor:
        """One for each sum that a launch splits. Every launch leaves them at zero."""
        return torch.zeros(self.processors * self.tuning.programs_per_processor, dtype=torch.int32, device=self.device)

    def splits(self, programs: int, most: int) -> int:
        """Into how many parts to split the sums of so many programs: a power of two."""
        return 1 << max(0, min(most, len(self.counters) // programs).bit_length() - 1)

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: object, warps: int = 4, stages: int = 1) -> None:
        """A kernel's last parameter is OVERLAP: whether it may start before the previous one ends."""
        if all(grid):
            overlap = self.capability == 90
            kernel[grid](*arguments, overlap, num_warps=warps, num_stages=stages, launch_pdl=overlap)
