"""`Subject`: a plugin with one of its checkpoints, and the sample of its weights on which the checks work."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from qserve_core import (
    Checkpoint,
    Floats,
    Indices,
    LinearMethod,
    PackedWeight,
    StoredTensor,
    WeightLoader,
    installed_plugins,
)

from ..hub import fetch
from ..model.spec import UnknownArchitectureError, build_spec
from ..model.weights import ModelWeights, pull_weights
from .failures import blamed, require

LOADER = "WeightLoader.quantized"
DEQUANTIZE = "LinearMethod.dequantize"
PACKED = "LinearMethod.packed"
MAX_SAMPLES = 48
MAX_KINDS = 12  # each has kernels of its own to compile
RUN = 24  # rows are sampled in three runs of this many: the first, the last, and scattered ones


@dataclass(frozen=True, eq=False)
class Sample:
    """One weight, of which only `rows` are looked at."""

    module: str
    method: LinearMethod
    packed: PackedWeight | None
    tensors: Mapping[str, StoredTensor]  # by suffix

    @property
    def kind(self) -> Hashable:
        """Weights of one kind take the same paths through the plugin and the kernels."""
        packed = self.packed
        layout = packed and (tuple((s.encoding, s.groups is None) for s in packed.segments), packed.inputs is None)
        return frozenset((suffix, tensor.dtype) for suffix, tensor in self.tensors.items() if suffix != "bias"), layout

    @functools.cached_property
    def rows(self) -> Indices:
        count = self.method.rows
        scattered = np.random.default_rng(0).integers(count, size=RUN)
        return np.concatenate([np.arange(RUN) % count, scattered, np.arange(-RUN, 0) % count])

    @functools.cached_property
    def values(self) -> Floats:
        """What the plugin says that those rows hold."""
        inherited = type(self.method).dequantize in (LinearMethod.dequantize, PackedWeight.dequantize)
        hook = PACKED if inherited else DEQUANTIZE
        with blamed(hook, self.module):
            values, shape = self.method.dequantize(self.rows), (len(self.rows), self.method.columns)
            found = f"{values.dtype} {list(values.shape)}"
        fits = values.dtype == np.float32 and values.shape == shape
        require(fits, hook, f"{self.module} gives {found}, not float32 {list(shape)}")
        require(np.isfinite(values).all(), hook, f"{self.module} has values that are not finite")
        return values


class Subject:
    """`gaps` collects what the check in progress could not look at."""

    def __init__(self, name: str, model: str | os.PathLike[str], revision: str | None = None) -> None:
        self.registry = installed_plugins()
        self.plugin = self.registry.plugin(name)
        self.path = fetch(model, revision)
        self.checkpoint = self.registry.open(self.path)  # nothing is taken from this one
        self.gaps: list[str] = []

    def copy(self, tensors: Mapping[str, StoredTensor] | None = None) -> Checkpoint:
        """The checkpoint as it was opened, or with other tensors."""
        opened = self.checkpoint
        copy = replace(opened, tensors=opened.tensors if tensors is None else tensors, notes=[])
        copy.ignore(*opened.tensors.keys() - {tensor.name for tensor in opened.untaken()})
        return copy

    def pull(self, checkpoint: Checkpoint, tied: bool | None = None) -> ModelWeights:
        loader = self.plugin.loader(checkpoint)
        spec = build_spec(loader.config())  # which may consume tensors
        return pull_weights(loader, spec if tied is None else replace(spec, tied=tied))

    @functools.cached_property
    def loader(self) -> WeightLoader:
        with blamed("qserve_loader", "opening the checkpoint"):
            return self.plugin.loader(self.copy())

    @functools.cached_property
    def weights(self) -> ModelWeights:
        try:
            with blamed("WeightLoader.config", "reading the config", passing=UnknownArchitectureError):
                build_spec(self.loader.config())
        except UnknownArchitectureError as error:
            raise UnknownArchitectureError(f"{error}; the kit needs a checkpoint of one that it does") from None
        with blamed(LOADER, "loading"):
            return self.pull(self.copy())

    @functools.cached_property
    def samples(self) -> list[Sample]:
        """The embedding, the head, a weight of each kind, and then one of each kind in each role."""
        weights, by_kind, by_role = self.weights, dict[Hashable, Sample](), dict[Hashable, Sample]()
        ends = []
        for name, method in weights.matrices.items():
            module = name.removesuffix(".weight")
            with blamed(PACKED, module):
                sample = Sample(module, method, method.packed(), weights.sources[name])
                kind = sample.kind
            by_kind.setdefault(kind, sample)
            by_role.setdefault((kind, re.sub(r"\.\d+\.", ".", module)), sample)
            ends += [sample] if method is weights.embedding or method is weights.head.weight else []
        return list(dict.fromkeys([*ends, *by_kind.values(), *by_role.values()]))[:MAX_SAMPLES]

    def sample_of_each_kind(self) -> list[Sample]:
        return list({sample.kind: sample for sample in self.samples}.values())[:MAX_KINDS]


def listed(modules: list[str]) -> str:
    return modules[0] + (f" and {len(modules) - 1} more" if len(modules) > 1 else "")
