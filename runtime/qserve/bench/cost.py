"""The bytes that a step has to read, and the products that it has to compute."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from qserve_core import LinearMethod
from qserve_kernels.columns import stored_bytes
from qserve_kernels.runner import KvDtype

from ..model.placement import kv_bytes_per_token
from ..model.spec import build_spec
from ..model.weights import FeedForward, LayerWeights, Projection, pull_weights
from ..source import Source


class _Size(NamedTuple):
    nbytes: int
    weights: int


def _nbytes(weight: LinearMethod) -> int:
    """As packed. A weight with no packed form is multiplied as 16-bit values at least."""
    packed = weight.packed()
    return stored_bytes(packed) if packed else 2 * weight.rows * weight.columns


def _size(projections: Iterable[Projection | None]) -> _Size:
    weights = [projection.weight for projection in projections if projection]
    return _Size(sum(map(_nbytes, weights)), sum(weight.rows * weight.columns for weight in weights))


def _parts(*mlps: FeedForward | None) -> list[Projection | None]:
    return [part for mlp in mlps if mlp for part in (mlp.gate, mlp.up, mlp.down)]


def _unrouted(layer: LayerWeights) -> list[Projection | None]:
    mixture = layer.mixture
    shared = [mixture.router, mixture.shared_gate, *_parts(mixture.shared)] if mixture else []
    return [layer.q, layer.k, layer.v, layer.o, *_parts(layer.mlp), *shared]


class Cost:
    """An embedding that is not also the head costs nothing, and an expert only when a token is routed to it."""

    def __init__(self, source: Source, kv_dtype: KvDtype) -> None:
        spec = build_spec(source.loader.config())
        weights = pull_weights(source.loader, spec)
        self._share = spec.experts.top_k / spec.experts.count if spec.experts else 0.0
        self._windows = [layer.window for layer in spec.layers]
        self._kv_bytes = kv_bytes_per_token(spec, kv_dtype) // len(spec.layers)
        dense = [*(_size(_unrouted(layer)) for layer in weights.layers), _size([weights.head])]
        routed = [_size(_parts(*layer.mixture.experts) if layer.mixture else []) for layer in weights.layers]
        self._dense_bytes, self._routed_bytes = (sum(size.nbytes for size in sizes) for sizes in (dense, routed))
        used = [each.weights + self._share * experts.weights for each, experts in zip(dense, routed)]
        last = weights.layers[-1]
        # A token that needs no logits stops at the last layer's attention.
        self._prompt_weights = sum(used[:-1]) + _size([last.q, last.k, last.v]).weights
        self._output_weights = sum(used) + dense[-1].weights

    def step_bytes(self, batch: int, position: float) -> float:
        """For one token of each sequence. With several, the experts are those that even routing would reach."""
        cache = self._kv_bytes * sum(min(position, window or position) for window in self._windows)
        return self._dense_bytes + self._routed_bytes * (1 - (1 - self._share) ** batch) + batch * cache

    def operations(self, tokens: int, outputs: int) -> float:
        """Two for each weight that a token meets. Attention is not counted."""
        return 2 * ((tokens - outputs) * self._prompt_weights + outputs * self._output_weights)
