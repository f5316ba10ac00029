"""Time qserve on a GPU through `LLM.generate`, and its multiplies beside those of its peers.

python benchmarks/gpu.py                                              # the 8B shape, on the first card
TRITON_INTERPRET=1 python benchmarks/gpu.py --device cpu --shape tiny   # only checks this script
"""

from __future__ import annotations

import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np
import torch
import triton

from gpu_peers import CONTENDERS, Multiply, Quantized
from qserve import LLM
from qserve.model.placement import kv_bytes_per_token
from qserve.model.spec import build_spec
from qserve.model.weights import pull_weights
from qserve_core import installed_plugins
from qserve_kernels.columns import stored_bytes
from qserve_kernels.triton.card import Card

FORMATS = ("gptq:4bit-g128", "gptq:4bit-g128-actorder", "exl2:4.0bpw-h6", "awq:4bit-g128", "gguf:Q4_K_M")


class Shape(NamedTuple):
    layers: int
    hidden: int
    mlp: int
    heads: int
    kv_heads: int
    vocabulary: int
    batch: int
    context: int
    long_context: int
    prompt: int
    decoded: int  # steps that are timed
    repeats: int

    def config(self) -> dict[str, Any]:
        return {
            "num_hidden_layers": self.layers, "hidden_size": self.hidden, "intermediate_size": self.mlp,
            "num_attention_heads": self.heads, "num_key_value_heads": self.kv_heads, "vocab_size": self.vocabulary,
            "max_position_embeddings": 2 * self.long_context, "rope_theta": 500000.0, "rms_norm_eps": 1e-5,
            "tie_word_embeddings": False,
        }  # fmt: skip

    def projections(self) -> dict[str, tuple[int, int]]:
        hidden, kv = self.hidden, self.hidden // self.heads * self.kv_heads
        rows = {"qkv": hidden + 2 * kv, "o": hidden, "gate_up": 2 * self.mlp}
        return {name: (count, hidden) for name, count in rows.items()} | {"down": (hidden, self.mlp)}


SHAPES = {
    "8b": Shape(32, 4096, 14336, 32, 8, 128256, 32, 512, 8192, 2048, decoded=128, repeats=5),
    "tiny": Shape(1, 256, 256, 2, 1, 512, 2, 10, 24, 20, decoded=2, repeats=1),
}


def wall_seconds(run: Callable[[], object], repeats: int) -> float:
    """The median, after a run that compiles and captures."""
    times = []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def graph_seconds(run: Callable[[], object], device: str, repeats: int) -> float:
    """The median time of `run` as a CUDA graph, by the card's clock."""
    if device == "cpu":
        return wall_seconds(run, repeats)
    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(2 + repeats)]
    for mark in marks:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(stop) for start, stop in pairwise(marks[1:])) / 1e3


