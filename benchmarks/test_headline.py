"""Q4_K_M beside llama.cpp: on the 1B shape, on a real model, and on a shape that no kernel was tuned for."""

import pytest

from qserve.bench.speed import Work, compare
from suite import LLAMA_CPP, SMOLLM2, at_least, decode_target

# Decode, prefill and a batch: by whether the model is the real one, and whether the CPU has AVX-512 VNNI
TARGETS = {
    (False, False): (2.0, 2.5, 2.8),
    (False, True): (2.0, 3.0, 3.0),
    (True, False): (2.3, 3.0, 2.8),
    (True, True): (3.0, 3.7, 3.7),
}


@pytest.mark.shapes("1b", SMOLLM2, "1.5b")
def test_q4_k_m(suite, shape):
    real = shape == SMOLLM2
    with suite.ours(suite.model(shape)) as ours, suite.peers(ours, 16, 1024) as peers:
        targets = TARGETS[real, ours.limits.hardware["instruction set"].startswith("avx512")]
        works = (Work(1, 32, 64 if real else 16), 13), (Work(1, 512), 5), (Work(16, 16, 16 if real else 6), 5)
        for (work, rounds), target in zip(works, targets):
            row = compare(ours, peers, work, suite.rounds(rounds * (2 if real else 1))).row(*peers)
            bound = work.steps and work.batch == 1 and not real
            verdict = decode_target(row, target) if bound else at_least(row.get(f"against {LLAMA_CPP}"), target)
            suite.add("Q4_K_M", {"model": shape} | row | verdict)
