"""`Scheduler`: which tokens of which sequences make up the next step.

Sequences are served in order of arrival. When pages run out the youngest gives its pages up, and later computes them
again. The oldest never does, and one whole context fits the pool, so every sequence ends.
"""

from __future__ import annotations

import time
from collections import deque
from typing import TypeAlias

from qserve_kernels.runner import PAGE, Chunk

from .pages import PagePool, page_key
from .sequence import Sequence
from .speculation import MAX_BATCH
from .stats import Stats

Step: TypeAlias = tuple[list[Sequence], list[Chunk]]


class Scheduler:
    def __init__(
        self, pages: int, seats: int, max_tokens: int, max_outputs: int, caching: bool, speculation: bool, stats: Stats
    ) -> None:
        self.pool = PagePool(pages)
        self.running: list[Sequence] = []
        self.waiting: deque[Sequence] = deque()
        self._seats = min(seats, max_tokens, max_outputs)
        self._max_tokens, self._max_outputs = max_tokens, max_outputs
        self._caching, self._speculation, self._stats = caching, speculation, stats

    def schedule(self) -> Step:
        """Every decoding sequence gets its token, so a long prompt only fills the rest of each step."""
        sequences, chunks, prefilling = [], [], []
        for sequence in self.running:  # which preemption shortens from the end
            at = sequence.computed
            if len(sequence.tokens) - at > 1:
                prefilling.append(sequence)
            elif at < len(sequence.pages) * PAGE or self._grow(sequence):
                sequences.append(sequence)
                chunks.append(Chunk(sequence.tokens[at:], at, sequence.pages, 1))
        decoding = len(chunks)
        if prefilling or self.waiting:
            self._add_prefills(prefilling, sequences, chunks)
        if self._speculation and len(chunks) == decoding <= MAX_BATCH:
            self._add_drafts(sequences, chunks)
        return sequences, chunks

    def schedule_ahead(self, sequences: list[Sequence], chunks: list[Chunk]) -> Step | None:
        """The step after this unfinished one, for `run_ahead`, if both do nothing but decode.

        Admitting, preempting, shaping and drafting all wait for the step's tokens, and so for `schedule`.
        """
        single = all(len(chunk.tokens) == chunk.outputs == 1 for chunk in chunks)  # so that chunk i has row i
        if not single or self._admissible():
            return None
        live = [(row, sequence) for row, sequence in enumerate(sequences) if not sequence.finish_reason]
        next_sequences, next_chunks = [], []
        for row, sequence in live:
            at = len(sequence.tokens)  # where the token that is on its way will go
            if not sequence.prompt_length < at == chunks[row].start + 1:  # a first token is never kept waiting
                return None
            if at + 1 == sequence.end:
                continue
            # A guess comes too late for the unfinished step, but says that the next one is likely to have a draft.
            if at + 1 < sequence.shaped_until or self._would_guess(sequence, len(live)):
                return None
            if at == len(sequence.pages) * PAGE and not (self.pool.free and self._grow(sequence)):
                return None
            next_sequences.append(sequence)
            next_chunks.append(Chunk((row,), at, sequence.pages, 1))
        return (next_sequences, next_chunks) if next_chunks else None

    def publish(self, sequence: Sequence) -> None:
        """Offer the pages that a sequence has filled to the prefix cache."""
        full = sequence.computed // PAGE
        for index in range(sequence.published, full if self._caching else 0):
            self.pool.publish(sequence.pages[index], self._key(sequence, index))
        sequence.published = full

    def remove(self, sequence: Sequence) -> None:
        (self.running if sequence.pages else self.waiting).remove(sequence)
        self.pool.release(sequence.pages)
        self._rewind(sequence)

    def restart(self, sequences: list[Sequence]) -> None:
        """Forget the whole cache, and queue these sequences afresh."""
        self.pool, self.running, self.waiting = PagePool(self.pool.count), [], deque(sequences)
        for sequence in sequences:
            self._rewind(sequence)

    @staticmethod
    def _rewind(sequence: Sequence) -> None:
        del sequence.pages[:]
        sequence.computed = sequence.published = 0

    def _grow(self, sequence: Sequence) -> bool:
        """Give a sequence one more page, unless it has to give way itself."""
        while not self.pool.free:
            youngest = self.running[-1]
            self.remove(youngest)
            self.waiting.appendleft(youngest)
            self._stats.preemptions += 1
            if youngest is sequence:
                return False
        sequence.pages.append(self.pool.take())
        return True

    def _add_prefills(self, prefilling: list[Sequence], sequences: list[Sequence], chunks: list[Chunk]) -> None:
        tokens, outputs = self._max_tokens - len(chunks), self._max_outputs - len(chunks)
        queue = deque(prefilling)
        while tokens and outputs and (sequence := queue.popleft() if queue else self._admit()):
            at, left = sequence.computed, len(sequence.tokens) - sequence.computed
            behind = queue or (self.waiting if len(self.running) < self._seats else queue)
            # A long prompt leaves half of the step to a much shorter one behind it.
            shared = behind and 2 * (len(behind[0].tokens) - behind[0].computed) < left and left > self._max_tokens
            count = min(left, -(-tokens // 2) if shared else tokens)
            if sequence.observer and sequence.observed < sequence.prompt_length:
                count = min(count, sequence.observed - at + outputs)
                rows = max(0, at + count - sequence.observed)
            else:
                rows = int(count == left)
            sequences.append(sequence)
            chunks.append(Chunk(sequence.tokens[at : at + count], at, sequence.pages, rows))
            tokens, outputs = tokens - count, outputs - rows

    def _admissible(self) -> tuple[int, list[int]] | None:
        """The first waiting sequence's number of pages, and its cached ones, if there is room for all of its tokens."""
        if not self.waiting or len(self.running) >= self._seats:
            return None
        sequence = self.waiting[0]
        needed = -(-len(sequence.tokens) // PAGE)
        spare = min(len(self.running), self.pool.count // 16)  # or it would soon have to give way again
        cached = self._cached_prefix(sequence)
        return (needed, cached) if needed - sum(map(self.pool.is_held, cached)) + spare <= self.pool.free else None

    def _admit(self) -> Sequence | None:
        """Start the first waiting sequence, if it fits."""
        if not (room := self._admissible()):
            return None
        sequence, (needed, cached) = self.waiting[0], room
        for page in cached:
            self.pool.share(page)
        sequence.pages.extend(cached + [self.pool.take() for _ in range(needed - len(cached))])
        sequence.published, sequence.computed = len(cached), len(cached) * PAGE
        if not sequence.started:
            sequence.started, sequence.cached_tokens = time.monotonic(), sequence.computed
            self._stats.prompt_tokens += sequence.prompt_length
            self._stats.cached_tokens += sequence.cached_tokens
        self.running.append(self.waiting.popleft())
        return sequence

    def _cached_prefix(self, sequence: Sequence) -> list[int]:
        observing = sequence.observer and sequence.observed < sequence.prompt_length
        first_output = sequence.observed if observing else len(sequence.tokens) - 1
        pages = []
        for index in range(first_output // PAGE if self._caching else 0):
            page = self.pool.find(self._key(sequence, index))
            if page is None:
                break
            pages.append(page)
        return pages

    @staticmethod
    def _key(sequence: Sequence, index: int) -> bytes:
        keys = sequence.page_keys
        for missing in range(len(keys) - 1, index + 1):
            keys.append(page_key(keys[-1], sequence.tokens[missing * PAGE : (missing + 1) * PAGE]))
        return keys[index + 1]

    def _would_guess(self, sequence: Sequence, batch: int) -> bool:
        return self._speculation and batch <= MAX_BATCH and bool(sequence.lookup.draft(sequence.tokens, 1, batch))

    def _add_drafts(self, sequences: list[Sequence], chunks: list[Chunk]) -> None:
        room = min(self._max_tokens, self._max_outputs) - len(chunks)
        for index, sequence in enumerate(sequences):
            tokens, pages = sequence.tokens, sequence.pages
            if len(tokens) < sequence.shaped_until or len(tokens) == sequence.prompt_length:
                continue
            reach = (len(pages) + bool(self.pool.free)) * PAGE  # a guess is never worth a preemption
            limit = min(room, min(sequence.end - 1, reach) - len(tokens))
            if draft := sequence.lookup.draft(tokens, limit, len(chunks)):
                if len(tokens) + len(draft) > len(pages) * PAGE:
                    pages.append(self.pool.take())
                chunks[index] = Chunk([tokens[-1], *draft], sequence.computed, pages, len(draft) + 1)
                room -= len(draft)
