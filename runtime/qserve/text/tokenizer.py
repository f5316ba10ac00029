"""`Tokenizer`: text to ids, and ids to bytes."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence

import tokenizers

from qserve_core import RequestError, Vocabulary

from .template import ChatTemplate

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# Byte-level vocabularies write printable bytes as themselves, and the others as the letters from U+0100 on.
_PRINTABLE = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
_BYTE_OF_LETTER = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - _PRINTABLE))
}


class Pieces(dict[int, bytes]):
    """The bytes that each token adds to a text, worked out on first use. A `hidden` token adds none."""

    def __init__(self, tokenizer: tokenizers.Tokenizer, hidden: frozenset[int]) -> None:
        super().__init__(dict.fromkeys(hidden, b""))
        self._tokenizer = tokenizer

    def __missing__(self, token: int) -> bytes:
        alone = self._tokenizer.decode([token], skip_special_tokens=False)
        name = (self._tokenizer.id_to_token(token) or "") if "\ufffd" in alone else ""
        if match := _BYTE_TOKEN.fullmatch(name):
            piece = bytes.fromhex(match[1])
        elif name and all(letter in _BYTE_OF_LETTER for letter in name):
            piece = bytes(_BYTE_OF_LETTER[letter] for letter in name)
        else:  # a decoder may strip the space from the start of a text, but not from a second token
            piece = self._tokenizer.decode([token, token], skip_special_tokens=False)[len(alone) :].encode()
        self[token] = piece
        return piece


class Tokenizer:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.backend = backend = vocabulary.tokenizer
        self.template = ChatTemplate(vocabulary.chat_templates, vocabulary.special_tokens)
        added = backend.get_added_tokens_decoder()
        self.size: int = max(backend.get_vocab_size(with_added_tokens=False), max(added, default=-1) + 1)
        self.special_ids = frozenset(index for index, token in added.items() if token.special)
        self.added_ids: dict[str, int] = {token.content: index for index, token in added.items()}
        self._pieces = functools.cache(functools.partial(Pieces, backend))

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise RequestError("the text holds a lone surrogate, which is not valid Unicode") from None
        # Unlike `encode`, this releases the GIL, so a long text does not hold up the engine's thread.
        ids: list[int] = self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return ids

    def encode_prompt(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Like `encode`, but a text that starts with BOS does not get a second one."""
        ids = self.encode(text, add_special_tokens)
        doubled = add_special_tokens and len(ids) > 1 and ids[0] == ids[1] and [ids[0]] == self._prefix
        return ids[1:] if doubled else ids

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        text: str = self.backend.decode(list(ids), skip_special_tokens=skip_special_tokens)
        return text

    def pieces(self, hidden: frozenset[int] = frozenset()) -> Pieces:
        return self._pieces(hidden)

    @functools.cached_property
    def _prefix(self) -> list[int]:
        return self.encode("", add_special_tokens=True)[:1]
