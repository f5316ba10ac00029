"""qserve on a GPU, and its multiplies beside those of its peers.

With TRITON_INTERPRET=1 and `--shape tiny` it runs with no card, which checks this module and measures nothing.
"""

import os

import pytest
import torch

from over_http import report_streaming, serving
from qserve.bench.figures import Figure
from qserve.bench.limits import graph_seconds
from qserve.bench.shapes import SHAPES
from qserve.bench.speed import Work, compare
from qserve.bench.startup import first_token_seconds
from suite import Q4_K_M, under

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
BATCH, PROMPT = (2, 20) if INTERPRETED else (32, 2048)
# With the speed that each should reach on an H100, for the 8B shape in plain GPTQ
WORKS = {Work(1, 512, 128): 400, Work(BATCH, 512, 128): 4500, Work(1, 8192, 128): None, Work(1, PROMPT): 22000}


@pytest.fixture(scope="module")
def device(suite):
    if INTERPRETED:
        return "cpu"
    suite.describe_host(suite.gpu())
    return suite.gpu()


@pytest.mark.shapes("8b")
@pytest.mark.variants("gptq:4bit-g128", "gptq:4bit-g128-actorder", "exl2:4.0bpw-h6", "awq:4bit-g128", Q4_K_M)
def test_card(suite, device, shape, format_name):
    with suite.ours(suite.model(shape, format_name), backend="triton", device=device, max_num_seqs=BATCH) as ours:
        for work, target in ({Work(BATCH, 2, 1): None} if INTERPRETED else WORKS).items():
            work.run(ours, ours.llm.intake.vocabulary)  # to compile and capture what a short warm-up would not
            row = {"model": shape, "format": format_name, "context": work.prompt}
            row |= compare(ours, {}, work, suite.rounds(5)).row()
            judged = (shape, format_name) == ("8b", "gptq:4bit-g128")
            suite.add("GPU", row | {"target on an H100": target if judged else None})
    del ours
    torch.cuda.empty_cache()


@pytest.mark.shapes("8b")
@pytest.mark.variants("gptq:4bit-g128")
def test_launch(suite, device, shape, format_name):
    model, options = suite.model(shape, format_name), suite.options(backend="triton", device=device)
    _, *warm = (first_token_seconds(model, options) for _ in range(1 + suite.rounds(3)))
    suite.add("Start-up", under(f"first token on the GPU, {shape} {format_name}, warm", Figure.of(warm), 6.0))


@pytest.mark.shapes("8b")
@pytest.mark.variants("gptq:4bit-g128")
def test_streaming(suite, device, shape, format_name):
    options = {"backend": "triton", "device": device, "kv_cache_memory_bytes": 4 << 30}  # two copies share the card
    with serving(suite, suite.model(shape, format_name), **options) as served:
        for load in [(1, 1, 1)] if INTERPRETED else [(1, 512, 128), (BATCH, 512, 128)]:
            report_streaming(suite, shape, served, load, 5, {})
    del served
    torch.cuda.empty_cache()


def projections(config):
    hidden, mlp = config["hidden_size"], config["intermediate_size"]
    kv = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    return {
        "qkv": (hidden + 2 * kv, hidden),
        "o": (hidden, hidden),
        "gate_up": (2 * mlp, hidden),
        "down": (hidden, mlp),
    }


def multiply_seconds(prepare, dtype, config, card, repeats):
    """Every layer has a copy of each matrix, so that none stays in the card's cache."""
    from multiplies import Quantized

    weights = {name: Quantized.random(*size, card.device) for name, size in projections(config).items()}
    layers = [
        {name: prepare(weight, card) for name, weight in weights.items()} for _ in range(config["num_hidden_layers"])
    ]

    def seconds(calls):
        def run():
            for multiply, x in calls:
                multiply(x)

        return graph_seconds(run, card.device, repeats)

    times = {}
    for tokens in 1, BATCH, PROMPT:
        inputs = {
            name: torch.randn(tokens, weight.codes.shape[1]).to(card.device, dtype) for name, weight in weights.items()
        }
        for name, x in inputs.items():
            want = x.float() @ weights[name].values().T
            error = float((layers[0][name](x) - want).norm() / want.norm())
            if not error < 0.02:
                raise ValueError(f"{name} is off by {error:.2g} for {tokens} tokens")
            times[name, tokens] = seconds([(layer[name], x) for layer in layers]) / len(layers)
        times["whole step", tokens] = seconds([(layer[name], x) for layer in layers for name, x in inputs.items()])
    return times


@pytest.mark.shapes("8b")
def test_multiplies(suite, device, shape):
    from multiplies import CONTENDERS
    from qserve_kernels.triton.card import Card

    settings = SHAPES[shape], Card.find(device), suite.rounds(5)
    ours, peers = multiply_seconds(*CONTENDERS["qserve"], *settings), {}
    for name in list(CONTENDERS)[1:]:
        try:
            peers[name] = multiply_seconds(*CONTENDERS[name], *settings)
        except (AssertionError, ImportError, OSError, RuntimeError, ValueError) as error:
            suite.add("Peers", {"peer": f"{name}, multiplies", "skipped": str(error).partition("\n")[0]})
    for (matrix, tokens), seconds in ours.items():
        row = {"model": shape, "matrix": matrix, "tokens": tokens, "µs": seconds * 1e6}
        row |= {f"against {name}": Figure.of([times[matrix, tokens] / seconds], "x") for name, times in peers.items()}
        suite.add("GPU multiplies alone, 4 bits in groups of 128", row)
