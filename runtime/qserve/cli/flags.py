"""The flags that every command which loads a model has."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Any

import click
from click.core import ParameterSource

from ..options import Options

# The same options as vLLM, Aphrodite, TGI and llama-server spell them.
MODEL_ALIASES = ("--model-id", "-m", "--hf-repo", "-hf")
ALIASES = {
    "quant": ("--quantization", "-q", "--quantize"),
    "max_model_len": ("--max-total-tokens", "--ctx-size", "-c"),
    "threads": ("-t",),
    "gpu_memory_utilization": ("-gmu", "--cuda-memory-fraction"),
    "max_num_seqs": ("--max-batch-size", "--parallel", "-np"),
    "max_num_batched_tokens": ("--max-batch-prefill-tokens",),
    "tensor_parallel_size": ("-tp", "--num-shard"),
}
_MULTIPLES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}


class Count(click.ParamType):  # type: ignore[type-arg]
    """An integer as vLLM reads one: 8k is 8000, and 8K is 8192."""

    name = "integer"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int | None:
        if value in ("auto", "-1", "0") and param and param.name == "max_model_len":
            return None
        match = re.fullmatch(r"(\d{1,18})([kmgKMG]?)|(\d{1,9}\.\d{1,9})([kmgKMG])", str(value))
        if not match or not float(match[1] or match[3]):
            self.fail(f"{value!r} is not a positive integer", param, ctx)
        return int(match[1]) * _MULTIPLES[match[2]] if match[1] else round(float(match[3]) * _MULTIPLES[match[4]])


def _flag(option: dataclasses.Field[Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    name, kind, choices = option.name.replace("_", "-"), option.metadata["kind"], option.metadata["choices"]
    return click.option(
        f"--{name}/--no-{name}" if kind is bool else f"--{name}",
        *ALIASES.get(option.name, ()),
        option.name,
        type=click.Choice(choices) if choices else Count() if kind is int else kind,
        default=option.default,
        show_default=option.default is not None,
        help=option.metadata["help"],
    )


def model_argument(command: Callable[..., Any]) -> Callable[..., Any]:
    """Gives a command `model`, which the user may write as its first argument or as --model."""

    @click.argument("model", required=False)
    @click.option("--model", *MODEL_ALIASES, "model_flag", metavar="MODEL", help="The same as the argument.")
    @functools.wraps(command)
    def with_model(model: str | None, model_flag: str | None, **others: Any) -> Any:
        typed = click.get_current_context().get_parameter_source("model_flag") is ParameterSource.COMMANDLINE
        if model and typed:
            raise click.UsageError("the model was given twice, as an argument and as --model")
        if not (model or model_flag):
            raise click.UsageError("name a model: a folder, a file or a Hub repo")
        return command(model=model or model_flag, **others)

    return with_model


def model_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Makes each field of `Options` a flag, and gives a command `options`: the keyword arguments for `LLM`."""
    fields = dataclasses.fields(Options)

    @functools.wraps(command)
    def with_options(**given: Any) -> Any:
        options = {option.name: given.pop(option.name) for option in fields}
        if options["quant"]:  # vLLM names a format together with its kernel, and writes None for no format
            options["quant"] = (
                None if options["quant"] in ("None", "auto") else options["quant"].removesuffix("_marlin")
            )
        Options(**options)  # so that a bad value is reported before any slow import
        return command(options=options, **given)

    flagged: Callable[..., Any] = with_options
    for option in reversed(fields):
        flagged = _flag(option)(flagged)
    return flagged
