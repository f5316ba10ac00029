"""KL divergence on a real model and real text, beside llama.cpp's on the same file."""

from pydoc_data.topics import topics

import pytest

from qserve import LLM
from qserve.bench.accuracy import WINDOW, divergence
from smollm2 import REPO
from suite import LLAMA_CPP, SMOLLM2

# Chapters of the language reference, which come with Python
TEXT = "\n".join(topics[name] for name in ("execmodel", "objects", "exceptions", "naming", "customization"))


@pytest.mark.parametrize("reference", ["the same file", "the original weights"])
def test_divergence(suite, reference):
    """The first reference shows the error of the arithmetic alone, and the second includes that of quantizing."""
    model, windows = suite.model(SMOLLM2), suite.rounds(6)
    exact = suite.options(backend="torch", dtype="float32", max_num_batched_tokens=WINDOW, max_num_seqs=WINDOW)
    with (
        LLM(model if reference == "the same file" else REPO, **exact) as plain,
        suite.ours(model) as ours,
        suite.peers(ours, 1, WINDOW) as peers,
    ):
        sides = {"qserve": None, **peers}
        found = {name: divergence(ours.llm, plain, TEXT, windows, peer) for name, peer in sides.items()}
    row = {"float32 reference": reference}
    for name, estimate in found.items():
        row |= {f"{name}, nats": estimate.value, f"{name}'s standard error": estimate.error}
    if LLAMA_CPP in found:
        ratio = found["qserve"].value / found[LLAMA_CPP].value
        row |= {"ratio": ratio, "target": "at most 1.2", "met": ratio <= 1.2}
    suite.add("KL divergence of SmolLM2 Q4_K_M", row)
