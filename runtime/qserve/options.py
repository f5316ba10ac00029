"""The options of `LLM`, which are also the flags of every command that loads a model."""

from __future__ import annotations

import os
from dataclasses import dataclass, field, fields
from typing import Any

from qserve_core import QServeError


def _option(default: Any, help: str, *, kind: type = str, choices: tuple[str, ...] = ()) -> Any:
    return field(default=default, metadata={"help": help, "kind": kind, "choices": choices})


@dataclass(frozen=True, kw_only=True)
class Options:
    """Integer options are positive. `None` leaves the choice to qserve."""

    quant: str | None = _option(None, "The format that the checkpoint must be in. It is detected either way.")
    dtype: str = _option(
        "auto", "Activation dtype. On a CPU, float32 turns off the rounding of activations to int8.",
        choices=("auto", "float16", "half", "bfloat16", "float32", "float"),
    )  # fmt: skip
    device: str = _option("auto", "auto, cpu, cuda or cuda:N. auto takes the GPU if the model fits.")
    backend: str = _option("auto", "The kernels to use.", choices=("auto", "triton", "llvm", "torch"))
    max_model_len: int | None = _option(None, "Context length. Default: the model's, if memory allows.", kind=int)
    tensor_parallel_size: int = _option(1, "How many ranks share the model: one for each GPU, as a rule.", kind=int)
    tokenizer: str | None = _option(None, "A folder, file or Hub repo whose tokenizer replaces the model's.")
    revision: str | None = _option(None, "The branch, tag or commit of a Hub repo.")
    threads: int | None = _option(None, "CPU threads of each rank. Default: its share of the cores.", kind=int)
    kv_cache_dtype: str = _option(
        "auto", "fp8 types halve the KV cache; fp8 is fp8_e4m3.", choices=("auto", "fp8", "fp8_e4m3", "fp8_e5m2")
    )
    kv_cache_memory_bytes: int | None = _option(None, "The cap on the KV cache.", kind=int)
    gpu_memory_utilization: float = _option(0.9, "The share of a GPU's memory that may be used.", kind=float)
    max_num_seqs: int = _option(64, "The most sequences in one step.", kind=int)
    max_num_batched_tokens: int | None = _option(None, "The most tokens in one step.", kind=int)
    enable_prefix_caching: bool = _option(True, "Reuse the KV pages of prompts seen before.", kind=bool)
    speculation: bool = _option(True, "Guess tokens from the prompt, and verify several in one step.", kind=bool)
    trust_remote_code: bool = _option(False, "Let transformers run code from the checkpoint.", kind=bool)

    def __post_init__(self) -> None:
        for option in fields(self):
            value, kind, choices = getattr(self, option.name), option.metadata["kind"], option.metadata["choices"]
            if value is None and option.default is None:
                continue
            if choices and value not in choices:
                raise QServeError(f"{option.name} must be one of {', '.join(choices)}, not {value!r}")
            if kind in (str, bool) and not isinstance(value, bool if kind is bool else str | os.PathLike):
                raise QServeError(f"{option.name} must be a {kind.__name__}, not {value!r}")
            if kind is int and (type(value) is not int or value < 1):
                raise QServeError(f"{option.name} must be a positive integer, not {value!r}")
            if kind is float and not (isinstance(value, int | float) and 0 < value <= 1):
                raise QServeError(f"{option.name} must be above 0 and at most 1, not {value!r}")

    @property
    def activation_dtype(self) -> str:
        """`dtype` without vLLM's short spellings."""
        return {"half": "float16", "float": "float32"}.get(self.dtype, self.dtype)
