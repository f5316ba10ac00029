"""`qserve eval`."""

from __future__ import annotations

import contextlib
import json
from pathlib import Path
from typing import Any

import click

from .flags import model_argument, model_options

_FIGURES = {
    "perplexity": ("perplexity", ".4f"),
    "reference_perplexity": ("reference perplexity", ".4f"),
    "kl_divergence": ("KL divergence", ".6f"),
    "top_token_agreement": ("top-token agreement", ".2%"),
}


@click.command("eval")
@model_argument
@click.option("--text", "path", required=True, type=click.Path(path_type=Path), help="A UTF-8 text file.")
@click.option("--reference", metavar="MODEL", help="A model to compare with, such as the unquantized one.")
@click.option(
    "--window", type=click.IntRange(1), default=512, show_default=True,
    help="Tokens in a window, of which the second half is scored.",
)  # fmt: skip
@click.option("--max-windows", type=click.IntRange(1), help="Stop after this many windows.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@model_options
def evaluate(
    model: str,
    path: Path,
    reference: str | None,
    window: int,
    max_windows: int | None,
    as_json: bool,
    options: dict[str, Any],
) -> None:
    """Measure perplexity and, with --reference, KL divergence and top-token agreement, each with its standard error."""
    from ..llm import LLM
    from ..tools import evaluate as tool

    text = tool.read_text(path)
    with contextlib.ExitStack() as stack:
        llm = stack.enter_context(LLM(model, **options))
        shared = options | {"quant": None, "revision": None}  # those two describe the first model alone
        other = stack.enter_context(LLM(reference, **shared)) if reference else None
        result = tool.evaluate(llm, text, window, other, max_windows)
    figures = {name: estimate for name in _FIGURES if (estimate := getattr(result, name))}
    if as_json:
        counts = {"window": result.window, "windows": result.windows, "scored_tokens": result.scored_tokens}
        click.echo(json.dumps(counts | {name: estimate._asdict() for name, estimate in figures.items()}, indent=2))
        return
    for name, (value, error) in figures.items():
        label, style = _FIGURES[name]
        click.echo(f"{label:<21} {value:{style}} +/- {error:{style}}")
    click.echo(f"{'scored':<21} {result.scored_tokens} tokens, in {result.windows} x {result.window}")
