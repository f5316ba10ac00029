"""`ReplyParser`: splits a chat reply into reasoning, content and tool calls while it arrives."""

from __future__ import annotations

import json
import re
import secrets
import string
from collections.abc import Callable, Collection, Generator
from dataclasses import dataclass, field
from typing import TypeAlias, TypeVar

from .stops import undecided
from .tools import Convention

THINK, END_THINK = "<think>", "</think>"
_JSON_HEAD = re.compile(r'\{\s*"name"\s*:\s*"([\w.:-]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)')
_NAMED_HEAD = re.compile(r"\s*([\w.:-]+)(?:\[CALL_ID\]\w*)?\[ARGS\]\s*(?=\{)")
_LONGEST_HEAD = 512

T = TypeVar("T")
_Parse: TypeAlias = Generator[None, None, T]  # each `yield` waits for more text


@dataclass
class ToolCall:
    """A call, or in a stream the next part of one: only the first part has its id and name."""

    index: int
    id: str = ""
    name: str = ""
    arguments: str = ""  # JSON


@dataclass
class Reply:
    content: str = ""
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)


class _Nesting:
    """Finds where a JSON object that is read in pieces ends."""

    def __init__(self) -> None:
        self.depth = 0
        self._quoted = self._escaped = False

    def scan(self, text: str, start: int = 0) -> int:
        """The position after the object's end, or the length of `text` if it goes on."""
        for at in range(start, len(text)):
            letter = text[at]
            if self._quoted:
                self._quoted = self._escaped or letter != '"'
                self._escaped = letter == "\\" and not self._escaped
            else:
                self._quoted = letter == '"'
                self.depth += (letter == "{") - (letter == "}")
                if not self.depth:
                    return at + 1
        return len(text)


class ReplyParser:
    """The parts add up to the same reply however the text is cut. What looks like a call but is none stays content."""

    def __init__(self, thinking: bool, convention: Convention | None, names: Collection[str], several: bool) -> None:
        self.call_count = 0
        self._convention, self._names, self._several = convention, names, several
        self._text, self._ended, self._reply = "", False, Reply()
        self._steps = self._parse(thinking)

    def feed(self, text: str, last: bool) -> Reply:
        self._text, self._ended, self._reply = self._text + text, last, Reply()
        next(self._steps, None)
        return self._reply

    def _parse(self, thinking: bool) -> _Parse[None]:
        if (yield from self._skip(THINK)) or thinking:
            yield from self._skip("")
            yield from self._until(END_THINK, self._add_reasoning)
            yield from self._skip("")
        convention = self._convention
        if convention and convention.bare:
            yield from self._calls(convention)
        while convention and convention.markers:
            opening = yield from self._until(convention.markers[0], self._add_content)
            if opening is None:
                return
            if not (yield from self._calls(convention)):
                self._add_content(opening)
        while True:
            self._add_content(self._take(len(self._text)))
            yield

    def _calls(self, convention: Convention) -> _Parse[bool]:
        """Read the calls that start here, with the punctuation around them, and tell whether there were any."""
        before, lead = self.call_count, r"\s*\[?\s*"
        while (yield from self._named_call() if "[ARGS]" in convention.markers else self._json_call(lead)):
            lead = r"\s*[,;]?\s*"
        for closing in ("]", *convention.markers[1:], "") if self.call_count > before else ():
            yield from self._skip(closing)
        return self.call_count > before

    def _named_call(self) -> _Parse[bool]:
        while not (head := _NAMED_HEAD.match(self._text, 0, _LONGEST_HEAD)):
            if self._ended or len(self._text) >= _LONGEST_HEAD:
                return False
            yield
        self._take(head.end())
        self._start_call(head[1])
        yield from self._object(_Nesting(), self._add_arguments)
        return True

    def _json_call(self, lead: str) -> _Parse[bool]:
        while (start := len(re.findall(f"^{lead}", self._text)[0])) == len(self._text) and not self._ended:
            yield
        if not self._text.startswith("{", start):
            return False
        nesting, end = _Nesting(), start
        while not (head := _JSON_HEAD.match(self._text, start, start + _LONGEST_HEAD)) or not self._may_call(head[1]):
            end = nesting.scan(self._text, end)
            if not nesting.depth or self._ended:
                return self._whole_call(start, end)
            yield
        self._take(head.end())
        self._start_call(head[1])
        yield from self._object(_Nesting(), self._add_arguments)
        nesting = _Nesting()
        nesting.depth = 1
        yield from self._object(nesting, lambda rest: None)
        return True

    def _whole_call(self, start: int, end: int) -> bool:
        """A call whose keys are in an unusual order cannot be streamed, and is read at its end."""
        try:
            call = json.loads(self._text[start:end])
        except (ValueError, RecursionError):
            return False
        name, arguments = call.get("name"), call.get("arguments", call.get("parameters", {}))
        if not isinstance(name, str) or not self._may_call(name):
            return False
        self._take(end)
        self._start_call(name)
        self._add_arguments(arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False))
        return True

    def _may_call(self, name: str) -> bool:
        """With no marker, only the name of a tool tells a call from an answer in JSON."""
        return name in self._names or not (self._convention and self._convention.bare)

    def _object(self, nesting: _Nesting, sink: Callable[[str], None]) -> _Parse[None]:
        while True:
            sink(self._take(nesting.scan(self._text)))
            if not nesting.depth or self._ended:
                return
            yield

    def _skip(self, marker: str) -> _Parse[bool]:
        """Pass white space and `marker`, if that is what comes next."""
        while marker.startswith(rest := self._text.lstrip()) and not (self._ended or (marker and rest == marker)):
            yield
        if rest.startswith(marker):
            self._text = rest[len(marker) :]
        return rest.startswith(marker)

    def _until(self, marker: str, sink: Callable[[str], None]) -> _Parse[str | None]:
        """Pass on the text before `marker`. Gives the marker with the white space before it, or None at the end."""
        while (at := self._text.find(marker)) < 0:
            if self._ended:
                sink(self._take(len(self._text)))
                return None
            sink(self._take(len(self._text[: undecided(self._text, [marker])].rstrip())))
            yield
        kept = len(self._text[:at].rstrip())
        sink(self._take(kept))
        return self._take(at - kept + len(marker))

    def _take(self, count: int) -> str:
        taken, self._text = self._text[:count], self._text[count:]
        return taken

    def _add_content(self, text: str) -> None:
        self._reply.content += text

    def _add_reasoning(self, text: str) -> None:
        self._reply.reasoning += text

    def _start_call(self, name: str) -> None:
        assert self._convention
        letters = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
        if self._several or not self.call_count:
            self._reply.calls.append(ToolCall(self.call_count, self._convention.id_prefix + letters, name))
        self.call_count += 1

    def _add_arguments(self, text: str) -> None:
        if text and (self._several or self.call_count == 1):
            if not self._reply.calls:
                self._reply.calls.append(ToolCall(self.call_count - 1))
            self._reply.calls[-1].arguments += text
