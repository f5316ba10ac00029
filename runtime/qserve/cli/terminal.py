"""Writing untrusted text to a terminal, where a control character would be a command."""

from __future__ import annotations

import logging
import sys


def _escaped(text: str, kept: str) -> str:
    return "".join(
        letter if letter.isprintable() or letter in kept else letter.encode("unicode_escape").decode()
        for letter in text
    )


def one_line(text: str) -> str:
    """`text` with its control characters, line breaks included, written as escapes."""
    return _escaped(text, "")


def write_output(text: str) -> None:
    """Write a model's text at once. A pipe or a file gets it unchanged."""
    sys.stdout.write(_escaped(text, "\n\t\u00a0\u200c\u200d\u3000") if sys.stdout.isatty() else text)
    sys.stdout.flush()


class _Log(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        level = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        print(f"qserve: {level}{one_line(record.getMessage())}", file=sys.stderr, flush=True)


def start_logging() -> None:
    log = logging.getLogger("qserve")
    log.handlers, log.level = [_Log()], logging.INFO
