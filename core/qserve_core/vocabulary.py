"""A tokenizer and what goes with it, wherever it was stored."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import TYPE_CHECKING

import numpy as np

from .arrays import Array
from .errors import CheckpointError

if TYPE_CHECKING:
    import tokenizers

MAX_MERGES = 1 << 21
MAX_PIECE_LENGTH = 256  # longer pieces get no merges, whose cost is the square of the length


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: tokenizers.Tokenizer  # its post-processor adds what a raw completion needs, such as BOS
    special_tokens: Mapping[str, str] = field(default_factory=dict)  # template variables, such as bos_token
    chat_templates: Mapping[str, str] = field(default_factory=dict)  # by name; the usual one is "default"
    stop_ids: frozenset[int] = frozenset()  # every token that ends a generation


class TokenType(IntEnum):
    """SentencePiece's numbering, which GGUF shares."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


def whole_tokens(tokens: Sequence[str], types: Sequence[int] | Array) -> list[tokenizers.AddedToken]:
    """The tokens that are matched before any splitting. Of these, only user-defined ones show in the output."""
    from tokenizers import AddedToken

    whole = np.flatnonzero(np.isin(types, (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)))
    return [AddedToken(tokens[n], normalized=False, special=bool(types[n] != TokenType.USER_DEFINED)) for n in whole]


def sentencepiece_tokenizer(
    tokens: Sequence[str], scores: Sequence[float], types: Sequence[int], add_space_prefix: bool = True
) -> tokenizers.Tokenizer:
    """SentencePiece's BPE, from its pieces in id order. It has no post-processor, so it adds no BOS."""
    from tokenizers import Tokenizer, decoders, models, normalizers

    ids = dict(zip(tokens, range(len(tokens))))
    best_first = np.argsort(-np.array(scores, float), kind="stable").tolist()
    pieces = (tokens[n] for n in best_first if types[n] == TokenType.NORMAL and len(tokens[n]) <= MAX_PIECE_LENGTH)
    splits = (
        (left, right)
        for piece in pieces
        for cut in range(1, len(piece))
        if (left := piece[:cut]) in ids and (right := piece[cut:]) in ids
    )
    merges = list(itertools.islice(splits, MAX_MERGES + 1))
    if len(merges) > MAX_MERGES:
        raise CheckpointError(f"the tokenizer's pieces make more than {MAX_MERGES} merges")
    unknown = next((token for token, kind in zip(tokens, types) if kind == TokenType.UNKNOWN), None)
    tokenizer = Tokenizer(models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    prefix = [normalizers.Prepend("▁")] if add_space_prefix else []
    tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", "▁")])
    strip = [decoders.Strip(" ", 1, 0)] if add_space_prefix else []
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), *strip]
    )
    tokenizer.add_tokens(whole_tokens(tokens, types))
    return tokenizer
