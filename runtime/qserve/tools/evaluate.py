"""Perplexity, and the divergence from a reference model, measured as llama-perplexity measures them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from qserve_core import Array, Floats, QServeError

from ..engine.logits import NotFiniteError
from ..llm import LLM
from ..progress import progress

SHORTEST_WINDOW = 8
_ROWS = 32  # of logits at a time, to keep temporaries small


class Estimate(NamedTuple):
    value: float
    error: float  # one standard error


@dataclass(frozen=True)
class Evaluation:
    window: int
    windows: int
    scored_tokens: int
    perplexity: Estimate
    reference_perplexity: Estimate | None = None
    kl_divergence: Estimate | None = None  # of the model from the reference, in nats
    top_token_agreement: Estimate | None = None


def read_text(path: Path) -> str:
    """The text, whatever its line ends, and with or without a byte-order mark or a last newline."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise QServeError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise QServeError(
            f"{path}: not UTF-8 at byte {error.start}; is it UTF-16 or Latin-1? Save it as UTF-8"
        ) from None
    if "\0" in text:
        raise QServeError(f"{path}: it holds NUL characters; is it UTF-16 or binary? Save it as UTF-8")
    return text.rstrip("\n")


def evaluate(
    llm: LLM, text: str, window: int, reference: LLM | None = None, max_windows: int | None = None
) -> Evaluation:
    """Cut the text into whole windows, and score the second half of each, so that every token has some context."""
    ids, bos = _token_ids(llm, text)
    models = [llm, reference] if reference else [llm]
    window = min(window, len(ids), *(model.context for model in models))
    if window < SHORTEST_WINDOW:
        raise QServeError(f"the text or the window is too short: at least {SHORTEST_WINDOW} tokens are needed")
    starts = range(0, len(ids) - window + 1, window)[:max_windows]
    if reference:
        _require_same_tokens(llm, reference, set(ids))
    samples = []
    with progress("Evaluating", len(starts)) as advance:
        for start in starts:
            tokens = bos + ids[start + len(bos) : start + window]
            logits = [model.logits(tokens[:-1]).numpy() for model in models]
            for at in range(window // 2, window - 1, _ROWS):
                samples.append(_measure(tokens[at + 1 : at + 1 + _ROWS], *(rows[at : at + _ROWS] for rows in logits)))
            advance()
    losses, *compared = np.hstack(samples)
    extra = (_perplexity(compared[0]), _mean(compared[1]), _mean(compared[2])) if reference else ()
    return Evaluation(window, len(starts), len(losses), _perplexity(losses), *extra)


def _token_ids(llm: LLM, text: str) -> tuple[list[int], list[int]]:
    """The ids of the text, in which special tokens count as plain text, and the BOS that they start with, if any."""
    tokenizer = llm.tokenizer
    tokenizer.backend.encode_special_tokens = True
    try:
        bos = tokenizer.encode("a", add_special_tokens=True)[:1]
        bos = [] if bos == tokenizer.encode("a")[:1] else bos
        return bos + tokenizer.encode(text), bos
    finally:
        tokenizer.backend.encode_special_tokens = False


def _require_same_tokens(llm: LLM, reference: LLM, ids: set[int]) -> None:
    ours, theirs = llm.tokenizer.pieces(), reference.tokenizer.pieces()
    if different := [index for index in ids if ours[index] != theirs[index]]:
        index = min(different)
        raise QServeError(
            f"the reference has another vocabulary: its token {index} is {theirs[index]!r}, not {ours[index]!r}"
        )


def _log_softmax(logits: Floats) -> Array:
    largest = logits.max(1, keepdims=True)
    if not np.isfinite(largest).all():
        raise NotFiniteError
    shifted: Array = logits - largest
    shifted -= np.log(np.exp(shifted).sum(1, np.float64, keepdims=True)).astype(np.float32)
    return shifted


def _measure(targets: list[int], logits: Floats, reference: Floats | None = None) -> Array:
    """A column for each token: its loss, and with a reference also that one's loss, the divergence and agreement."""
    if reference is None:
        return -_log_softmax(logits)[None, range(len(targets)), targets]
    shared = min(logits.shape[1], reference.shape[1])  # one head may be padded
    ours, theirs = _log_softmax(logits[:, :shared]), _log_softmax(reference[:, :shared])
    divergence = (np.exp(theirs) * (theirs - ours)).sum(1, np.float64)
    agreement = ours.argmax(1) == theirs.argmax(1)
    return np.vstack([_measure(targets, logits), _measure(targets, reference), divergence, agreement])


def _mean(samples: Array) -> Estimate:
    deviation = float(samples.std(dtype=np.float64, ddof=1))
    return Estimate(float(samples.mean(dtype=np.float64)), deviation / math.sqrt(len(samples)))


def _perplexity(losses: Array) -> Estimate:
    loss = _mean(losses)
    if loss.value > 700:
        raise QServeError(f"the mean loss is {loss.value:.0f} nats, too large for a perplexity; the model is broken")
    return Estimate(math.exp(loss.value), math.exp(loss.value) * loss.error)
