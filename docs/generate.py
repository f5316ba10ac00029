"""Rewrite the generated sections of the pages in this folder: python docs/generate.py

A section is what lies between `<!-- generated: NAME -->` and `<!-- end -->`. To add one, add a function to SECTIONS.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from qserve.model.architectures import ARCHITECTURES
from qserve_core import installed_plugins

DOCS = Path(__file__).parent
FORMATS = ("fp16", "gptq", "exl2", "gguf", "awq")
_SECTION = re.compile(r"(<!-- generated: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |\n" for line in lines)


def formats() -> str:
    def row(name: str) -> list[str]:
        declared, native = installed_plugins().plugin(name).format, [row.model_type for row in ARCHITECTURES]
        held = [kind for kind in native if declared.model_types is None or kind in declared.model_types]
        others = [kind for kind in declared.model_types or () if kind not in native]
        # The first format spells the whole table out.
        architectures = f"as `{FORMATS[0]}`" if held == native and name != FORMATS[0] else ", ".join(held)
        if others or declared.model_types is None:
            architectures += f"; through transformers: {', '.join(others) or 'any other'}"
        return [f"`{name}`", declared.summary, ", ".join(declared.types), declared.head, architectures]

    return table(["`--quant`", "Reads", "Types", "Head", "Architectures (`model_type`)"], map(row, FORMATS))


SECTIONS: dict[str, Callable[[], str]] = {"formats": formats}


def rendered(page: str) -> str:
    return _SECTION.sub(lambda match: match[1] + SECTIONS[match[2]]() + match[3], page)


if __name__ == "__main__":
    for path in DOCS.glob("*.md"):
        if (text := rendered(path.read_text(encoding="utf-8"))) != path.read_text(encoding="utf-8"):
            path.write_text(text, encoding="utf-8", newline="\n")
