"""Chat templates, in the environment that transformers gives them.

jinja2's sandbox keeps a template from reaching Python, but not from looping or allocating without end.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Callable
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox

MAX_CHARACTERS = 16 << 20


class _Generation(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing in the output."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _refuse(message: object) -> NoReturn:
    raise jinja2.TemplateError(str(message))


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


@functools.lru_cache(maxsize=8)
def _compile(source: str) -> jinja2.Template:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_refuse, strftime_now=lambda pattern: datetime.now().strftime(pattern))
    return environment.from_string(source)


def _render(source: str, variables: dict[str, Any]) -> str:
    parts, length = [], 0
    for part in _compile(source).generate(variables):
        parts.append(part)
        length += len(part)
        if length > MAX_CHARACTERS:
            raise ValueError("it wrote too much text")
    return "".join(parts)


def prepare(_: None) -> Callable[[str, dict[str, Any]], str]:
    return _render
