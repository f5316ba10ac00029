"""Reading what a sequence has generated."""

from __future__ import annotations

import codecs
from dataclasses import dataclass, field
from typing import Literal

from ..text.reply import ToolCall
from .logits import Logprobs
from .sequence import FinishReason, Sequence

Utf8Decoder = codecs.getincrementaldecoder("utf-8")


@dataclass(slots=True)
class Completion:
    """All that one sequence generated, or in a stream the next part of it."""

    text: str
    token_ids: list[int]  # with the token that ended it, whose text is left out
    index: int  # among the request's sequences: `n` for the first prompt, then `n` for the next
    finish_reason: FinishReason | Literal["tool_calls"] | None
    stop_reason: int | str | None
    logprobs: list[Logprobs]
    prompt_token_ids: list[int]
    prompt_logprobs: list[Logprobs]  # from the prompt's second token on
    cached_tokens: int
    reasoning: str = ""  # in a chat
    tool_calls: list[ToolCall] = field(default_factory=list)


class Piece(str):
    """The next text of a stream. `completion` holds the tokens and everything else that came with it."""

    completion: Completion

    def __new__(cls, completion: Completion) -> Piece:
        piece = super().__new__(cls, completion.text)
        piece.completion = completion
        return piece

    def __reduce__(self) -> tuple[type[Piece], tuple[Completion]]:
        return Piece, (self.completion,)


class Reader:
    """Gives a sequence's output in parts, each ending on a whole character. It may run on any one thread."""

    def __init__(self, sequence: Sequence, index: int) -> None:
        self.sequence, self.index = sequence, index
        self.prompt = sequence.tokens[: sequence.prompt_length]
        self.position = 0  # generated tokens that have been read
        self.done = False
        self._decoder = Utf8Decoder(errors="replace")

    @property
    def ready(self) -> bool:
        return not self.done and bool(len(self.sequence.pieces) > self.position or self.sequence.finish_reason)

    def read(self) -> Completion:
        """What is new since the last call. Raises the sequence's error, if it ended in one."""
        sequence = self.sequence
        reason = sequence.finish_reason  # first: once it is set, the lists are complete
        if reason and sequence.error:
            raise sequence.error
        start, end = self.position, len(sequence.pieces)
        if sequence.ending and not reason:  # the last token always comes together with the reason
            end = max(start, end - 1)
        self.position, self.done = end, reason is not None
        return Completion(
            self._decoder.decode(b"".join(sequence.pieces[start:end]), self.done),
            sequence.tokens[sequence.prompt_length + start : sequence.prompt_length + end],
            self.index,
            reason,
            sequence.stop_reason if reason else None,
            sequence.logprobs[start:end],
            self.prompt,
            sequence.prompt_logprobs,
            sequence.cached_tokens,
        )
