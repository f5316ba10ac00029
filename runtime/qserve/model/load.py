"""Loading: from an open checkpoint to a runner."""

from __future__ import annotations

import importlib.util
import logging
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from qserve_core import LinearMethod
from qserve_kernels import create_backend
from qserve_kernels.columns import stored_bytes
from qserve_kernels.ops import Backend
from qserve_kernels.runner import Runner

from ..options import Options
from ..progress import progress
from ..source import Source
from .decoder import Decoder
from .placement import place
from .spec import UnknownArchitectureError, build_spec
from .weights import ModelWeights, pull_weights

if TYPE_CHECKING:
    from ..parallel.collectives import Collectives

log = logging.getLogger("qserve")


@dataclass(frozen=True)
class Model:
    runner: Runner
    vocab_size: int  # columns in a row of logits
    weight_bytes: int
    paged: bool = True  # if not, it serves one sequence at a time, from position 0 on and with no going back


def weight_bytes(weights: ModelWeights) -> int:
    """What the backend will hold. A weight with no packed form stays in its mapped file."""

    def held(method: LinearMethod) -> int:
        packed = method.packed()
        return stored_bytes(packed) if packed else 0

    return sum(map(held, weights.matrices.values()))


def load_model(source: Source, options: Options) -> Model:
    config = source.loader.config()
    try:
        spec = build_spec(config)
    except UnknownArchitectureError as error:
        return _load_foreign(source, options, error)
    weights = pull_weights(source.loader, spec)
    nbytes = weight_bytes(weights)
    backend = create_backend(*place(spec, config, source.detection.plugin, nbytes, options))
    record(backend, source, weights)
    return Model(backend, spec.vocab_size, nbytes)


def record(
    backend: Backend[Any], source: Source, weights: ModelWeights, collectives: Collectives | None = None
) -> None:
    """Pack the weights and record the step. If that fails, the backend is closed."""
    settings = backend.settings
    try:
        spec = build_spec(source.loader.config(), settings.context)
        with progress("Loading", len(spec.layers)) as advance:
            Decoder(backend, spec, collectives).record(weights, advance)
    except BaseException:
        backend.close()
        raise
    log.info(
        "%s (%s), %s, on %s with the %s backend: %s; %s KV cache; context %d",
        source.detection.plugin.name, source.detection.reason, spec.architecture, settings.device, backend.name,
        backend.arithmetic, settings.kv_dtype, settings.context,
    )  # fmt: skip


def _load_foreign(source: Source, options: Options, unknown: UnknownArchitectureError) -> Model:
    if source.checkpoint.container != "huggingface":
        raise unknown
    if not importlib.util.find_spec("transformers"):
        raise UnknownArchitectureError(f"{unknown}; to try it through transformers, install qserve-llm[transformers]")
    from .fallback import load_fallback

    runner = load_fallback(source, options)
    nbytes = sum(tensor.nbytes for tensor in source.checkpoint.tensors.values())
    return Model(runner, runner.vocab_size, nbytes, paged=False)
