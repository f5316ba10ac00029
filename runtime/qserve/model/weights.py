"""Pulling a model's weights from a loader, by name and strictly."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from qserve_core import (
    FLOAT_NAMES,
    ExpertSpec,
    Floats,
    LinearMethod,
    ModelSpec,
    PackedWeight,
    PluginError,
    StoredTensor,
    WeightLoader,
)
from qserve_kernels.ops import Linear, Mlp, Norm

Projection: TypeAlias = Linear[LinearMethod]
FeedForward: TypeAlias = Mlp[LinearMethod]

# Where the body and the head lie: in a text model, and in both layouts of a model with a vision tower.
_LAYOUTS = (
    ("model", "lm_head"),
    ("language_model.model", "language_model.lm_head"),
    ("model.language_model", "lm_head"),
)
_OTHER_TOWERS = ("vision_tower.", "multi_modal_projector.")
_BUFFERS = (".rotary_emb.inv_freq", ".rotary_emb.cos_cached", ".rotary_emb.sin_cached")
# The norms before and after attention, then before and after the MLP.
_NORM_NAMES = {
    "pre": ("input_layernorm", None, "post_attention_layernorm", None),
    "post": (None, "post_attention_layernorm", None, "post_feedforward_layernorm"),
    "sandwich": (
        "input_layernorm",
        "post_attention_layernorm",
        "pre_feedforward_layernorm",
        "post_feedforward_layernorm",
    ),
    "parallel": ("input_layernorm", None, None, None),
}


@dataclass(frozen=True)
class Mixture:
    router: Projection
    experts: tuple[FeedForward, ...]
    shared_gate: Projection | None = None
    shared: FeedForward | None = None


@dataclass(frozen=True)
class LayerWeights:
    before_attention: Norm | None
    after_attention: Norm | None
    before_mlp: Norm | None
    after_mlp: Norm | None
    q: Projection
    k: Projection
    v: Projection
    o: Projection
    q_norm: Norm | None
    k_norm: Norm | None
    mlp: FeedForward | None
    mixture: Mixture | None


@dataclass(frozen=True)
class ModelWeights:
    embedding: LinearMethod
    layers: tuple[LayerWeights, ...]
    norm: Norm
    head: Projection
    # Everything as the loader gave it, by tensor name, for the tools that describe or export a checkpoint.
    matrices: dict[str, LinearMethod]
    vectors: dict[str, Floats]
    sources: dict[str, Mapping[str, StoredTensor]]  # each matrix's stored tensors, by suffix


def take_rows(projection: Projection, rows: np.ndarray) -> Projection:
    return Linear(projection.weight.take_rows(rows), None if projection.bias is None else projection.bias[rows])


def pull_weights(loader: WeightLoader, spec: ModelSpec) -> ModelWeights:
    """Every weight that `spec` calls for. A missing, misshapen or left-over tensor is an error."""
    body, head = next((names for names in _LAYOUTS if loader.has(f"{names[0]}.embed_tokens")), _LAYOUTS[0])
    puller = _Puller(loader, spec)
    table = f"{body}.embed_tokens"
    if spec.tied and loader.has(head) and not loader.has(table):  # of two tied tensors, a writer may keep either
        puller.spellings[table] = head
    embedding = puller.matrix(table, spec.vocab_size, spec.hidden_size)
    layers = tuple(puller.layer(f"{body}.layers.{index}", index) for index in range(len(spec.layers)))
    norm = puller.norm(f"{body}.norm", spec.hidden_size)
    tied = spec.tied and not (loader.has(head) and loader.has(table))
    output = Linear(embedding) if tied else puller.projection(head, spec.vocab_size, spec.hidden_size)

    checkpoint = loader.checkpoint
    checkpoint.ignore(*(name for name in checkpoint.tensors if name.endswith(_BUFFERS)))
    if body != "model":
        checkpoint.ignore(
            *(name for name in checkpoint.tensors if name.removeprefix("model.").startswith(_OTHER_TOWERS))
        )
    checkpoint.require_consumed()
    return ModelWeights(embedding, layers, norm, output, puller.matrices, puller.vectors, puller.sources)


class _Puller:
    def __init__(self, loader: WeightLoader, spec: ModelSpec) -> None:
        self.loader, self.spec = loader, spec
        self.matrices: dict[str, LinearMethod] = {}
        self.vectors: dict[str, Floats] = {}
        self.sources: dict[str, Mapping[str, StoredTensor]] = {}
        self.spellings: dict[str, str] = {}  # modules that the checkpoint keeps under other names

    def matrix(self, module: str, rows: int, columns: int) -> LinearMethod:
        spelling = self.spellings.get(module, module)
        method = self.loader.linear(spelling, rows, columns)
        if (method.rows, method.columns) != (rows, columns):
            raise PluginError(f"{module} has shape [{method.rows}, {method.columns}], expected [{rows}, {columns}]")
        self.matrices[f"{module}.weight"] = method
        self.sources[f"{module}.weight"] = self.loader.checkpoint.modules.get(self.loader.stored_name(spelling), {})
        return method

    def projection(self, module: str, rows: int, columns: int) -> Projection:
        weight, bias = self.matrix(module, rows, columns), self.loader.bias(self.spellings.get(module, module), rows)
        if bias is not None:
            self.vectors[f"{module}.bias"] = bias
        return Linear(weight, bias)

    def projections(self, parent: str, fused: str, rows: dict[str, int]) -> list[Projection]:
        """Projections of the hidden state that are stored one by one, or stacked under the name `fused`."""
        hidden = self.spec.hidden_size
        if not self.loader.has(f"{parent}.{fused}"):
            return [self.projection(f"{parent}.{name}", count, hidden) for name, count in rows.items()]
        stacked, ends = self.projection(f"{parent}.{fused}", sum(rows.values()), hidden), np.cumsum([*rows.values()])
        return [take_rows(stacked, np.arange(end - count, end)) for end, count in zip(ends, rows.values())]

    def norm(self, module: str, size: int, repeats: int = 1) -> Norm:
        """A norm of `size` values, of which a checkpoint may store a single one of the `repeats`."""
        stored = self.vectors[f"{module}.weight"] = self.loader.vector(module, "weight", size // repeats, size)
        weight = np.tile(stored, size // len(stored)) + np.float32(self.spec.norm_offset)
        return Norm(weight, self.spec.norm_epsilon, self.spec.norm == "layer")

    def layer(self, prefix: str, index: int) -> LayerWeights:
        spec, attention = self.spec, f"{prefix}.self_attn"
        queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        norms = [name and self.norm(f"{prefix}.{name}", spec.hidden_size) for name in _NORM_NAMES[spec.norm_placement]]
        q, k, v = self.projections(attention, "qkv_proj", {"q_proj": queries, "k_proj": keys, "v_proj": keys})
        o = self.projection(f"{attention}.o_proj", spec.hidden_size, queries)
        q, q_norm = self.rotated(q, f"{attention}.q_norm", spec.heads)
        k, k_norm = self.rotated(k, f"{attention}.k_norm", spec.kv_heads)
        experts = spec.experts if spec.experts and index not in spec.experts.dense_layers else None
        dense = experts is None or experts.adapter_scale is not None
        mlp = self.mlp(f"{prefix}.mlp", spec.mlp_size) if dense else None
        before, after, before_mlp, after_mlp = (norm or None for norm in norms)
        mixture = self.mixture(prefix, experts) if experts else None
        return LayerWeights(before, after, before_mlp, after_mlp, q, k, v, o, q_norm, k_norm, mlp, mixture)

    def rotated(self, projection: Projection, norm_module: str, heads: int) -> tuple[Projection, Norm | None]:
        """Queries or keys with their norm, reordered where needed so that rotary pairs are half a head apart."""
        spec, rows = self.spec, projection.weight.rows
        norm = self.norm(norm_module, rows, heads if spec.qk_norm == "head" else 1) if spec.qk_norm else None
        if not spec.adjacent_rotary:
            return projection, norm
        turned = max((2 * len(layer.rope.frequencies) for layer in spec.layers if layer.rope), default=0)
        order = np.arange(rows).reshape(heads, -1)[:, np.r_[0:turned:2, 1:turned:2, turned : spec.head_dim]].ravel()
        return take_rows(projection, order), norm and Norm(norm.weight[order], norm.epsilon, norm.centered)

    def mlp(self, module: str, width: int, names: tuple[str, ...] = ExpertSpec.projections) -> FeedForward:
        *gate, up = self.projections(module, "gate_up_proj", dict.fromkeys(names[:-1], width))
        down = self.projection(f"{module}.{names[-1]}", self.spec.hidden_size, width)
        return Mlp(gate[0], up, down, self.spec.activation) if gate else Mlp(None, up, down, "gelu")

    def mixture(self, prefix: str, experts: ExpertSpec) -> Mixture:
        hidden, spellings = self.spec.hidden_size, [f"{prefix}.{module}" for module in experts.modules]
        present = (name for name in spellings if self.loader.has(f"{name.format(0)}.{experts.projections[-1]}"))
        module = next(present, spellings[0])
        if not self.loader.has(f"{prefix}.{experts.router}") and self.loader.has(f"{prefix}.{ExpertSpec.router}"):
            self.respell(prefix, module, experts)
        router = self.projection(f"{prefix}.{experts.router}", experts.count, hidden)
        if f"{prefix}.mlp.experts.gate_up_proj" in self.loader.checkpoint.tensors:
            routed = self.stacked(f"{prefix}.mlp.experts", module, experts)
        else:
            routed = tuple(self.mlp(module.format(n), experts.width, experts.projections) for n in range(experts.count))
        if not experts.shared_width:
            return Mixture(router, routed)
        gate = self.projection(f"{prefix}.mlp.shared_expert_gate", 1, hidden)
        return Mixture(router, routed, gate, self.mlp(f"{prefix}.mlp.shared_expert", experts.shared_width))

    def respell(self, prefix: str, module: str, experts: ExpertSpec) -> None:
        """Look for the router and the experts under the names that transformers 5 gives them in every family."""
        self.spellings[f"{prefix}.{experts.router}"] = f"{prefix}.{ExpertSpec.router}"
        for n in range(experts.count):
            for own, usual in zip(experts.projections, ExpertSpec.projections):
                self.spellings[f"{module.format(n)}.{own}"] = f"{prefix}.mlp.experts.{n}.{usual}"

    def stacked(self, parent: str, module: str, experts: ExpertSpec) -> tuple[FeedForward, ...]:
        """Plain experts that lie in two tensors, as transformers 5 holds them."""
        take, hidden, width = self.loader.checkpoint.take, self.spec.hidden_size, experts.width
        gate_up = take(f"{parent}.gate_up_proj", FLOAT_NAMES, (experts.count, 2 * width, hidden))
        down = take(f"{parent}.down_proj", FLOAT_NAMES, (experts.count, hidden, width))

        def part(n: int, projection: str, tensor: StoredTensor, rows: slice) -> Projection:
            name, values = f"{module.format(n)}.{projection}.weight", tensor.read()[n, rows]
            piece = replace(tensor, name=name, shape=values.shape, nbytes=values.nbytes, read=values.view)
            self.matrices[name], self.sources[name] = PackedWeight.from_values(values), {"weight": piece}
            return Linear(self.matrices[name])

        def expert(n: int) -> FeedForward:
            places = ((gate_up, slice(width)), (gate_up, slice(width, None)), (down, slice(None)))
            gate, up, out = (part(n, name, *place) for name, place in zip(experts.projections, places))
            return Mlp(gate, up, out, self.spec.activation)

        return tuple(map(expert, range(experts.count)))
