"""`Sequence`: one choice of one prompt, from its arrival to its end."""

from __future__ import annotations

import hashlib
import secrets
import time
from array import array
from collections.abc import Callable, Mapping
from typing import Literal, TypeAlias

from qserve_core import Floats, QServeError
from qserve_kernels.runner import Draw

from ..text.stops import StopStrings
from .grammar import Constraint
from .logits import Logprobs, Shaper, needs_shaping
from .sampling import Sampling
from .speculation import Lookup

FinishReason: TypeAlias = Literal["stop", "length", "abort", "error"]
GREEDY = Draw()
_MASK = 2**64 - 1


def _digest(text: str, size: int) -> bytes:
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=size).digest()


class Sequence:
    """Only the thread that steps the engine writes to it. Others may read `pieces`, `logprobs` and `tokens`, which
    only grow; they are complete up to len(pieces) generated tokens, and for good once `finish_reason` is set.
    """

    def __init__(
        self,
        prompt: list[int],
        sampling: Sampling,
        choice: int,
        max_tokens: int,
        eos_ids: frozenset[int],
        piece_of: Mapping[int, bytes],
        constraint: Constraint | None,
    ) -> None:
        self.sampling = sampling
        self.tokens = list(prompt)
        self.prompt_length = len(prompt)
        self.end = len(prompt) + max_tokens
        self.pieces: list[bytes] = []  # the text that each generated token released
        self.logprobs: list[Logprobs] = []
        self.prompt_logprobs: list[Logprobs] = []  # from the second token on
        self.finish_reason: FinishReason | None = None
        self.stop_reason: int | str | None = None  # the requested stop token or string that ended it
        self.error: QServeError | None = None
        self.ending = False  # its last token is being added, and `finish_reason` is about to be set

        # Its place in the cache
        self.pages = array("i")
        self.computed = 0  # positions whose keys and values are in `pages`
        self.page_keys = [_digest(sampling.cache_salt, 32)]  # a root, then the key of each full page
        self.published = 0  # pages that the prefix cache has been offered
        self.cached_tokens = 0

        # If set, it is given the logits of every position of the prompt
        self.observer: Callable[[Sequence, int, Floats], None] | None = None
        self.observed = 0

        self.arrived = time.monotonic()
        self.started = self.first_token = self.finished = 0.0

        self.lookup = Lookup()
        self.shaped_until = self.end if needs_shaping(sampling) else len(prompt) + sampling.min_tokens
        all_stops = eos_ids.union(sampling.stop_token_ids)
        self.shaper = Shaper(sampling, prompt, all_stops, constraint) if self.shaped_until > len(prompt) else None
        self._stop_ids = frozenset(sampling.stop_token_ids) if sampling.ignore_eos else all_stops
        self._stop_strings = StopStrings(sampling.stop, sampling.include_stop_str_in_output) if sampling.stop else None
        self._piece_of = piece_of
        seed = secrets.randbits(64) if sampling.seed is None else sampling.seed + choice
        self._stream = int.from_bytes(_digest(str(seed), 8))

    def draw(self, position: int) -> Draw:
        """How to pick the token at a position. The random number is SplitMix64's, which needs no state."""
        sampling = self.sampling
        if not sampling.temperature:
            return GREEDY
        bits = (self._stream + position * 0x9E3779B97F4A7C15) & _MASK
        bits = ((bits ^ bits >> 30) * 0xBF58476D1CE4E5B9) & _MASK
        bits = ((bits ^ bits >> 27) * 0x94D049BB133111EB) & _MASK
        uniform = (bits >> 40) * 2.0**-24  # exact in float32, where more bits could round up to 1
        return Draw(sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p, uniform)

    def append(self, token: int) -> FinishReason | None:
        """Add a generated token. If it is the last, say why."""
        self.tokens.append(token)
        piece = self._piece_of[token]
        reason: FinishReason | None = "length" if len(self.tokens) >= self.end else None
        if token in self._stop_ids:
            reason, piece = "stop", piece if self.sampling.include_stop_str_in_output else b""
            self.stop_reason = token if token in self.sampling.stop_token_ids else None
        elif self.shaper and self.shaper.accept(token, piece):
            reason = "stop"
        if strings := self._stop_strings:
            piece = strings.feed(piece, len(self.pieces) >= self.sampling.min_tokens)
            if strings.match is not None:
                reason, self.stop_reason = "stop", strings.match
            elif reason:
                piece += strings.held
        self.ending = reason is not None
        self.pieces.append(piece)
        return reason
