"""Handing each `LinearMethod` to a backend: as a packed weight where it has one, and otherwise as a host call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Generic, TypeVar

from qserve_core import LinearMethod, PackedWeight, Target
from qserve_kernels.columns import without_permutation
from qserve_kernels.ops import Backend, Linear, Mlp, Norm, Routing
from qserve_kernels.sharding import outputs

from .weights import FeedForward, Projection

T = TypeVar("T")


class Lowering(Generic[T]):
    """The backend's ops that take weights, for any `LinearMethod`."""

    def __init__(self, backend: Backend[T]) -> None:
        self._backend = backend
        self._target = Target(backend.name, backend.settings.device, backend.host_dtype)
        self._packed: dict[LinearMethod, PackedWeight | None] = {}

    def embed(self, table: LinearMethod, scale: float) -> T:
        packed = self._packed_form(table) or table.packed()
        if packed:
            return self._backend.embed(packed, scale)
        from qserve_kernels import host

        return self._backend.embed(host.lookup(table, self._target), scale)

    def linear(
        self, x: T, parts: Sequence[Projection], norm: Norm | None = None, into: T | None = None, scale: float = 1.0
    ) -> T:
        packed = [linear for part in parts if (linear := self._linear(part))]
        if len(packed) == len(parts):
            return self._backend.linear(x, packed, norm, into, scale)
        from qserve_kernels import host

        return self.add(self._backend.call(host.linear(parts, self._target), self._normed(x, norm)), into, scale)

    def mlp(self, x: T, mlp: FeedForward, norm: Norm | None = None, into: T | None = None, scale: float = 1.0) -> T:
        packed = self._mlp(mlp)
        if packed:
            return self._backend.mlp(x, packed, norm, into, scale)
        from qserve_kernels import host

        return self.add(self._backend.call(host.mlp(mlp, self._target), self._normed(x, norm)), into, scale)

    def experts(
        self, x: T, logits: T, experts: Sequence[FeedForward], routing: Routing, into: T | None, scale: float
    ) -> T:
        packed = [mlp for expert in experts if (mlp := self._mlp(expert))]
        if len(packed) == len(experts):
            return self._backend.experts(x, logits, packed, routing, into, scale)
        from qserve_kernels import host

        return self.add(self._backend.call(host.experts(experts, routing, self._target), x, logits), into, scale)

    def add(self, x: T, into: T | None, scale: float) -> T:
        return x if into is None and scale == 1 else self._backend.norm(x, None, into, scale)

    def _packed_form(self, method: LinearMethod) -> PackedWeight | None:
        """The packed form, unless the plugin prefers its own kernel. A tied weight gets the same object twice."""
        if method not in self._packed:
            self._packed[method] = None if method.kernel(self._target) else method.packed()
        return self._packed[method]

    def _linear(self, projection: Projection) -> Linear[PackedWeight] | None:
        packed = self._packed_form(projection.weight)
        return Linear(packed, projection.bias) if packed else None

    def _mlp(self, mlp: FeedForward) -> Mlp[PackedWeight] | None:
        gate, up, down = (self._linear(part) if part else None for part in (mlp.gate, mlp.up, mlp.down))
        if not up or not down or (mlp.gate and not gate):
            return None
        # Gate and up produce their rows in the order in which down stores its columns, which saves a gather.
        weight, order = without_permutation(down.weight)
        return Mlp(gate and outputs(gate, order), outputs(up, order), Linear(weight, down.bias), mlp.activation)

    def _normed(self, x: T, norm: Norm | None) -> T:
        return self._backend.norm(x, norm) if norm else x
