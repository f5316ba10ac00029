"""`qserve bench`."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from ..bench.shapes import SHAPES, formats, random_checkpoint
from .flags import model_options
from .terminal import one_line

if TYPE_CHECKING:
    from ..bench.survey import Plan, Survey

ALWAYS_OFF = ("speculation", "enable_prefix_caching")
FOR_SERVERS = ("models", "url", "url_key", "json_path", "prompt_tokens", "new_tokens", "batch", "rounds")
_FILE = click.Path(dir_okay=False, writable=True, path_type=Path)


@click.command()
@click.argument("models", metavar="[MODEL]...", nargs=-1)
@click.option(
    "--shape", "shapes", multiple=True, type=click.Choice(list(SHAPES)), help="Time random weights of this shape."
)
@click.option(
    "--format", "patterns", multiple=True, metavar="PLUGIN[:VARIANT]",
    help="The formats of a shape, with wildcards. Default: each plugin's usual one.",
)  # fmt: skip
@click.option("--prompt-tokens", type=click.IntRange(1, 1 << 20), default=512, show_default=True, help="For prefill.")
@click.option("--new-tokens", type=click.IntRange(1, 1 << 16), default=32, show_default=True, help="For decode.")
@click.option("--batch", type=click.IntRange(1, 1024), default=16, show_default=True, help="Sequences, or clients.")
@click.option("--rounds", type=click.IntRange(1), default=5, show_default=True, help="Of each timing.")
@click.option("--startup/--no-startup", default=True, help="Launch new processes, for the first token and peak memory.")
@click.option("--peers", is_flag=True, help="Also time the other programs that each format's plugin names.")
@click.option("--peer-python", multiple=True, metavar="PEER=PYTHON", help="Run a peer in another environment.")
@click.option("--reference", metavar="MODEL", help="Measure KL divergence from this model, on --text.")
@click.option("--text", type=click.Path(path_type=Path), help="A UTF-8 text file.")
@click.option("--json", "json_path", type=_FILE, help="Write the figures to this .json file.")
@click.option("--plot", type=_FILE, help="Draw speed against size and divergence, as .png, .svg or .pdf.")
@click.option("--url", help="Load this OpenAI-compatible server instead. MODEL is then a name that it serves.")
@click.option("--url-key", metavar="KEY", help="That server's API key.")
@model_options
def bench(models: tuple[str, ...], json_path: Path | None, plot: Path | None, **given: Any) -> None:
    """Measure load time, memory, prefill, decode, batched decode and latency.

    Speculation and the prefix cache are off.
    """
    _check_flags(models, given)
    _check_output("--json", json_path, (".json",), models)
    _check_output("--plot", plot, (".png", ".svg", ".pdf"), models)
    if plot and not importlib.util.find_spec("matplotlib"):
        raise click.UsageError("--plot needs matplotlib; install qserve-llm[plot]")
    from ..bench.endpoint import Endpoint
    from ..bench.figures import write_json
    from ..bench.survey import survey_model, survey_server

    options = given["options"] | dict.fromkeys(ALWAYS_OFF, False)
    randoms = [(shape, name) for shape in given["shapes"] for name in formats(given["patterns"] or ["*"])]
    surveys: list[Survey] = []
    with _plan(given, options) as plan:
        try:
            if given["url"]:
                for name in models or (None,):
                    surveys.append(survey_server(Endpoint(given["url"], name, given["url_key"]), plan))
            else:
                for name, model in _checkpoints(models, randoms):
                    surveys.append(survey_model(name, model, options, plan))
        finally:  # one model's failure does not lose the figures of those before it
            _print(surveys)
    if json_path:
        write_json(json_path, {"models": surveys})
    if plot:
        from ..bench.plot import draw

        draw(surveys, plot)


for _option in bench.params:
    if isinstance(_option, click.Option) and _option.name in ALWAYS_OFF:
        _option.hidden = True


def _check_flags(models: tuple[str, ...], given: dict[str, Any]) -> None:
    context = click.get_current_context()
    for option in context.command.params:
        if option.name and context.get_parameter_source(option.name) is ParameterSource.COMMANDLINE:
            if given["url"] and option.name not in FOR_SERVERS:
                raise click.UsageError(f"{option.opts[0]} does not apply to a server")
            if option.name in ALWAYS_OFF and given["options"][option.name]:
                raise click.UsageError(f"bench always runs without {option.opts[0]}")
    options = given["options"]
    seats = min(options["max_num_seqs"], options["max_num_batched_tokens"] or given["batch"])
    mistakes = {
        "name a model, a --shape or a --url": not (models or given["shapes"] or given["url"]),
        "--format needs --shape": given["patterns"] and not given["shapes"],
        "--url-key needs --url": given["url_key"] and not given["url"],
        "--reference and --text go together": bool(given["reference"]) != bool(given["text"]),
        "--peer-python needs --peers": given["peer_python"] and not given["peers"],
        "--peer-python takes PEER=PYTHON": not all("=" in pair for pair in given["peer_python"]),
        "--batch is more than a step holds; raise --max-num-seqs": not given["url"] and given["batch"] > seats,
    }
    for message, made in mistakes.items():
        if made:
            raise click.UsageError(message)


def _check_output(flag: str, path: Path | None, suffixes: tuple[str, ...], models: Iterable[str]) -> None:
    """Before the work, and so that a slip on the command line cannot overwrite a checkpoint."""
    if path is None:
        return
    if path.suffix not in suffixes:
        raise click.UsageError(f"{flag} takes the name of a {' or '.join(suffixes)} file, not {path}")
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise click.UsageError(f"{flag}: {path.parent} is not a folder that can be written to")
    if any(path.parent.resolve() == Path(model).resolve() for model in models):
        raise click.UsageError(f"{flag}: qserve does not write into a checkpoint's folder")


@contextlib.contextmanager
def _plan(given: dict[str, Any], options: dict[str, Any]) -> Iterator[Plan]:
    from ..bench.survey import Plan
    from ..llm import LLM
    from ..tools.evaluate import read_text

    counts = {name: given[name] for name in ("prompt_tokens", "new_tokens", "batch", "rounds", "startup")}
    pythons = dict(pair.split("=", 1) for pair in given["peer_python"]) if given["peers"] else None
    text = read_text(given["text"]) if given["text"] else ""
    shared: dict[str, Any] = options | {"quant": None, "revision": None, "tensor_parallel_size": 1}
    with LLM(given["reference"], **shared) if given["reference"] else contextlib.nullcontext() as reference:
        yield Plan(**counts, peers=pythons, reference=reference, text=text)


def _checkpoints(models: tuple[str, ...], randoms: list[tuple[str, str]]) -> Iterator[tuple[str, str | Path]]:
    """Each with the shortest name that tells it apart. A random one is deleted when the next is asked for."""
    names = [Path(model).name for model in models]
    yield from zip(names if all(names) and len(set(names)) == len(names) else models, models)
    for shape, name in randoms:
        with tempfile.TemporaryDirectory() as folder:
            yield f"{shape} {name}", random_checkpoint(shape, name, Path(folder))


def _print(surveys: list[Survey]) -> None:
    from ..bench.figures import table

    for rows in (
        [{"model": survey.model} | survey.host for survey in surveys],
        [{"model": survey.model} | survey.summary for survey in surveys if survey.summary],
        [{"model": survey.model} | row for survey in surveys for row in survey.speeds],
        [{"model": survey.model} | row for survey in surveys for row in survey.peers],
    ):
        if rows:
            click.echo("\n".join(map(one_line, table(rows))) + "\n")
