"""From launch to the first token, and the memory that it takes."""

import pytest

from qserve.bench.figures import Figure
from qserve.bench.startup import first_token_seconds, help_seconds, peak_anonymous_bytes
from qserve.model.placement import kv_bytes_per_token
from qserve.model.spec import build_spec
from qserve_kernels.runner import PAGE
from suite import Q4_K_M, under

PROMPT = 8 * PAGE  # more than a step holds, so that every buffer is touched


def test_help(suite):
    suite.add("Start-up", under("qserve --help", help_seconds(suite.rounds(9)), 0.3))


@pytest.mark.shapes("1b")
@pytest.mark.variants(Q4_K_M, "gguf:IQ2_M", "gptq:4bit-g128-actorder", "exl2:4.0bpw-h6")
def test_launch(suite, shape, format_name):
    model, options = suite.model(shape, format_name), suite.options()
    with suite.ours(model) as ours:  # which also warms the caches
        spec = build_spec(ours.llm.source.loader.config())
        cache = (PROMPT + PAGE) * kv_bytes_per_token(spec, ours.settings.kv_dtype)
        stored, packed = ours.file_bytes, ours.llm.model.weight_bytes
    del ours
    (peak,), allowed = peak_anonymous_bytes(model, options, PROMPT), 1.15 * max(stored, packed) + 400e6 + cache
    sizes = {"file, MB": stored, "packed, MB": packed, "peak, MB": peak, "target": allowed}
    row = {"model": shape, "format": format_name} | {name: size / 1e6 for name, size in sizes.items()}
    suite.add("Anonymous memory", row | {"met": peak <= allowed})
    for caches, rounds, target in ("warm", 3, 3.0), ("cold", 1, 8.0):
        times = [first_token_seconds(model, options, caches == "cold") for _ in range(suite.rounds(rounds))]
        suite.add("Start-up", under(f"first token, {shape} {format_name}, {caches}", Figure.of(times), target))
