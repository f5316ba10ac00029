"""Checks that run sampled weights on each backend, by the same path as a served model."""

from __future__ import annotations

import contextlib
from array import array
from typing import Any, NamedTuple

import numpy as np

from qserve_core import FLOAT_NAMES, DtypePolicy, FloatName, Floats, PackedWeight, QServeError, Target
from qserve_kernels import create_backend
from qserve_kernels.ops import Backend, Linear
from qserve_kernels.runner import PAGE, Chunk, Settings

from ..model.lowering import Lowering
from ..model.placement import choose_device
from ..options import Options
from .failures import blamed, require
from .subject import DEQUANTIZE, PACKED, Sample, Subject

POLICY = "qserve_dtype_policy"
KERNEL = "LinearMethod.kernel"
MANY = 37  # tokens: enough for a matrix-matrix kernel, and no whole number of tiles
_PROBES = 16  # columns that are read off a row of the embedding, as sums under random weights


class Place(NamedTuple):
    backend: str
    device: str
    dtype: FloatName

    def __str__(self) -> str:
        return f"{self.backend} ({self.device}, {self.dtype})"

    @property
    def tolerance(self) -> float:
        """Of an output's usual size. Only float32 leaves the activations unrounded."""
        return 1e-3 if self.dtype == "float32" else 0.03


def check_dtypes(subject: Subject) -> str:
    samples, places = subject.sample_of_each_kind(), _places(subject)
    if all(place.backend != "triton" for place in places):
        subject.gaps.append("the triton backend, which needs Triton, and a GPU or TRITON_INTERPRET=1")
    for place in places:
        for sample in samples:
            check_multiply(subject, sample, place)
    dtypes, backends = (", ".join(dict.fromkeys(place[field] for place in places)) for field in (2, 0))
    return f"{dtypes} on {backends}, for 1 and {MANY} tokens, with {len(samples)} kinds of weight"


def check_multiply(subject: Subject, sample: Sample, place: Place) -> None:
    values, situation = sample.values, f"{sample.module} on {place}"
    inputs = _random(MANY, sample.method.columns)
    with _backend(place) as backend:
        with blamed(KERNEL, situation):
            own = sample.method.kernel(Target(place.backend, place.device, backend.host_dtype))
        declared = subject.plugin.format.kernels.get(place.backend, "shared")
        require(not own or declared != "shared", "qserve_format", f"`kernels` omits its own kernel on {place.backend}")
        hook = f"{KERNEL} or {POLICY}" if own else PACKED if sample.packed else DEQUANTIZE
        with blamed(hook, situation):
            x = backend.outputs(backend.embed(PackedWeight.from_values(inputs)))
            backend.finish(Lowering(backend).linear(x, [Linear(sample.method.take_rows(sample.rows))]))
            _compare(backend, inputs @ values.T, np.linalg.norm(values), place, hook, situation)


def check_lookup(subject: Subject, sample: Sample) -> None:
    values, probes = sample.values, _random(_PROBES, sample.method.columns)
    hook = PACKED if sample.packed else DEQUANTIZE
    for place in {place[:2]: place for place in _places(subject)}.values():  # one dtype on each backend
        situation = f"looking up rows of {sample.module} on {place}"
        with _backend(place) as backend, blamed(hook, situation):
            x = backend.outputs(Lowering(backend).embed(sample.method.take_rows(sample.rows), 1.0))
            backend.finish(backend.linear(x, [Linear(PackedWeight.from_values(probes))]))
            size = np.linalg.norm(values, axis=1).max() * _PROBES**0.5
            _compare(backend, values @ probes.T, size, place, hook, situation)


def _places(subject: Subject) -> list[Place]:
    places: dict[Place, None] = {}
    for backend, wish in (("llvm", "cpu"), ("torch", "cpu"), ("torch", "cuda"), ("triton", "auto")):
        try:
            _, device = choose_device(Options(backend=backend, device=wish), 0)
        except QServeError:
            continue
        with blamed(POLICY, device):
            policy = subject.plugin.dtype_policy(device.partition(":")[0])
        require(isinstance(policy, DtypePolicy), POLICY, "it must return a DtypePolicy")
        sound = (
            policy.supported and {*policy.supported} <= {*FLOAT_NAMES} and policy.preferred in (None, *policy.supported)
        )
        require(sound, POLICY, f"{policy} must support some of {', '.join(FLOAT_NAMES)}, and prefer no other")
        places |= dict.fromkeys(Place(backend, device, dtype) for dtype in policy.supported)
    return list(places)


def _random(rows: int, columns: int) -> Floats:
    """Values that every activation dtype holds exactly."""
    return np.random.default_rng(0).standard_normal((rows, columns)).astype("bfloat16").astype(np.float32)


def _backend(place: Place) -> contextlib.closing[Backend[Any]]:
    tokens = 3 * PAGE
    settings = Settings(place.device, place.dtype, place.dtype, 3, tokens, tokens, tokens, 1)
    return contextlib.closing(create_backend(place.backend, settings))


def _compare(backend: Backend[Any], want: Floats, size: Any, place: Place, hook: str, situation: str) -> None:
    """Token `t` must give row `t` of `want`, whose rows are usually about `size` long."""
    for count in (1, len(want)):
        backend.run([Chunk(range(count), 0, array("i", range(3)), count)])
        got = np.array([backend.logits(row).copy() for row in range(count)])
        error = np.linalg.norm(got - want[:count], axis=1).max() / max(size, 1e-30)
        problem = f"{situation}, with {count} token{'s' * (count > 1)}, is off by {error:.2%} from dequantize"
        require(error <= place.tolerance, hook, problem)
