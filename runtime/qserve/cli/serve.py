"""`qserve serve`."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

import click

from ..options import Options
from ..parallel.torchrun import follow_if_told
from ..server.listen import claim
from ..server.settings import ServerSettings
from ..text.tools import CONVENTIONS
from .flags import Count, model_argument, model_options
from .foreign import foreign_options, spread_lists

# A key in another server's variable must not be ignored, or changing the command would open the server to all.
KEY_VARIABLES = ("VLLM_API_KEY", "APHRODITE_API_KEY", "LLAMA_API_KEY")


class _Serve(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.allow_extra_args = True  # to refuse them below without quoting them, as one may be a key
        if super().parse_args(ctx, spread_lists(args)):
            raise click.UsageError("there is more than one argument; serve takes only the model")
        return []


def _listed(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> tuple[str, ...]:
    """Values that are repeated, separated by commas, or written as a JSON list."""
    try:
        items = [item for value in values for item in (json.loads(value) if value[:1] == "[" else value.split(","))]
    except ValueError:
        raise click.BadParameter("it is not a valid JSON list") from None
    if not all(isinstance(item, str) and item.strip() for item in items):
        raise click.BadParameter("each value must be a text that is not empty")
    return tuple(item.strip() for item in items)


def _template(context: click.Context, option: click.Parameter, value: str | None) -> str | None:
    if value is None or ("{" in value and not os.path.exists(value)):
        return value
    try:
        return Path(value).read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise click.BadParameter(str(error)) from None


@click.command(cls=_Serve)
@model_argument
@click.option("--host", "--hostname", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option(
    "--port", "-p", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 picks a free one."
)
@click.option(
    "--api-key", "--api-keys", "api_keys", multiple=True, callback=_listed, envvar=KEY_VARIABLES,
    help="A key that every route but /health needs. Several may be given.",
)  # fmt: skip
@click.option(
    "--served-model-name", "--alias", "-a", "names", multiple=True, callback=_listed,
    help="The model's name in the API. If given, requests for other names are refused.",
)  # fmt: skip
@click.option("--allowed-origins", multiple=True, callback=_listed, help="Origins whose web pages may call the API.")
@click.option("--chat-template", "--chat-template-file", callback=_template, help="A template, or a file with one.")
@click.option(
    "--tool-call-parser", type=click.Choice(list(CONVENTIONS)), help="Default: the one that the template shows."
)
@click.option(
    "--max-queued", "--max-concurrent-requests", type=click.IntRange(1), default=ServerSettings.max_queued,
    show_default=True, help="The most sequences that may wait; more get a 429.",
)  # fmt: skip
@click.option(
    "--max-body-bytes", "--payload-limit", type=Count(), default=ServerSettings.max_body_bytes, show_default=True,
    help="The largest request; a larger one gets a 413.",
)  # fmt: skip
@click.option(
    "--drain-seconds", type=click.FloatRange(0, 86400, min_open=True), default=ServerSettings.drain_seconds,
    show_default=True, help="How long requests in progress may go on after SIGTERM.",
)  # fmt: skip
@click.option("--download-dir", "--huggingface-hub-cache", help="Where files from the Hub are kept.")
@model_options
def serve(
    model: str,
    host: str,
    port: int,
    names: tuple[str, ...],
    chat_template: str | None,
    download_dir: str | None,
    options: dict[str, Any],
    **settings: Any,
) -> None:
    """Serve MODEL with OpenAI's API, and TGI's beside it."""
    if download_dir:
        os.environ["HF_HUB_CACHE"] = download_dir  # huggingface_hub reads it when imported, which is later
    follow_if_told(model, Options(**options))  # under torchrun, the port is rank 0's alone
    with claim(host or "127.0.0.1", port) as listener:
        from ..llm import LLM
        from ..server.run import serve_until_signal

        with LLM(model, **options) as llm:
            if chat_template:
                llm.tokenizer.template.sources = {"default": chat_template}
            naming: dict[str, Any] = {"names": names or (model,), "check_names": bool(names)}
            serve_until_signal(llm, listener, ServerSettings(**naming, **settings))


serve.params.extend(foreign_options())
