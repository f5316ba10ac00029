"""Finding strings in a text that arrives in pieces."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import AnyStr


def undecided(text: AnyStr, markers: Iterable[AnyStr]) -> int:
    """Where the longest ending of `text` that could grow into one of the markers starts; its length if none could."""
    earliest = len(text)
    for marker in markers:
        at = text.find(marker[:1], max(0, len(text) - len(marker) + 1), earliest)
        while at >= 0 and not marker.startswith(text[at:]):
            at = text.find(marker[:1], at + 1, earliest)
        earliest = at if at >= 0 else earliest
    return earliest


class StopStrings:
    """Lets text through up to the first stop string, holding back what may be the start of one."""

    def __init__(self, strings: Sequence[str], keep_match: bool) -> None:
        self._strings = [string.encode() for string in strings]
        self._keep_match = keep_match
        self.held = b""
        self.match: str | None = None

    def feed(self, piece: bytes, may_stop: bool = True) -> bytes:
        text = self.held + piece
        found = [
            (at + len(string), at)
            for string in self._strings
            if may_stop and (at := text.find(string, max(0, len(self.held) - len(string) + 1))) >= 0
        ]
        if found:
            end, start = min(found)  # the one that is complete first, however the text was cut into tokens
            self.match, self.held = text[start:end].decode(), b""
            return text[: end if self._keep_match else start]
        cut = undecided(text, self._strings)
        self.held = text[cut:]
        return text[:cut]
