"""`qserve generate` and `qserve chat`."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import click

from qserve_core import RequestError

from .flags import model_argument, model_options
from .terminal import one_line, write_output


def _sampling_flags(command: Callable[..., Any]) -> Callable[..., Any]:
    flags = [
        click.option("--max-tokens", type=int, help="The most tokens to generate."),
        click.option("--temperature", type=float, help="0 takes the likeliest token.  [default: 1]"),
        click.option("--top-p", type=float, help="Sample from the likeliest tokens that make up this share."),
        click.option("--top-k", type=int, help="Sample from this many of the likeliest tokens."),
        click.option("--min-p", type=float, help="Drop tokens less likely than this share of the likeliest."),
        click.option("--repetition-penalty", type=float, help="Above 1, tokens seen before are less likely."),
        click.option("--seed", type=int, help="Makes the output repeatable."),
        click.option("--stop", multiple=True, help="End at this text. May be repeated."),
        click.option("--ignore-eos", is_flag=True, help="Go on past the model's stop tokens."),
    ]
    for flag in reversed(flags):
        command = flag(command)
    return command


@click.command()
@model_argument
@click.option("--prompt", required=True, help="The text to continue.")
@_sampling_flags
@model_options
def generate(model: str, prompt: str, options: dict[str, Any], **sampling: Any) -> None:
    """Continue a prompt, with no chat template, and print the new text: 128 tokens unless --max-tokens is given."""
    from ..llm import LLM

    with LLM(model, **options) as llm:
        ids = llm.intake.prompt_ids(prompt)
        if sampling["max_tokens"] is None:
            sampling["max_tokens"] = max(1, min(128, llm.context - len(ids)))
        for piece in llm.stream(ids, **sampling):
            write_output(piece)
        write_output("\n")


@click.command()
@model_argument
@click.option("--system", help="A system message to start with.")
@_sampling_flags
@model_options
def chat(model: str, system: str | None, options: dict[str, Any], **sampling: Any) -> None:
    """Talk with a model, a line at a time. /clear forgets the conversation, and Ctrl-D ends it."""
    from ..llm import LLM

    start = [{"role": "system", "content": system}] if system else []
    messages, interactive = list(start), sys.stdin.isatty()
    with LLM(model, **options) as llm:
        while line := _next_line(interactive):
            if line.strip() in ("/clear", ""):
                messages = list(start) if line.strip() else messages
                continue
            asked, answer = [*messages, {"role": "user", "content": line.strip()}], []
            try:
                for piece in llm.stream(asked, **sampling):
                    write_output(piece.completion.reasoning + piece if interactive else piece)
                    answer.append(piece)
            except RequestError as error:
                if not (interactive and len(messages) > len(start)):
                    raise
                click.echo(f"{one_line(str(error))}; /clear starts again", err=True)
                continue
            write_output("\n")
            messages = [*asked, {"role": "assistant", "content": "".join(answer)}]


def _next_line(interactive: bool) -> str:
    if interactive:
        click.echo("> ", nl=False, err=True)
    return sys.stdin.readline()
