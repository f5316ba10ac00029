"""Format by backend by shape by batch, through pytest-benchmark, which saves baselines and compares with them."""

import pytest

from qserve.bench.speed import Work
from qserve_kernels import BACKENDS

WORKS = {"prefill": Work(1, 128), "batch1": Work(1, 8, steps=4), "batch16": Work(16, 8, steps=2)}


class Clock:
    """It runs only during the timed part of a turn, so that prefill stays out of the figures for decode."""

    now = 0.0


def clock():
    return Clock.now


@pytest.mark.shapes("135m")
@pytest.mark.variants("*")
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("work", WORKS)
@pytest.mark.benchmark(timer=clock)
def test_speed(benchmark, suite, shape, format_name, backend, work):
    device = "cpu" if backend == "llvm" else "auto" if backend == "torch" else suite.gpu()
    with suite.ours(suite.model(shape, format_name), backend=backend, device=device) as ours:
        turn, rounds = WORKS[work], suite.rounds(2 if backend == "torch" else 10)

        def run():
            Clock.now += turn.seconds(turn.run(ours, ours.llm.intake.vocabulary))

        benchmark.group = f"{shape}, {turn}"
        benchmark.extra_info.update(tokens=turn.tokens, device=ours.settings.device)
        benchmark.pedantic(run, rounds=rounds, warmup_rounds=1)
