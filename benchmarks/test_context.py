"""Long prompts beside llama.cpp with its flash attention."""

import itertools

import numpy as np
import pytest

from qserve.bench.figures import Figure, rested
from qserve.bench.speed import OURS, Work, compare, random_prompts
from suite import LLAMA_CPP, at_least, decode_target

LENGTHS = (4096, 8000)  # whole pages of the KV cache
TURN = 512


@pytest.mark.shapes("1b")
def test_long(suite, shape):
    """Each side reads one prompt in turns. The prefix cache only holds qserve's place, as the peer's cache does."""
    with suite.ours(suite.model(shape), enable_prefix_caching=True) as ours, suite.peers(ours, 1, 8192) as peers:
        subjects, vocabulary = {OURS: ours, **peers}, ours.llm.intake.vocabulary
        (prompt,), turns = random_prompts(vocabulary, 1, max(LENGTHS)), {name: [] for name in subjects}
        for subject in subjects.values():
            Work(1, TURN // 2).run(subject, vocabulary)
        for start, end in itertools.pairwise(sorted({*range(0, max(LENGTHS), TURN), *LENGTHS})):
            for name, subject in subjects.items():
                turns[name].append(rested(subject.run, [prompt[:end]], 0, start).prefill)
            if end not in LENGTHS:
                continue
            names = {"model": shape, "context": end}
            row = {"work": "prefill", "tok/s": end / sum(turns[OURS])}
            for name in peers:  # turns are unequal, so the figure is the ratio of sums, and only its spread is theirs
                spread = Figure.of(np.divide(turns[name], turns[OURS]))
                ratio = Figure(sum(turns[name]) / sum(turns[OURS]), spread.low, spread.high, "x")
                row |= {f"{name} tok/s": end / sum(turns[name]), f"against {name}": ratio}
            suite.add("Long contexts", names | row | at_least(row.get(f"against {LLAMA_CPP}"), 2))
            row = compare(ours, peers, Work(1, 1, 8, kept=prompt[:end]), suite.rounds(9)).row(*peers)
            suite.add("Long contexts", names | row | decode_target(row, 2))
