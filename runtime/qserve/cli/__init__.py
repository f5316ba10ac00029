"""The `qserve` command."""

from __future__ import annotations

import difflib
import importlib
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

import click

from .terminal import one_line, start_logging

# name: ("module:attribute" within this package, summary). A module is imported only when its command is used.
COMMANDS = {
    "serve": ("serve:serve", "Serve a model over HTTP. This is the default command."),
    "generate": ("generate:generate", "Continue a prompt."),
    "chat": ("generate:chat", "Talk with a model in the terminal."),
    "inspect": ("inspect:inspect", "Show what a checkpoint holds, from its headers."),
    "eval": ("evaluate:evaluate", "Measure perplexity, and divergence from a reference."),
    "bench": ("bench:bench", "Measure speed and memory, or load a server."),
    "export": ("export:export", "Write a plain Hugging Face folder."),
    "plugins": ("plugins:plugins", "List the format plugins."),
}


def _read_environment(command: click.Command) -> None:
    """Let every flag, under each of its long names, be given as QSERVE_<FLAG>."""
    for option in command.params:
        if isinstance(option, click.Option):
            ours = [f"QSERVE_{name[2:].replace('-', '_').upper()}" for name in option.opts if name.startswith("--")]
            given = [option.envvar] if isinstance(option.envvar, str) else option.envvar or ()
            option.envvar = list(dict.fromkeys([*ours, *given]))
    for subcommand in command.commands.values() if isinstance(command, click.Group) else ():
        _read_environment(subcommand)


def command_named(name: str) -> click.Command:
    module, _, attribute = COMMANDS[name][0].partition(":")
    command: click.Command = getattr(importlib.import_module(f"{__name__}.{module}"), attribute)
    _read_environment(command)
    return command


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
        return command_named(cmd_name)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in COMMANDS.items()])

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if not args:
            args = ["serve" if "QSERVE_MODEL" in os.environ else "--help"]
        elif args[0] not in (*COMMANDS, "--help", "-h", "--version"):
            near = difflib.get_close_matches(args[0], COMMANDS, 1, 0.75)
            if near and args[0].isalpha() and not os.path.exists(args[0]):
                raise click.UsageError(f"there is no command or model {args[0]}; did you mean {near[0]}?")
            args = ["serve", *args]
        return super().parse_args(ctx, args)


@click.group(
    "qserve",
    cls=_Commands,
    subcommand_metavar="[COMMAND] MODEL [FLAGS]",
    context_settings={
        "help_option_names": ["--help", "-h"],
        "max_content_width": 120,
        "token_normalize_func": lambda token: token.replace("_", "-"),  # vLLM takes both spellings
    },
)
@click.version_option(package_name="qserve-llm", message="qserve %(version)s")
def _qserve() -> None:
    """Serve a quantized language model, as it was downloaded.

    MODEL is a folder, a file, a Hub repo or repo:NAME, and may be given as --model. `qserve serve --help` lists the
    flags, such as --quant, --dtype and --port. Each flag can also be set in the environment, as QSERVE_<FLAG>.
    """
    start_logging()


def _fail(message: str, status: int = 1) -> NoReturn:
    click.echo(f"qserve: error: {one_line(message)}", err=True)
    sys.exit(status)


def main(args: Sequence[str] | None = None) -> NoReturn:
    try:
        sys.exit(_qserve.main(args, prog_name="qserve", standalone_mode=False))
    except click.ClickException as error:
        _fail(" ".join(error.format_message().split()), error.exit_code)
    except click.Abort:
        sys.exit(130)
    except Exception as error:
        from qserve_core import QServeError

        if not isinstance(error, QServeError | OSError | MemoryError):
            raise
        _fail(str(error) or "out of memory")
