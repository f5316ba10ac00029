"""Flags of vLLM, Aphrodite, TGI and llama-server that have no counterpart, so that their launch lines work."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from typing import Any, NamedTuple

import click

from .flags import MODEL_ALIASES

log = logging.getLogger("qserve")


class _Moot(NamedTuple):
    reason: str
    switches: str = ""  # flags that take no value
    settings: str = ""  # flags that take one; after an equals sign come the only values that are accepted


_MOOT = (
    _Moot("it is always on", "--enable-auto-tool-choice --enable-chunked-prefill --enable-prompt-tokens-details"),
    _Moot("it is always on", "--jinja --metrics --cont-batching --enable-reasoning"),
    _Moot("requests are never logged", "--disable-log-requests --no-enable-log-requests --disable-log-stats"),
    _Moot("requests are never logged", "--disable-uvicorn-access-log", "--max-log-len --uvicorn-log-level"),
    _Moot("<think> is always read", settings="--reasoning-parser=deepseek_r1,qwen3"),
    _Moot("a preempted sequence is computed again", settings="--swap-space"),
    _Moot("give each request its seed", settings="--seed"),
    _Moot("sampling defaults are OpenAI's", settings="--generation-config=vllm"),
    _Moot("--max-model-len is the only limit", settings="--max-input-tokens --max-input-length"),
    _Moot("there is one way to split a model", settings="--pipeline-parallel-size=1 -pp=1 --data-parallel-size=1"),
    _Moot("the format is detected", settings="--load-format=auto,safetensors,gguf --tokenizer-mode=auto,slow,hf"),
    _Moot("llguidance is always used", settings="--guided-decoding-backend --structured-outputs-config.backend"),
    _Moot(
        "qserve chooses this itself",
        "--enforce-eager --disable-custom-all-reduce --disable-frontend-multiprocessing",
        "--block-size --distributed-executor-backend --max-seq-len-to-capture --max-batch-total-tokens --sharded "
        "--n-gpu-layers -ngl --flash-attn -fa --batch-size -b --ubatch-size -ub",
    ),
)
LIST_FLAGS = ("--api-key", "--api-keys", "--served-model-name")  # which vLLM lets several values follow


def _option(flag: str, reason: str, is_switch: bool) -> click.Option:
    name, _, accepted = flag.partition("=")

    def note(context: click.Context, option: click.Parameter, value: Any) -> None:
        if accepted and value and value not in accepted.split(","):
            raise click.UsageError(f"{name} {value} is not supported, only {accepted.replace(',', ' or ')}")
        if value:
            log.info("%s has no effect: %s", name, reason)

    key = "".join(letter if letter.isalnum() else "_" for letter in name)
    return click.Option([name, key], is_flag=is_switch, hidden=True, expose_value=False, callback=note)


def foreign_options() -> Iterator[click.Option]:
    for moot in _MOOT:
        yield from (_option(flag, moot.reason, True) for flag in moot.switches.split())
        yield from (_option(flag, moot.reason, False) for flag in moot.settings.split())


def spread_lists(args: list[str]) -> list[str]:
    """Turn `--flag a b` into `--flag a --flag b`, unless b could be the model."""
    flags = [arg.partition("=")[0].replace("_", "-") for arg in args]
    if args and args[0].startswith("-") and not {"--model", *MODEL_ALIASES} & set(flags):
        return args
    spread: list[str] = []
    for arg in args:
        if len(spread) > 1 and spread[-2].replace("_", "-") in LIST_FLAGS and not arg.startswith("-"):
            spread.append(spread[-2])
        spread.append(arg)
    return spread
