"""Random EXL2 checkpoints, with widths mixed as the converter mixes them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from qserve_core import Array
from qserve_kernels.synthetic import Matrix, write_random

from .loader import PADDING

Mix: TypeAlias = tuple[tuple[int, int, float], ...]  # width, group size and share of the inputs, widest first

_HEAD: Mix = ((8, 128, 0.15), (6, 128, 0.85))
RECIPES: dict[float, dict[str, Mix]] = {
    4.0: {
        "q_proj": ((4, 64, 0.1), (3, 64, 0.9)),
        "k_proj": ((4, 64, 0.1), (3, 64, 0.9)),
        "v_proj": ((5, 32, 0.1), (4, 32, 0.9)),
        "o_proj": ((5, 64, 0.1), (4, 64, 0.9)),
        "gate_proj": ((4, 32, 0.25), (3, 32, 0.75)),
        "up_proj": ((5, 32, 0.1), (4, 32, 0.9)),
        "down_proj": ((8, 32, 0.05), (4, 128, 0.95)),
    },
    6.5: {
        "q_proj": ((6, 32, 1.0),),
        "k_proj": ((6, 32, 1.0),),
        "v_proj": ((8, 32, 1.0),),
        "o_proj": ((6, 32, 1.0),),
        "gate_proj": ((8, 128, 0.1), (6, 128, 0.9)),
        "up_proj": ((8, 128, 0.25), (6, 128, 0.75)),
        "down_proj": ((8, 128, 0.35), (6, 128, 0.65)),
    },
}
_RMS_STEP = 0.48  # of (nibble + 1)^2 / 256, over uniform nibbles


def write_exl2(bits: float, config: Mapping[str, Any], folder: Path) -> Path:
    return write_random(
        config,
        folder,
        lambda matrix: _store(matrix, RECIPES[bits][matrix.module.rpartition(".")[2]]),
        head=lambda matrix: _store(matrix, _HEAD),
        quantization={"quant_method": "exl2", "bits": bits, "head_bits": 6},
    )


def _store(matrix: Matrix, mix: Mix) -> dict[str, Array]:
    table, runs, left = [], [], matrix.columns
    stored, words = -(-matrix.rows // PADDING) * PADDING, 0
    for width, group, share in mix:
        # Shares are rounded up to whole groups, so the narrowest width gets what is left.
        inputs = min(left, math.ceil(share * matrix.columns / group) * group)
        table += [(width, words + start * width // 32) for start in range(0, inputs, group)]
        runs.append(matrix.codes(width, inputs, stored))
        words, left = words + len(runs[-1]), left - inputs
    groups = np.array(table, np.uint16)
    return {
        "q_weight": np.vstack(runs),
        "q_invperm": matrix.permutation(),
        "q_groups": groups.view(np.int16).ravel(),
        "q_scale": matrix.words(len(groups), stored // 8),
        "q_scale_max": (matrix.scales(0, len(groups)) / _RMS_STEP / 2.0 ** groups[:, 0]).astype(np.float16),
    }
