"""A program that renders chat templates: one JSON line in, one out.

jinja2's sandbox keeps a template from reaching Python, but not from looping or allocating without end. Only a
process of its own can be held to limits on those. It imports nothing of qserve's, so that it starts quickly.
"""

from __future__ import annotations

import contextlib
import faulthandler
import functools
import json
import signal
import sys
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox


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


def _answer(line: str, characters: int) -> dict[str, str]:
    try:
        source, variables = json.loads(line)
        parts = []
        for part in _compile(source).generate(variables):
            parts.append(part)
            characters -= len(part)
            if characters < 0:
                return {"error": "it wrote too much text"}
        return {"text": "".join(parts)}
    except MemoryError:
        return {"error": "it needs too much memory"}
    except Exception as error:  # whatever a template does wrong is its own failure
        return {"error": str(error)[:500]}


def main(seconds: int, memory: int, characters: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, whose end closes our input
    if sys.platform != "win32":
        import resource

        with contextlib.suppress(ValueError):  # macOS refuses this limit
            resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
    for line in sys.stdin:
        faulthandler.dump_traceback_later(seconds, exit=True)  # a watchdog that does not need the GIL
        answer = json.dumps(_answer(line, characters))
        faulthandler.cancel_dump_traceback_later()
        print(answer, flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
