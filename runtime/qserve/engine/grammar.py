"""Structured output: the fields that ask for it, and llguidance's masks."""

from __future__ import annotations

import functools
import json
import threading
from collections.abc import Collection
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from qserve_core import Array, RequestError

from ..fields import Fields
from ..sandbox.process import Sandbox, SandboxError
from ..text.tokenizer import Tokenizer

if TYPE_CHECKING:
    import llguidance

MAX_GRAMMAR_CHARACTERS = 128 << 10
# With free whitespace a weak model can pad its JSON until the tokens run out.
JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Grammar(NamedTuple):
    kind: Literal["json_schema", "regex", "grammar", "lark"]
    text: str
    field: str  # the one that asked for it
    after: tuple[str, ...] = ()  # the output is free until it has produced these texts, in order


def styled_schema(schema: Any, field: str) -> str:
    """A JSON schema, given as an object or as its text, with our layout of JSON unless it sets its own."""
    try:
        schema = json.loads(schema) if isinstance(schema, str) else schema
        return json.dumps({"x-guidance": JSON_STYLE, **schema}, allow_nan=False)
    except (TypeError, ValueError, RecursionError):
        raise RequestError(f"{field} must give a JSON schema, which is a JSON object", field) from None


def read_grammar(fields: Fields) -> Grammar | None:
    structured, response = fields.section("structured_outputs"), fields.section("response_format")
    asked = [
        _grammar(kind, source, prefix + kind, field or prefix + kind)
        for source, prefix, field in ((structured, "", "structured_outputs"), (fields, "guided_", ""))
        for kind in ("json", "regex", "choice", "grammar")
        if source.any(prefix + kind) is not None
    ]
    if structured.get("json_object", bool, False):
        asked.append(_json({"type": "object"}, "structured_outputs"))
    structured.refuse_unread()
    kind = response.required("type", str) if response.values else "text"
    if kind == "json_schema":
        asked.append(_json(response.section("json_schema").required("schema", dict), "response_format"))
    elif kind == "json_object":
        asked.append(_json(response.get("schema", dict, {"type": "object"}), "response_format"))
    elif kind != "text":
        raise response.error("type", "must be text, json_object or json_schema")
    if len(asked) > 1:
        raise RequestError("only one kind of structured output may be asked for", asked[1].field)
    return asked[0] if asked else None


def _json(schema: Any, field: str) -> Grammar:
    return Grammar("json_schema", styled_schema(schema, field), field)


def _grammar(kind: str, source: Fields, name: str, field: str) -> Grammar:
    if kind == "json":
        return _json(source.any(name), field)
    if kind != "choice":
        return Grammar("regex" if kind == "regex" else "grammar", source.required(name, str), field)
    choices = source.required(name, list)
    if not choices or not all(isinstance(choice, str) for choice in choices):
        raise source.error(name, "must be a list of one or more strings")
    quoted = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in choices)
    return Grammar("lark", f"start: CHOICE\nCHOICE: {quoted}", field)


class Constraint:
    """One sequence's place in a grammar."""

    def __init__(self, matcher: llguidance.LLMatcher, grammar: Grammar) -> None:
        self._matcher, self._grammar = matcher, grammar
        self._awaited, self._recent = [text.encode() for text in grammar.after], b""

    def copy(self) -> Constraint:
        return Constraint(self._matcher.deep_copy(), self._grammar)

    def allowed(self, vocabulary: int) -> Array | None:
        """Whether each token may come next, or `None` while the output is free."""
        if self._awaited:
            return None
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        return np.unpackbits(bits, count=vocabulary, bitorder="little").view(bool)

    def accept(self, token: int, piece: bytes) -> bool:
        """Move past a token, and tell whether the grammar is complete."""
        if self._awaited:
            self._recent = self._recent[-len(self._awaited[0]) :] + piece
            if self._awaited[0] in self._recent:
                del self._awaited[0]
            return False
        self._matcher.consume_token(token)
        self._check()
        return self._matcher.is_stopped()

    def _check(self) -> None:
        if self._matcher.is_error():
            reason = " ".join(self._matcher.get_error().split())
            raise RequestError(f"{self._grammar.field} cannot be enforced: {reason:.300}", self._grammar.field)


def _describe(tokenizer: Tokenizer, stop_ids: Collection[int]) -> tuple[str, int, list[int] | None]:
    """The arguments of llguidance's `LLTokenizer`."""
    return tokenizer.backend.to_str(), tokenizer.size, sorted(stop_ids) or None


class GrammarCompiler:
    """Safe to use from any thread. A grammar is compiled here only after it has behaved in the sandbox."""

    def __init__(self, tokenizer: Tokenizer, stop_ids: Collection[int]) -> None:
        self._vocabulary = functools.partial(_describe, tokenizer, stop_ids)
        self.sandbox = Sandbox("grammars", self._vocabulary)
        self._rehearse = functools.lru_cache(maxsize=64)(self.sandbox.ask)
        self._trie: llguidance.LLTokenizer | None = None
        self._lock = threading.Lock()

    def compile(self, grammar: Grammar) -> Constraint:
        if len(grammar.text) > MAX_GRAMMAR_CHARACTERS:
            raise RequestError(f"{grammar.field} is longer than {MAX_GRAMMAR_CHARACTERS} characters", grammar.field)
        import llguidance

        from ..sandbox.grammars import create_matcher

        try:
            with self._lock:
                self._trie = self._trie or llguidance.LLTokenizer(*self._vocabulary())
            definition = self._rehearse(json.dumps([grammar.kind, grammar.text]))
        except (ValueError, SandboxError) as error:
            raise RequestError(f"{grammar.field} cannot be enforced: {error!s:.300}", grammar.field) from None
        return Constraint(create_matcher(self._trie, definition), grammar)
