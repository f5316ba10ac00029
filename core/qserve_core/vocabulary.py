"""A tokenizer and what goes with it, wherever it was stored."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import tokenizers


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: tokenizers.Tokenizer  # its post-processor adds what a raw completion needs, such as BOS
    special_tokens: Mapping[str, str] = field(default_factory=dict)  # template variables, such as bos_token
    chat_templates: Mapping[str, str] = field(default_factory=dict)  # by name; the usual one is "default"
    stop_ids: frozenset[int] = frozenset()  # every token that ends a generation
