"""A rehearsal for grammars: a deep one overflows llguidance's stack, and a few escape its limits on time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import llguidance

REHEARSED_TOKENS = 8


def create_matcher(trie: llguidance.LLTokenizer, definition: str) -> llguidance.LLMatcher:
    return llguidance.LLMatcher(trie, definition, log_level=0, limits=llguidance.LLParserLimits(verbose_errors=False))


def prepare(vocabulary: list[Any]) -> Callable[[Any, str], str]:
    trie = llguidance.LLTokenizer(*vocabulary)

    def rehearse(kind: Any, text: str) -> str:
        """The grammar in llguidance's own form, once it has compiled and run for a few tokens."""
        definition = llguidance.grammar_from(kind, text)
        matcher = create_matcher(trie, definition)
        for step in range(REHEARSED_TOKENS):
            allowed = matcher.compute_logit_bias()
            if matcher.is_error() and not step:
                raise ValueError(" ".join(matcher.get_error().split()))
            if matcher.is_stopped():
                break
            matcher.consume_token(len(allowed) - len(allowed.lstrip(b"\0")))
        return definition

    return rehearse
