"""The one decoder, written against the ops."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Generic, TypeVar

from qserve_core import LayerSpec, ModelSpec
from qserve_kernels.ops import Attention, Backend, Norm, Routing

from .lowering import Lowering
from .weights import LayerWeights, ModelWeights

if TYPE_CHECKING:
    from ..parallel.collectives import Collectives

T = TypeVar("T")


class Decoder(Generic[T]):
    """With `collectives`, the weights are one rank's share."""

    def __init__(self, backend: Backend[T], spec: ModelSpec, collectives: Collectives | None = None) -> None:
        self.backend, self.methods, self.spec, self.collectives = backend, Lowering(backend), spec, collectives

    def record(self, weights: ModelWeights, advance: Callable[[], object]) -> None:
        """Record the forward pass. `advance` is called after each layer."""
        spec = self.spec
        x = self._summed(lambda into, scale: self.methods.embed(weights.embedding, spec.embedding_scale))
        for layer, layer_spec in zip(weights.layers, spec.layers):
            x = self._layer(x, layer, layer_spec, last=layer is weights.layers[-1])
            advance()
        logits = self.methods.linear(x, [weights.head], weights.norm, scale=spec.logit_scale)
        if self.collectives:
            logits = self.backend.call(self.collectives.gather_logits(), logits)
        self.backend.finish(logits, spec.logit_cap)

    def _layer(self, x: T, layer: LayerWeights, layer_spec: LayerSpec, last: bool) -> T:
        spec, backend = self.spec, self.backend
        attention = Attention(
            layer.q.weight.rows // spec.head_dim, layer.k.weight.rows // spec.head_dim, spec.head_dim,
            spec.attention_scale, layer_spec.rope, layer_spec.window, spec.attention_cap,
            layer.q_norm, layer.k_norm, spec.qk_norm == "projection",
        )  # fmt: skip
        mixed = self._attend(self.methods.linear(x, [layer.q, layer.k, layer.v], layer.before_attention), attention)
        if last:  # from here on, only the tokens that need logits matter
            x, mixed = backend.outputs(x), backend.outputs(mixed)
        mlp_input = backend.norm(x, layer.before_attention) if spec.norm_placement == "parallel" else x

        def project(into: T | None, scale: float) -> T:
            return self.methods.linear(mixed, [layer.o], None, into, scale)

        self._add(x, layer.after_attention, lambda into, scale: self._summed(project, into, scale))
        self._add(x, layer.after_mlp, lambda into, scale: self._feed_forward(mlp_input, layer, into, scale))
        return x

    def _attend(self, qkv: T, attention: Attention) -> T:
        if self.collectives and attention.norm_projection:
            qkv = self.backend.call(self.collectives.norm_projections(attention), qkv)
            attention = replace(attention, q_norm=None, k_norm=None)
        return self.backend.attention(qkv, attention)

    def _summed(self, part: Callable[[T | None, float], T], into: T | None = None, scale: float = 1.0) -> T:
        """The sum over the ranks of an op of which each computes a part."""
        if not self.collectives:
            return part(into, scale)
        total = self.backend.call(self.collectives.sum, part(None, 1.0))
        return self.methods.add(total, into, scale)

    def _add(self, x: T, norm: Norm | None, branch: Callable[[T | None, float], T]) -> None:
        """Add a branch to the residual stream, through `norm` if there is one."""
        if norm is None:
            branch(x, self.spec.residual_scale)
        else:
            self.backend.norm(branch(None, 1.0), norm, x, self.spec.residual_scale)

    def _feed_forward(self, x: T, layer: LayerWeights, into: T | None, scale: float) -> T:
        methods, mlp, mixture, experts = self.methods, layer.mlp, layer.mixture, self.spec.experts
        if mixture is None or experts is None:
            assert mlp
            return self._summed(partial(methods.mlp, x, mlp, layer.before_mlp), into, scale)
        x = self.backend.norm(x, layer.before_mlp)
        logits = methods.linear(x, [mixture.router])
        routing = Routing(experts.top_k, "renormalized" if experts.renormalize else "softmax")
        if mlp and experts.adapter_scale is not None:
            dense = self._summed(partial(methods.mlp, x, mlp, None))
            adapters = partial(methods.experts, dense, logits, mixture.experts, routing)
            return self.backend.norm(self._summed(adapters, dense, experts.adapter_scale), None, into, scale)

        def mix(into: T | None, scale: float) -> T:
            out = methods.experts(x, logits, mixture.experts, routing, into, scale)
            if mixture.shared and mixture.shared_gate:
                gate = methods.linear(x, [mixture.shared_gate])
                methods.experts(x, gate, [mixture.shared], Routing(1, "sigmoid"), out, scale)
            return out

        return self._summed(mix, into, scale)
