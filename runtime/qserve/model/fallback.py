"""Serving an architecture that the table lacks through transformers' own model, one sequence at a time."""

from __future__ import annotations

import contextlib
import inspect
import logging
from array import array
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from qserve_core import CheckpointError, Floats, QServeError, Target
from qserve_kernels.runner import PAGE, Chunk, Draw, Runner, Settings
from qserve_kernels.torch.sampling import sample

from ..options import Options
from ..source import Source
from .foreign_class import find_class, longest_context, reported
from .foreign_weights import build_model
from .machine import usable_cores
from .placement import GPU_RESERVE, choose_device, wanted_context

log = logging.getLogger("qserve")

STEP_TOKENS = 512
_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")  # by release and family
_PROBE_STEPS = (3, 2, 1)  # tokens in the trial steps at load


class TransformersRunner(Runner):
    name = "transformers"

    def __init__(self, model: Any, settings: Settings) -> None:
        super().__init__(settings)
        self.arithmetic = f"{settings.dtype} activations"
        self._model = model
        self._parameters = inspect.signature(model.forward).parameters
        self.caching = True  # if not, every step runs the whole sequence
        self._chunked = False  # whether the cache is known to take several tokens after its first step
        self._tokens: list[int] = []
        self._cache: dict[str, Any] = {}
        self._cached = 0  # how many of the tokens the cache has seen
        self._logits = torch.empty(0, 0)

    @property
    def vocab_size(self) -> int:
        """Known once a step has run."""
        return self._logits.shape[1]

    def run(self, chunks: Sequence[Chunk]) -> None:
        (chunk,) = chunks
        if chunk.start == 0:
            self._tokens, self._cache, self._cached, self._chunked = [], {}, 0, False
        if chunk.start != len(self._tokens):
            raise ValueError(f"a step at position {chunk.start} cannot follow {len(self._tokens)} tokens")
        self._tokens += chunk.tokens
        end = len(self._tokens)
        if self._chunked or (chunk.outputs and not self._cached):
            logits = self._forward(end, chunk.outputs)
        elif chunk.outputs:  # a recurrent layer takes a whole prompt, and after that single tokens
            logits = torch.cat([self._forward(stop + 1, 1) for stop in range(self._cached, end)])
        else:
            return
        self._logits = logits[len(logits) - chunk.outputs :].float().cpu().clone()

    @torch.inference_mode()
    def _forward(self, stop: int, outputs: int) -> Tensor:
        ids = torch.tensor([self._tokens[self._cached : stop]], device=self.settings.device)
        arguments = {"logits_to_keep": max(outputs, 1)} if "logits_to_keep" in self._parameters else {}
        with reported(type(self._model).__name__):
            result = self._model(input_ids=ids, use_cache=self.caching, return_dict=True, **self._cache, **arguments)
        self._cache = next(({name: result[name]} for name in _CACHE_NAMES if self.caching and name in result), {})
        self._cached = stop if self._cache else 0
        self._chunked = any(map(_holds_only_attention, self._cache.values()))
        logits: Tensor = result.logits[0]
        return logits

    def logits(self, row: int) -> Floats:
        return self._logits[row].numpy()

    def set_logits(self, row: int, values: Floats) -> None:
        self.logits(row)[:] = values

    def sample(self, draws: Sequence[Draw], vocabulary: int) -> list[int]:
        return sample(self._logits[:, :vocabulary], draws)


def _holds_only_attention(cache: object) -> bool:
    plain = (DynamicLayer, DynamicSlidingWindowLayer)
    return type(cache) is DynamicCache and all(type(layer) in plain for layer in cache.layers)


def load_fallback(source: Source, options: Options) -> TransformersRunner:
    checkpoint, plugin = source.checkpoint, source.detection.plugin
    model_class, config = find_class(checkpoint.path, source.loader.config(), options.trust_remote_code)
    name = model_class.__name__
    _require_honoured(options, name)
    context = wanted_context(options, longest_context(config))
    needed = sum(tensor.nbytes for tensor in checkpoint.tensors.values()) * 5 // 4 + GPU_RESERVE
    _, device = choose_device(replace(options, backend="torch"), needed)
    kind = device.partition(":")[0]
    stored = str(config.dtype).removeprefix("torch.") if kind == "cuda" else "float32"
    dtype = plugin.dtype_policy(kind).resolve(options.activation_dtype, stored)
    tokens, threads = options.max_num_batched_tokens or STEP_TOKENS, options.threads or usable_cores()
    settings = Settings(device, dtype, dtype, -(-context // PAGE), context, tokens, tokens, threads)
    torch.set_num_threads(threads)
    with reported(name):
        model = build_model(model_class, config, source.loader, Target("torch", device, dtype))
        runner = TransformersRunner(model, settings)
        _choose_caching(runner, name, getattr(config.get_text_config(), "vocab_size", 0) // 2)
    log.warning(
        "%s (%s), %s, on %s through transformers: %s; context %d. This path is slow: it serves one request at a "
        "time, with no prefix cache and no speculation%s",
        plugin.name, source.detection.reason, name, device, runner.arithmetic, context,
        "" if runner.caching else ". The model's cache fails or changes its logits, so each step runs the whole text",
    )  # fmt: skip
    return runner


def _choose_caching(runner: TransformersRunner, name: str, first_token: int) -> None:
    """Steps must give the logits of one pass over all their tokens: with the model's cache if they can, or without."""
    tolerance = 0.002 if runner.settings.dtype == "float32" else 0.2  # rounding may change a token's experts

    def trial(steps: Sequence[int], caching: bool) -> Floats:
        runner.caching, start = caching, 0
        rows: list[Floats] = []
        for count in steps:
            runner.run([Chunk(range(first_token + start, first_token + start + count), start, array("i"), count)])
            rows += map(runner.logits, range(count))
            start += count
        return np.array(rows)

    def differs(rows: Floats) -> bool:
        want = whole[: len(rows)]
        return bool((np.linalg.norm(rows - want, axis=1) > tolerance * np.linalg.norm(want, axis=1)).any())

    whole = trial([sum(_PROBE_STEPS)], caching=False)
    with contextlib.suppress(CheckpointError):
        if not differs(trial(_PROBE_STEPS, caching=True)):
            return
    if differs(trial(_PROBE_STEPS[:1], caching=False)):
        raise CheckpointError(f"{name} lets a token see later ones, and qserve runs causal decoders only")


def _require_honoured(options: Options, name: str) -> None:
    honoured = {
        "backend": ("auto", "torch"),
        "kv_cache_dtype": ("auto",),
        "kv_cache_memory_bytes": (None,),
        "tensor_parallel_size": (1,),
        "max_num_seqs": (1, Options.max_num_seqs),
    }
    for option, values in honoured.items():
        if getattr(options, option) not in values:
            raise QServeError(
                f"{name} runs through transformers, which cannot honour {option}={getattr(options, option)}"
            )
