"""A server beside the same model in this process, on a CPU or on a GPU."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from qserve.bench.endpoint import Endpoint
from qserve.bench.figures import Figure, in_turns, seconds
from qserve.bench.speed import random_prompts
from qserve.bench.startup import option_variables
from qserve.bench.subjects import SAMPLING, Ours, Subject
from serving import launched
from suite import LLAMA_CPP, Suite, at_least


class Served(NamedTuple):
    endpoint: Endpoint
    ours: Ours
    fresh: Callable[[int, int], list[list[int]]]  # so many prompts, of such a length, that neither has seen


@contextlib.contextmanager
def serving(suite: Suite, model: Path, **options: Any) -> Iterator[Served]:
    options |= {"speculation": False, "enable_prefix_caching": True}  # on both sides: a growing cache costs time
    variables = option_variables(suite.options(**options))
    with suite.ours(model, **options) as ours, launched(model, **variables) as server:
        yield Served(Endpoint(server.url), ours, functools.partial(random_prompts, ours.llm.intake.vocabulary))


def report_streaming(
    suite: Suite, shape: str, served: Served, load: tuple[int, int, int], rounds: int, peers: Mapping[str, Subject]
) -> None:
    """`load` is the number of clients, and each one's tokens in and out. Both kinds of token are counted."""
    (endpoint, ours, fresh), (clients, prompt, new) = served, load

    def loop(peer: Subject) -> float:
        timing = peer.run(fresh(clients, prompt), new - 1)
        return timing.prefill + sum(timing.steps)

    sides: dict[str, Callable[[], float]] = {
        "http": lambda: endpoint.load(fresh(clients, prompt), new).seconds,
        "python": lambda: seconds(ours.llm.generate, fresh(clients, prompt), max_tokens=new, **SAMPLING),
    }
    in_turns(sides, 1)  # to warm up
    sides |= {name: functools.partial(loop, peer) for name, peer in peers.items()}
    times = {name: np.array(values) for name, values in in_turns(sides, suite.rounds(rounds)).items()}
    row = {"model": shape, "device": ours.settings.device, "clients": clients, "in": prompt, "out": new}
    row["tok/s, in and out"] = Figure.of(clients * (prompt + new) / times["http"])
    share = Figure.of(times["python"] / times["http"], "%")
    suite.add("Streaming over HTTP", row | {"of the Python API's": share} | at_least(share, 0.95))
    if LLAMA_CPP in times:
        ratio = Figure.of(times[LLAMA_CPP] / times["http"], "x")
        suite.add("HTTP clients beside a batched loop", row | {f"against {LLAMA_CPP}": ratio} | at_least(ratio, 2.2))
