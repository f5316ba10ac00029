"""Rewrite the generated sections of the pages in this folder: python docs/generate.py

A section is what lies between `<!-- generated: NAME -->` and `<!-- end -->`. To add one, add a function to SECTIONS.
"""

from __future__ import annotations

import ast
import dataclasses
import importlib
import inspect
import re
import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import click

import qserve_core
from qserve.cli import COMMANDS, command_named
from qserve.model.architectures import ARCHITECTURES
from qserve.options import Options
from qserve_core import Plugin, hooks, installed_plugins
from qserve_kernels import bits, synthetic

DOCS = Path(__file__).parent
FORMATS = ("fp16", "gptq", "exl2", "gguf", "awq")
EXAMPLE = DOCS.parent / "examples" / "qserve-awq"  # which need not be installed
CLASSES = (
    "Format Claim DtypePolicy Checkpoint StoredTensor WeightLoader LinearMethod Target Kernel PackedWeight Segment "
    "Encoding Plain Slab Vocabulary TokenType Architecture ModelSpec LayerSpec Rope ExpertSpec Peer PeerSession "
    "QServeError CheckpointError"
)
KERNEL_NAMES = {
    bits: "unpack_down unpack_across pack_down pack_across select_columns",
    synthetic: "write_random Matrix byte_tokenizer",
}
_SECTION = re.compile(r"(<!-- generated: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |\n" for line in lines)


def formats() -> str:
    sys.path.append(str(EXAMPLE))
    example = Plugin("awq", importlib.import_module("qserve_awq"))

    def row(name: str) -> list[str]:
        plugin = example if name == example.name else installed_plugins().plugin(name)
        declared, native = plugin.format, [row.model_type for row in ARCHITECTURES]
        held = [kind for kind in native if declared.model_types is None or kind in declared.model_types]
        others = [kind for kind in declared.model_types or () if kind not in native]
        # The first format spells the whole table out.
        architectures = f"as `{FORMATS[0]}`" if held == native and name != FORMATS[0] else ", ".join(held)
        if others or declared.model_types is None:
            architectures += f"; through transformers: {', '.join(others) or 'any other'}"
        return [f"`{name}`", declared.summary, ", ".join(declared.types), declared.head, architectures]

    return table(["`--quant`", "Reads", "Types", "Head", "Architectures (`model_type`)"], map(row, FORMATS))


def flag_table(flags: Iterable[click.Option]) -> str:
    def row(flag: click.Option) -> list[str]:
        choices = f" One of {', '.join(map(str, flag.type.choices))}." if isinstance(flag.type, click.Choice) else ""
        default = flag.default if isinstance(flag.default, str | int | float) and flag.default != "" else None
        value = "" if default is None else f"`{default}`"
        shown = ("on" if default else "off") if flag.is_flag else value
        names = ", ".join(f"`{name}`" for name in dict.fromkeys(flag.opts + flag.secondary_opts))
        return [names, "required" if flag.required else shown, (flag.help or "") + choices]

    return table(["Flag", "Default", "Meaning"], map(row, flags))


def commands() -> str:
    options = {option.name for option in dataclasses.fields(Options)}

    def flags(command: click.Command) -> list[click.Option]:
        return [flag for flag in command.params if isinstance(flag, click.Option) and not flag.hidden]

    def sections(path: str, command: click.Command) -> Iterator[str]:
        usage = [path, *(part.name.upper() for part in command.params if isinstance(part, click.Argument))]
        lacking = options - {flag.name for flag in flags(command)}
        loads = len(lacking) < len(options) / 2
        own = [flag for flag in flags(command) if not (loads and flag.name in options)]
        others = " and ".join(f"`--{name.replace('_', '-')}`" for name in sorted(lacking))
        note = f" It takes the [model options](#model-options){f', except {others}' if others else ''}."
        yield f"### `qserve {' '.join(usage)}`\n"
        yield inspect.cleandoc(command.help or "") + note * loads + "\n"
        yield from [flag_table(own)] if own else []
        for name, subcommand in command.commands.items() if isinstance(command, click.Group) else ():
            yield from sections(f"{path} {name}", subcommand)

    shared = flag_table(flag for flag in flags(command_named("serve")) if flag.name in options)
    intro = "### Model options\n\nWith underscores, these are also the keyword arguments of [`LLM`](python.md).\n"
    return "\n".join([intro, shared, *(part for name in COMMANDS for part in sections(name, command_named(name)))])


def stub(definition: type | Callable[..., object]) -> str:
    """A definition's source, with its comments and docstrings, and without its code and private members."""
    source = textwrap.dedent(inspect.getsource(definition))
    lines, (top,) = dict(enumerate(source.splitlines(), 1)), ast.parse(source).body
    for node in (top, *top.body) if isinstance(top, ast.ClassDef) else (top,):
        name = getattr(getattr(node, "target", None), "id", getattr(node, "name", ""))
        first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
        if name.startswith("_") and name != "__init__":
            dropped = range(first, node.end_lineno + 1)
        elif isinstance(node, ast.FunctionDef):
            start = node.body[0].end_lineno if ast.get_docstring(node) else node.returns.end_lineno
            lines[start] += "" if ast.get_docstring(node) else " ..."
            dropped = range(start + 1, node.end_lineno + 1)
        else:
            continue
        lines = {number: line for number, line in lines.items() if number not in dropped}
    text = "\n".join(line for line in lines.values() if line != "@_hookspec")
    return re.sub(r"\n{3,}", "\n\n", text).strip() + "\n"


def code(definitions: Iterable[type | Callable[..., object]]) -> str:
    return "```python\n" + "\n\n".join(map(stub, definitions)) + "```\n"


def hook_reference() -> str:
    return code(hook for name, hook in vars(hooks).items() if name.startswith("qserve_"))


def classes() -> str:
    return "\n".join(f"### {name}\n\n{code([getattr(qserve_core, name)])}" for name in CLASSES.split())


def functions() -> str:
    core = " ".join(name for name in qserve_core.__all__ if inspect.isfunction(getattr(qserve_core, name)))
    return "\n".join(
        f"### `{module.__name__}`\n\n{code(getattr(module, name) for name in names.split())}"
        for module, names in {qserve_core: core, **KERNEL_NAMES}.items()
    )


SECTIONS: dict[str, Callable[[], str]] = {
    "formats": formats,
    "commands": commands,
    "hooks": hook_reference,
    "classes": classes,
    "functions": functions,
}


def rendered(page: str) -> str:
    return _SECTION.sub(lambda match: match[1] + SECTIONS[match[2]]() + match[3], page)


if __name__ == "__main__":
    for path in DOCS.glob("*.md"):
        if (text := rendered(path.read_text(encoding="utf-8"))) != path.read_text(encoding="utf-8"):
            path.write_text(text, encoding="utf-8", newline="\n")
