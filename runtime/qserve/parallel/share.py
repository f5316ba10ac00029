"""One rank's share of a model's weights."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from qserve_core import LinearMethod, ModelSpec, PackedWeight, QServeError
from qserve_kernels.columns import stored_bytes
from qserve_kernels.ops import Linear, Mlp, Norm
from qserve_kernels.sharding import Shard, outputs

from ..model.spec import UnknownArchitectureError, build_spec
from ..model.weights import FeedForward, LayerWeights, ModelWeights, Projection, pull_weights
from ..source import Source


@dataclass(frozen=True)
class Share:
    source: Source
    spec: ModelSpec  # of the whole model
    weights: ModelWeights
    nbytes: int


def take_share(source: Source, shard: Shard) -> Share:
    try:
        spec = build_spec(source.loader.config())
    except UnknownArchitectureError as error:
        raise UnknownArchitectureError(f"{error}, so it cannot honour tensor_parallel_size={shard.ranks}") from None
    whole = pull_weights(source.loader, spec)
    widths = [mlp.up.weight.rows for layer in whole.layers for mlp in _feed_forwards(layer)]
    most, what = min((spec.heads, "attention heads"), (spec.vocab_size, "tokens"), (min(widths), "units in an MLP"))
    if shard.ranks > most:
        raise QServeError(
            f"tensor_parallel_size is {shard.ranks}, but the model has {most} {what}; sizes from 1 to {most} work"
        )
    for name, matrix in whole.matrices.items():
        if matrix.packed() is None:
            raise QServeError(
                f"{name} cannot be split, as the {source.detection.plugin.name} plugin gives it no packed form; "
                "only tensor_parallel_size=1 works"
            )

    table = shard.table(_packed(whole.embedding))
    head = _outputs(whole.head, shard.span(spec.vocab_size))
    layers = tuple(_layer(layer, spec, shard, turn) for turn, layer in enumerate(whole.layers))
    tied = whole.head.weight is whole.embedding
    weights = replace(whole, embedding=table, layers=layers, head=Linear(table) if tied else head)
    matrices = {table, weights.head.weight, *(part.weight for layer in layers for part in _projections(layer))}
    return Share(source, spec, weights, sum(stored_bytes(_packed(matrix)) for matrix in matrices))


def _layer(layer: LayerWeights, spec: ModelSpec, shard: Shard, turn: int) -> LayerWeights:
    heads, size = shard.heads(spec.heads, spec.kv_heads), spec.head_dim
    queries, keys = (range(span.start * size, span.stop * size) for span in (heads.queries, heads.keys))

    def norm(whole: Norm | None, span: range) -> Norm | None:
        return whole and replace(whole, weight=whole.weight[span.start : span.stop])

    def mlp(whole: FeedForward, turn: int) -> FeedForward:
        gate = _linear(whole.gate) if whole.gate else None
        own = shard.mlp(Mlp(gate, _linear(whole.up), _linear(whole.down), whole.activation), turn)
        return Mlp(_method(own.gate) if own.gate else None, _method(own.up), _method(own.down), own.activation)

    mixture = layer.mixture and replace(
        layer.mixture,
        experts=tuple(mlp(expert, index) for index, expert in enumerate(layer.mixture.experts, turn)),
        shared=layer.mixture.shared and mlp(layer.mixture.shared, turn),
    )
    return replace(
        layer, q=_outputs(layer.q, queries), k=_outputs(layer.k, keys), v=_outputs(layer.v, keys),
        o=_method(shard.inputs(_linear(layer.o), queries)), mlp=layer.mlp and mlp(layer.mlp, turn), mixture=mixture,
        q_norm=norm(layer.q_norm, queries), k_norm=norm(layer.k_norm, keys),
    )  # fmt: skip


def _feed_forwards(layer: LayerWeights) -> Iterator[FeedForward]:
    routed = (*layer.mixture.experts, layer.mixture.shared) if layer.mixture else ()
    return filter(None, (layer.mlp, *routed))


def _projections(layer: LayerWeights) -> Iterator[Projection]:
    routers = (layer.mixture.router, layer.mixture.shared_gate) if layer.mixture else ()
    parts = (part for mlp in _feed_forwards(layer) for part in (mlp.gate, mlp.up, mlp.down))
    return filter(None, (layer.q, layer.k, layer.v, layer.o, *routers, *parts))


def _packed(method: LinearMethod) -> PackedWeight:
    packed = method.packed()
    assert packed
    return packed


def _linear(projection: Projection) -> Linear[PackedWeight]:
    return Linear(_packed(projection.weight), projection.bias)


def _method(linear: Linear[PackedWeight]) -> Projection:
    return Linear(linear.weight, linear.bias)


def _outputs(projection: Projection, span: range) -> Projection:
    return _method(outputs(_linear(projection), np.array(span)))
