"""Random GPTQ checkpoints: symmetric v1 with a plain head, as most published ones are."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from qserve_core import Array
from qserve_kernels.bits import pack_across
from qserve_kernels.synthetic import Matrix, write_random


def write_gptq(width: int, group: int, act_order: bool, config: Mapping[str, Any], folder: Path) -> Path:
    def store(matrix: Matrix) -> dict[str, Array]:
        groups = -(-matrix.columns // group)
        order = matrix.permutation() if act_order else np.arange(matrix.columns, dtype=np.int32)
        return {
            "qweight": matrix.codes(width, matrix.columns, matrix.rows),
            "qzeros": pack_across(np.full((1, matrix.rows), 2 ** (width - 1) - 1), width).repeat(groups, 0),
            "scales": matrix.scales(width, groups, matrix.rows),
            "g_idx": order // group,
        }

    settings = {"quant_method": "gptq", "bits": width, "group_size": group, "desc_act": act_order, "sym": True}
    return write_random(config, folder, store, quantization=settings)
