"""Batches of 1 to 64: one more sequence should never lower the total speed by much."""

import functools
import itertools

import numpy as np
import pytest

from qserve.bench.figures import Figure, in_turns
from qserve.bench.speed import Work
from suite import SMOLLM2

BATCHES = range(1, 65)
PEER_BATCHES = (1, 2, 4, 8, 16, 32, 64)


@pytest.mark.shapes("1b", SMOLLM2)
def test_sweep(suite, shape):
    steps = 3 if shape == SMOLLM2 else 1
    with suite.ours(suite.model(shape)) as ours, suite.peers(ours, max(BATCHES), 256) as peers:

        def rate(subject, batch):
            work = Work(batch, 1, steps)
            return work.tokens / work.seconds(work.run(subject, ours.llm.intake.vocabulary))

        sides = {}
        for batch in BATCHES:
            subjects = {None: ours, **(peers if batch in PEER_BATCHES else {})}
            sides |= {(name, batch): functools.partial(rate, subject, batch) for name, subject in subjects.items()}
        rate(ours, max(BATCHES))
        rates = {side: np.array(values) for side, values in in_turns(sides, suite.rounds(7)).items()}
    gains = {more: Figure.of(rates[None, more] / rates[None, less], "%") for less, more in itertools.pairwise(BATCHES)}
    for batch in BATCHES:
        row = {"model": shape, "batch": batch, "tok/s": Figure.of(rates[None, batch]), "of the last": gains.get(batch)}
        for name in peers if batch in PEER_BATCHES else ():
            row[f"against {name}"] = Figure.of(rates[None, batch] / rates[name, batch], "x")
        suite.add("Batches", row)
    worst = min(gains, key=lambda batch: gains[batch].value)
    row = {"model": shape, "from": worst - 1, "to": worst, "speed kept": gains[worst]}
    suite.add("The worst step between batches", row | {"target": "95%", "met": gains[worst].value >= 0.95})
