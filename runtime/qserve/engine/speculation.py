"""Prompt lookup: guess that the text goes on as it did the last time that it ended this way."""

from __future__ import annotations

import sys

MAX_DRAFT = 15
MAX_BATCH = 8  # with more sequences a step is bound by arithmetic, and guesses gain nothing
TOKEN_CHANCE = 0.3  # of being right, which a guess needs: about what one more token adds to a step with AVX2
CHANCE_PER_NEIGHBOUR = 0.08  # a longer step delays every other sequence in it
_SEARCHED = (1, 2, 3, 5, 8)  # lengths of the endings that are looked up
_FIRST_ODDS = (0.0, 0.12, 0.35, 0.5, 0.6, 0.7, 0.75, 0.8, 0.88)  # that a guess is right, by the length of its match
_LONGEST = len(_FIRST_ODDS) - 1
_LEARNING_RATE = 0.12


class Lookup:
    """One sequence's guesser. It scores its guesses even when they are not sent, so backing off costs no step."""

    __slots__ = ("_matched", "_odds", "_source", "_text")

    def __init__(self) -> None:
        self._text = ""  # a letter for each token, so that `str.rfind` does the searching
        self._source = 0  # where the guess starts, or 0 for none
        self._matched = 0  # how many tokens before it equal the last ones
        self._odds = list(_FIRST_ODDS)

    def draft(self, tokens: list[int], limit: int, batch: int) -> list[int]:
        """Up to `limit` tokens that are likely enough to follow, for a step of `batch` sequences."""
        self._catch_up(tokens)
        if not self._source:
            return []
        period = len(tokens) - self._source
        needed = TOKEN_CHANCE + CHANCE_PER_NEIGHBOUR * (batch - 1)
        draft: list[int] = []
        chance = 1.0
        for ahead in range(min(limit, MAX_DRAFT)):
            chance *= self._odds[min(self._matched + ahead, _LONGEST)]
            if chance < needed:
                break
            draft.append(tokens[self._source + ahead % period])
        return draft

    def _catch_up(self, tokens: list[int]) -> None:
        new = tokens[len(self._text) :]
        for token in new:
            if not self._source:
                break
            hit, level = tokens[self._source] == token, min(self._matched, _LONGEST)
            self._odds[level] += (hit - self._odds[level]) * _LEARNING_RATE
            self._source, self._matched = (self._source + 1, self._matched + 1) if hit else (0, 0)
        self._text = text = self._text + "".join([chr(token % sys.maxunicode) for token in new])
        for length in _SEARCHED:
            if length > self._matched:
                at = text.rfind(text[-length:], 0, -1)
                if at < 0:
                    break
                self._source, self._matched = at + length, length
