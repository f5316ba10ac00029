"""What is counted, and what is timed. Clocks are replaced, so nothing here depends on a speed."""

from types import SimpleNamespace

import numpy as np
import pytest

from qserve import QServeError
from qserve.bench import shapes, subjects
from qserve.bench.cost import Cost
from qserve.bench.figures import Figure, in_turns, table
from qserve.bench.speed import Comparison, Work, random_prompts
from qserve.bench.subjects import Ours, Timing
from qserve.source import open_source
from qserve_core import installed_plugins
from qserve_kernels.llvm import probes
from qserve_kernels.llvm.compiler import as_function
from qserve_kernels.llvm.isa import host_isas
from qserve_kernels.llvm.memory import Arena, address

# Weights of the tiny shape, and the bytes of one position in a 16-bit cache
QKV, OUT, MLP, HEAD, POSITION = 512 * 256, 256 * 256, 3 * 512 * 256, 512 * 256, 2 * 2 * 128 * 2


def cost_of(tmp_path, **changes):
    write = installed_plugins().plugin("gguf").call("qserve_random_writers")["F16"]
    return Cost(open_source(write(shapes.SHAPES["tiny"] | changes, tmp_path)), "float16")


@pytest.mark.parametrize("tied", [False, True])
def test_a_token_reads_the_head_and_the_cache_but_no_embedding(tmp_path, tied):
    cost, weights = cost_of(tmp_path, tie_word_embeddings=tied), 2 * (QKV + OUT + MLP) + HEAD
    assert cost.step_bytes(3, 100) == 2 * weights + 3 * 100 * POSITION
    assert cost.operations(10, 1) == 2 * (weights + 9 * (2 * QKV + OUT + MLP))


def test_only_routed_experts_count(tmp_path):
    cost = cost_of(tmp_path, num_local_experts=8, num_experts_per_tok=2)
    always = 2 * (2 * (QKV + OUT) + HEAD) + 2 * 4 * 8 * 256  # routers are float32
    assert cost.step_bytes(1, 0) == always + 2 * 2 * 2 * MLP
    assert cost.step_bytes(1000, 0) == pytest.approx(always + 2 * 2 * 8 * MLP)


def counting(ours, monkeypatch):
    """Make the clock tick once for each token that the model runs."""
    runner, ticks = ours.llm.model.runner, []
    run = runner.run
    runner.run = lambda chunks: (run(chunks), ticks.extend(len(chunk.tokens) for chunk in chunks))
    monkeypatch.setattr(subjects, "time", SimpleNamespace(perf_counter=lambda: sum(ticks)))


@pytest.mark.parametrize(("batch", "prompt"), [(1, 1), (1, 100), (4, 8), (5, 70), (31, 3), (32, 9)])
def test_decode_leaves_prefill_out(tiny, monkeypatch, batch, prompt):
    with Ours(tiny("gguf:Q4_0"), device="cpu", max_num_batched_tokens=32) as ours:
        counting(ours, monkeypatch)
        prompts = [[5] * prompt] * batch  # which speculation or a prefix cache would shorten
        assert ours.run(prompts, 0) == (batch * prompt, [])
        assert ours.run(prompts, 5).steps == [batch] * 5


def test_a_timing_that_would_mislead_is_refused(tiny, monkeypatch):
    with Ours(tiny("gguf:Q4_0"), device="cpu", enable_prefix_caching=True, max_num_seqs=2) as ours:
        counting(ours, monkeypatch)
        (prompt,) = random_prompts(512, 1, 100)
        ours.run([prompt[:64]], 0)
        assert ours.run([prompt], 0, kept=64).prefill == 36
        with pytest.raises(QServeError, match="96 tokens were cached, not 0"):
            ours.run([prompt], 0)
        with pytest.raises(QServeError, match="3 sequences cannot decode together"):
            ours.run(random_prompts(512, 3, 4), 2)


def test_ratios_and_shares_are_medians_of_each_rounds_own():
    cost = SimpleNamespace(step_bytes=lambda batch, position: 1e9, operations=lambda tokens, outputs: 10 * tokens)
    seconds = {"qserve": (1, 2, 4), "peer": (8, 3, 12)}
    timings = {name: [Timing(99, [each]) for each in times] for name, times in seconds.items()}
    limits = np.array([4e9, 1e9, 0.25e9]), np.full(3, 100)
    row = Comparison(Work(2, 8, 1), SimpleNamespace(cost=cost), timings, *limits).row("peer")
    assert row["against peer"] == Figure(3, 2.25, 5.5, "x")  # the ratio of medians is 4
    assert (row["tok/s"].value, row["GB/s"], row["of bandwidth"].value, row["of int8 peak"].value) == (1, 0.5, 0.5, 0.1)


def test_sides_take_turns():
    count = iter(range(9)).__next__
    assert in_turns({"a": count, "b": count}, 2) == {"a": [0, 2], "b": [1, 3]}


def test_table():
    rows = [{"n": 1234.5, "none": None, "met": False}, {"share": Figure(0.9, 0.85, 0.912, "%")}]
    assert table(rows) == [
        "| n     | met | share             |",
        "| ----- | --- | ----------------- |",
        "| 1,234 | NO  |                   |",
        "|       |     | 90.0% (85.0-91.2) |",
    ]


@pytest.mark.parametrize("isa", host_isas(), ids=lambda isa: isa.name)
def test_probes_do_the_work_that_they_count(isa):
    arena = Arena()
    data = arena.copy(np.random.default_rng(0).integers(16, size=probes.ITEM_BYTES), np.uint8)
    arguments, out = address(arena.records([[data]])), arena.zeros((probes.SCRATCH_BYTES // 4,), np.int32)
    as_function(isa, probes.read, streams=4, ahead=2048)(arguments, 0, address(out))
    assert (out[:16] == data.view(np.int32).reshape(-1, 16).sum(0, np.int32)).all()
    as_function(isa, probes.multiply)(arguments, 0, address(out))
    codes, acts = (data[: probes.QUADS * n * 4].reshape(-1, n, 4).astype(int) for n in (isa.strip, isa.tile))
    sums = out.view(np.int16).reshape(-1, 2).sum(1) if isa.narrow else out
    assert (sums[: isa.tile * isa.strip] == np.einsum("qrc,qtc->tr", codes, acts).ravel()).all()


def test_formats_by_pattern():
    assert shapes.formats(["gptq", "gguf:Q?_K", "gptq"]) == ["gptq:4bit-g128-actorder", "gguf:Q2_K", "gguf:Q6_K"]
    assert "awq:4bit-g128" in shapes.formats(["*"])  # an outsider's plugin


def test_a_writer_without_experts_does_not_pass_for_one(tmp_path, monkeypatch):
    monkeypatch.setitem(shapes.SHAPES, "moe", shapes.SHAPES["tiny"] | {"num_local_experts": 4})
    assert shapes.random_checkpoint("moe", "gguf:Q4_0", tmp_path).is_file()
    with pytest.raises(QServeError, match="makes no experts"):
        shapes.random_checkpoint("moe", "fp16:float16", tmp_path)


def test_an_interrupted_writer_leaves_nothing_and_a_finished_one_runs_once(tmp_path):
    with pytest.raises(ZeroDivisionError):
        shapes.kept(tmp_path / "entry", lambda folder: (folder / "half").touch() or 1 / 0)
    assert not list(tmp_path.iterdir())
    made = shapes.kept(tmp_path / "entry", lambda folder: (folder / "whole").touch() or folder / "whole")
    assert made.is_file() and shapes.kept(tmp_path / "entry", None) == made
