"""Every format beside llama.cpp on the same or the nearest type, and its bytes in a second beside Q4_K_M's."""

import pytest

from qserve.bench.figures import Figure
from qserve.bench.speed import Work, compare
from suite import LLAMA_CPP, Q4_K_M, at_least

GGUF = [f"gguf:{name}" for name in ("Q4_0", "Q8_0", "Q2_K", "Q6_K", "IQ4_XS", "IQ2_M", "F16", "BF16")]
NEAREST = {"fp16:float16": "gguf:F16", "fp16:bfloat16": "gguf:BF16"}  # for the others, Q4_0: the peer's fastest
WORKS = (Work(1, 4, 5), 5), (Work(1, 96), 3), (Work(16, 1, 2), 3)


@pytest.fixture(scope="module")
def yardsticks(suite):
    """Q4_K_M by shape, loaded once."""
    loaded = {}
    yield lambda shape: loaded.get(shape) or loaded.setdefault(shape, suite.ours(suite.model(shape)))
    for ours in loaded.values():
        ours.llm.close()


def report(suite, shape, format_name, yardstick):
    nearest = format_name if format_name.startswith("gguf:") else NEAREST.get(format_name, "gguf:Q4_0")
    with (
        suite.ours(suite.model(shape, format_name)) as ours,
        suite.peers(ours, 16, 256, suite.model(shape, nearest)) as peers,
    ):
        names = {"model": shape, "format": format_name, "peer's type": nearest.partition(":")[2]}
        for work, rounds in WORKS:
            single = work.steps and work.batch == 1
            result = compare(ours, ({Q4_K_M: yardstick} if single else {}) | peers, work, suite.rounds(rounds))
            row = result.row(*peers)
            suite.add("Formats", names | row | at_least(row.get(f"against {LLAMA_CPP}"), 1))
            if single:
                share = Figure.of(result.byte_rate(ours) / result.byte_rate(yardstick, Q4_K_M), "%")
                row = {"model": shape, "format": format_name, "GB/s": row["GB/s"], "of Q4_K_M's": share}
                verdict = at_least(share, 0.9) if format_name.startswith(("gptq:", "exl2:")) else {}
                suite.add("Bytes in a second of decoding", row | verdict)


@pytest.mark.shapes("1b")
@pytest.mark.variants(*GGUF, "gptq:4bit-g128-actorder", "exl2:4.0bpw-h6", "awq:4bit-g128")
def test_dense(suite, yardsticks, shape, format_name):
    report(suite, shape, format_name, yardsticks(shape))


def test_experts(suite, yardsticks):
    report(suite, "moe", Q4_K_M, yardsticks("1b"))
