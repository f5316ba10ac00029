"""What serving over HTTP costs and gains. The server is a process of its own, and its clients share its cores."""

import contextlib
import functools

import numpy as np
import pytest

from qserve.bench.endpoint import Endpoint
from qserve.bench.figures import Figure, in_turns, seconds
from qserve.bench.speed import random_prompts
from qserve.bench.subjects import SAMPLING
from serving import launched
from suite import LLAMA_CPP, SMOLLM2, at_least

CLIENTS, PROMPT, NEW, PREFIX = 16, 128, 64, 2000


@contextlib.contextmanager
def serving(suite, shape):
    """A server, the same model in this process, and a source of prompts that neither has seen."""
    model = suite.model(shape)
    flags = "--device", "cpu", "--threads", suite.threads, "--no-speculation"
    with suite.ours(model) as ours, launched(model, *flags) as server:
        endpoint, fresh = Endpoint(server.url), functools.partial(random_prompts, ours.llm.intake.vocabulary)
        endpoint.load(fresh(CLIENTS, 8), 2)
        ours.run(fresh(CLIENTS, 8), 1)
        yield endpoint, ours, fresh


@pytest.mark.shapes("1b", SMOLLM2)
def test_clients(suite, shape):
    real = shape == SMOLLM2
    with serving(suite, shape) as (endpoint, ours, fresh), suite.peers(ours, CLIENTS, 256) as peers:

        def loop(peer):
            timing = peer.run(fresh(CLIENTS, PROMPT), NEW - 1)
            return timing.prefill + sum(timing.steps)

        for clients in 1, CLIENTS:
            sides = {
                "http": lambda n=clients: endpoint.load(fresh(n, PROMPT), NEW).seconds,
                "python": lambda n=clients: seconds(ours.llm.generate, fresh(n, PROMPT), max_tokens=NEW, **SAMPLING),
                **{name: functools.partial(loop, peer) for name, peer in peers.items() if clients > 1},
            }
            rounds = 3 if clients > 1 else 15 if real else 5
            times = {name: np.array(values) for name, values in in_turns(sides, suite.rounds(rounds)).items()}
            row = {"model": shape, "clients": clients, "tok/s": Figure.of(clients * (PROMPT + NEW) / times["http"])}
            share = Figure.of(times["python"] / times["http"], "%")
            suite.add("Streaming over HTTP", row | {"of the Python API's": share} | at_least(share, 0.95))
            if LLAMA_CPP in times:
                ratio = Figure.of(times[LLAMA_CPP] / times["http"], "x")
                title = f"HTTP clients, {PROMPT} tokens in and {NEW} out, both counted"
                suite.add(title, row | {f"against {LLAMA_CPP}": ratio} | at_least(ratio, 2.2))


@pytest.mark.shapes(SMOLLM2)
def test_prefix(suite, shape):
    with serving(suite, shape) as (endpoint, _, fresh):
        prefixes = fresh(suite.rounds(5), PREFIX)
        times = [[endpoint.load([prefix + tail], 1).seconds for tail in fresh(2, 16)] for prefix in prefixes]
    new, cached = np.transpose(times) * 1e3
    gain = Figure.of(new / cached, "x")
    row = {"model": shape, "new, ms": Figure.of(new), "cached, ms": Figure.of(cached), "gain": gain}
    suite.add(f"The first token after a prefix of {PREFIX:,}", row | at_least(gain, 10))
