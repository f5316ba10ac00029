"""AWQ checkpoints in the GEMM layout: 4-bit codes and zero points, both packed along the outputs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np

import qserve_core as core
from qserve_kernels.bits import pack_across, select_columns, unpack_across
from qserve_kernels.synthetic import Matrix, write_random

NIBBLES = np.array([0, 4, 1, 5, 2, 6, 3, 7])  # where each of eight outputs lies in its word
GROUP = 128  # of random checkpoints


def stated(checkpoint: core.Checkpoint, key: str) -> set[str]:
    """The values of a setting, in every file that may hold it."""
    files = [core.read_json(checkpoint.path / name) for name in ("quant_config.json", "quantize_config.json")]
    sources = [checkpoint.config.get("quantization_config"), *files]
    return {str(source[key]).lower() for source in sources if isinstance(source, dict) and source.get(key)}


@dataclass(eq=False)
class AwqWeight(core.LinearMethod):
    rows: int
    columns: int
    qweight: core.StoredTensor
    qzeros: core.StoredTensor
    scales: core.StoredTensor

    def dequantize(self, rows: core.Indices) -> core.Floats:
        codes, zeros = (t.read()[:, rows // 8] >> 4 * NIBBLES[rows % 8] & 15 for t in (self.qweight, self.qzeros))
        groups = np.arange(self.columns) // (self.columns // len(zeros))
        scales = self.scales.read()[:, rows].astype(np.float32)
        return np.asarray((codes - zeros[groups]) * scales[groups], np.float32).T

    def packed(self) -> core.PackedWeight:
        def read(rows: core.Indices) -> core.Slab:
            places = rows // 8 * 8 + NIBBLES[rows % 8]
            codes, zeros = (unpack_across(tensor.read(), 4, places).T for tensor in (self.qweight, self.qzeros))
            return core.Slab(codes, select_columns(self.scales.read(), rows).T, zeros)

        group = self.columns // self.scales.shape[0]
        encoding = core.Encoding(4, group, "zero", cast(core.FloatName, self.scales.dtype))
        return core.PackedWeight(self.rows, [core.Segment(encoding, self.columns, read)])


class AwqLoader(core.WeightLoader):
    def quantized(self, module: str, rows: int, columns: int) -> core.LinearMethod | None:
        if self.checkpoint.modules.get(module, {}).keys().isdisjoint(("qweight", "qzeros", "scales")):
            return None
        words = -(-rows // 8)
        qweight = self.checkpoint.take(f"{module}.qweight", ["int32"], (columns, words))
        scales = self.checkpoint.take(f"{module}.scales", core.FLOAT_NAMES, (None, rows))
        groups = scales.shape[0]
        if not groups or columns % groups:
            raise scales.error(f"has {groups} groups, which do not divide {columns} inputs")
        qzeros = self.checkpoint.take(f"{module}.qzeros", ["int32"], (groups, words))
        return AwqWeight(rows, columns, qweight, qzeros, scales)


@core.hookimpl
def qserve_format() -> core.Format:
    return core.Format(
        contract=1,
        summary="AWQ in the GEMM layout",
        tensors=("qweight", "qzeros", "scales"),
        types=("4-bit",),
        head="plain; tied to the embedding if none is stored",
    )


@core.hookimpl
def qserve_claim(checkpoint: core.Checkpoint) -> core.Claim | None:
    modules = [module for module in checkpoint.modules.values() if {"qweight", "scales"} <= module.keys()]
    if modules and all(tuple(8 * n for n in m["qweight"].shape[1:]) == m["scales"].shape[1:] for m in modules):
        return core.Claim("qweight tensors packed along the outputs")
    if modules and "awq" in stated(checkpoint, "quant_method"):
        return core.Claim("its quant_method is awq")
    return None


@core.hookimpl
def qserve_loader(checkpoint: core.Checkpoint) -> core.WeightLoader:
    layouts = {value for key in ("version", "format", "checkpoint_format") for value in stated(checkpoint, key)}
    for layout in (layouts - {"gemm"}) | (stated(checkpoint, "backend") & {"llm-awq"}):
        raise core.CheckpointError(f"{checkpoint.path}: AWQ version {layout!r:.60} cannot be read, only gemm")
    return AwqLoader(checkpoint)


@core.hookimpl
def qserve_random_writers() -> Mapping[str, Callable[[Mapping[str, Any], Path], Path]]:
    def store(matrix: Matrix) -> dict[str, core.Array]:
        group = np.gcd(matrix.columns, GROUP)
        zeros = 7 + (matrix.words(matrix.columns // group, matrix.rows) & 1)
        return {
            "qweight": matrix.words(matrix.columns, matrix.rows // 8),
            "qzeros": pack_across(zeros, 4),
            "scales": matrix.scales(4, *zeros.shape),
        }

    settings = {"quant_method": "awq", "bits": 4, "group_size": GROUP, "zero_point": True, "version": "gemm"}
    return {"4bit-g128": lambda config, folder: write_random(config, folder, store, quantization=settings)}