def copy_bandwidth(device: str) -> float:
    """Bytes read plus bytes written, in a second."""
    source = torch.rand(1 << (20 if device == "cpu" else 28), device=device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / graph_seconds(lambda: torch.neg(source, out=target), device, 9)


def serving_rows(llm: LLM, shape: Shape, bandwidth: float) -> Iterator[tuple[str, ...]]:
    rng, settings = np.random.default_rng(0), llm.model.runner.settings
    spec = build_spec(llm.source.loader.config())
    per_position = kv_bytes_per_token(spec, settings.kv_dtype)
    weights = llm.model.weight_bytes - stored_bytes(pull_weights(llm.source.loader, spec).embedding.packed())

    def seconds(batch: int, prompt: int, new: int) -> float:
        prompts = rng.integers(2, shape.vocabulary, (batch, prompt)).tolist()
        options = {"max_tokens": new, "temperature": 1.0, "seed": 0, "ignore_eos": True}
        return wall_seconds(lambda: llm.generate(prompts, **options), shape.repeats)

    for batch, context in (1, shape.context), (shape.batch, shape.context), (1, shape.long_context):
        # The shorter run outlasts the others' prompts, so the two differ by steps of the whole batch alone.
        step = (seconds(batch, context, batch + shape.decoded) - seconds(batch, context, batch)) / shape.decoded
        rate = (weights + batch * (context + batch + shape.decoded / 2) * per_position) / step
        name = f"decode, batch {batch}, context {context:,}"
        yield name, f"{batch / step:,.0f}", f"{rate / 1e9:,.0f}", f"{rate / bandwidth:.0%}"
    yield f"prefill, {shape.prompt:,} tokens", f"{shape.prompt / seconds(1, shape.prompt, 1):,.0f}", "", ""


def report_serving(formats: Sequence[str], shape: Shape, device: str, bandwidth: float, scratch: Path | None) -> None:
    print_header("format", "work", "tok/s", "GB/s", "of the copy's bandwidth")
    for name in formats:
        plugin, _, variant = name.partition(":")
        if plugin not in installed_plugins().plugins:
            print_row(name, "skipped: its plugin is not installed", "", "", "")
            continue
        write = installed_plugins().plugin(plugin).call("qserve_random_writers")[variant]
        options = {"speculation": False, "enable_prefix_caching": False, "max_num_seqs": shape.batch}
        with (
            tempfile.TemporaryDirectory(dir=scratch) as folder,
            LLM(write(shape.config(), Path(folder)), backend="triton", device=device, **options) as llm,
        ):
            for row in serving_rows(llm, shape, bandwidth):
                print_row(name, *row)
        torch.cuda.empty_cache()


def multiply_seconds(contender: str, shape: Shape, card: Card) -> dict[tuple[str, int], float]:
    """Every layer has a copy of each matrix, so that none stays in the card's cache."""
    prepare, dtype = CONTENDERS[contender]
    weights = {name: Quantized.random(*size, card.device) for name, size in shape.projections().items()}
    layers = [{name: prepare(weight, card) for name, weight in weights.items()} for _ in range(shape.layers)]

    def seconds(calls: list[tuple[Multiply, torch.Tensor]]) -> float:
        def run() -> None:
            for multiply, x in calls:
                multiply(x)

        return graph_seconds(run, card.device, shape.repeats)

    times = {}
    for tokens in 1, shape.batch, shape.prompt:
        inputs = {
            name: torch.randn(tokens, weight.codes.shape[1]).to(card.device, dtype) for name, weight in weights.items()
        }
        for name, x in inputs.items():
            want = x.float() @ weights[name].values().T
            error = float((layers[0][name](x) - want).norm() / want.norm())
            if not error < 0.02:
                raise ValueError(f"{name} is off by {error:.2g} for {tokens} tokens")
            times[name, tokens] = seconds([(layer[name], x) for layer in layers]) / shape.layers
        times["whole step", tokens] = seconds([(layer[name], x) for layer in layers for name, x in inputs.items()])
    return times


def report_multiplies(shape: Shape, card: Card) -> None:
    ours, peers = multiply_seconds("qserve", shape, card), {}
    for name in list(CONTENDERS)[1:]:
        try:
            peers[name] = multiply_seconds(name, shape, card)
        except (ImportError, OSError, RuntimeError, ValueError) as error:
            print(f"\n{name} is skipped: {error}")
    print("\nMultiplies alone, 4 bits in groups of 128. In brackets: how many times as long as qserve a peer takes.")
    print_header("matrix", "tokens", *(f"{name}, µs" for name in ("qserve", *peers)))
    for key, seconds in ours.items():
        others = (f"{times[key] * 1e6:,.1f} ({times[key] / seconds:.2f})" for times in peers.values())
        print_row(*key, f"{seconds * 1e6:,.1f}", *others)


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*names: str) -> None:
    print()
    print_row(*names)
    print_row(*("---" for _ in names))


@click.command(help=__doc__)
@click.option("--device", default="cuda:0", show_default=True)
@click.option("--shape", type=click.Choice(list(SHAPES)), default="8b", show_default=True)
@click.option("--format", "formats", multiple=True, default=FORMATS, help="PLUGIN:VARIANT; may be repeated.")
@click.option("--scratch", type=click.Path(exists=True, path_type=Path), help="Where to write each checkpoint.")
def main(device: str, shape: str, formats: tuple[str, ...], scratch: Path | None) -> None:
    name = "Triton's interpreter, whose times mean nothing"
    if device != "cpu":
        if not torch.cuda.is_available():
            raise click.ClickException("torch sees no GPU")
        torch.cuda.set_device(torch.device(device).index or 0)
        name = torch.cuda.get_device_name()
    bandwidth = copy_bandwidth(device)
    print(f"{name}; torch {torch.__version__}; Triton {triton.__version__}; a copy moves {bandwidth / 1e9:,.0f} GB/s")
    report_serving(formats, SHAPES[shape], device, bandwidth, scratch)
    report_multiplies(SHAPES[shape], Card.find(device))


if __name__ == "__main__":
    main()
