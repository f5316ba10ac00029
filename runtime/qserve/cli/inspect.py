"""`qserve inspect`."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any

import click

from ..options import Options
from .flags import model_argument, model_options
from .terminal import one_line


@click.command()
@model_argument
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@model_options
def inspect(model: str, as_json: bool, options: dict[str, Any]) -> None:
    """Show what a checkpoint holds and the memory that it needs at --max-model-len, without loading its weights."""
    from ..tools.inspect import inspect_model

    report = inspect_model(model, Options(**options))
    if as_json:
        click.echo(json.dumps(report, indent=2))
        return
    lines = [f"{label:<13} {fact}" for label, fact in _facts(report)]
    if "modules" in report:
        lines += ["", *_module_table(report["modules"])]
    click.echo("\n".join(map(one_line, lines)))


def _size(nbytes: int) -> str:
    return f"{nbytes / 2**30:.2f} GiB" if nbytes >= 2**30 else f"{nbytes / 2**20:.1f} MiB"


def _counted(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name} ({count})" for name, count in counts.items())


def _facts(report: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    files, dtypes = len(report["files"]), report["dtypes"]
    yield "path", report["path"]
    yield "format", f"{report['format']}: {report['reason']}"
    yield "size", f"{_size(report['stored_bytes'])} in {files} file{'s' * (files != 1)}"
    yield "architecture", report["architecture"]
    if "shape" in report:
        memory = report["memory"]
        parts = f"{_size(memory['weight_bytes'])} of weights, {_size(memory['kv_cache_bytes'])} of KV cache"
        yield "shape", ", ".join(f"{name} {size}" for name, size in report["shape"].items())
        yield "weights", f"{report['parameters']:,} parameters, {report['bits_per_weight']:.2f} bits per weight"
        yield "head", report["head"]
        yield "memory", f"{_size(memory['total_bytes'])} at a context of {memory['context']}: {parts}"
    yield "dtypes", f"tensors: {_counted(dtypes['tensors'])}; activations: {', '.join(dtypes['activations'])}"
    if tokenizer := report["tokenizer"]:
        added = " ".join(tokenizer["added_to_prompts"]) or "nothing"
        yield "tokenizer", f"{tokenizer['kind']}, {tokenizer['tokens']} tokens; adds {added} to a prompt"
        yield "stop tokens", " ".join(tokenizer["stop_tokens"]) or "none"
        yield "templates", ", ".join(tokenizer["chat_templates"]) or "none"
    yield from (("note", note) for note in report["notes"])


def _module_table(modules: list[dict[str, Any]]) -> Iterator[str]:
    width = max(len(module["name"]) for module in modules)
    yield f"{'module':<{width}} {'weights':>15} {'bits':>6}  types"
    for module in modules:
        figures = f"{module['weights']:>15,} {module['bits_per_weight']:>6.2f}"
        yield f"{module['name']:<{width}} {figures}  {_counted(module['types'])}"
