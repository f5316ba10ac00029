"""Whole models on the triton backend: one of each format in the interpreter, and all of them on a card."""

import os
import subprocess
import sys
from itertools import accumulate, zip_longest
from pathlib import Path

import numpy as np
import pytest

from kernel_cases import NEEDS_GPU, NEEDS_INTERPRETER, chunk
from qserve import LLM
from triton_interpreter import interpreted
from zoo_cases import CASES, CONTEXT, RELATIVE_ERROR, assert_matches_golden, expected, golden, model_path

INTERPRETED = {
    "exl2-llama-allwidths-padded": "float32",
    "gguf-llama-q4_k_m": "bfloat16",
    "gptq-llama-3bit-g64-actorder": "float16",
    "awq-llama-4bit-g128": "float32",
    "fp16-sparsetral": "float32",
}


def load(case, device, dtype):
    options = {"max_num_seqs": 256, "max_num_batched_tokens": 256, "kv_cache_memory_bytes": 1 << 24}
    context = CONTEXT if "phi3" in case else None
    return LLM(model_path(case), backend="triton", device=device, dtype=dtype, max_model_len=context, **options)


def assert_plans_match_golden(case, llm, *plans):
    """Each plan is one sequence's chunk lengths. The sequences share their steps, and their pages alternate."""
    ids, runner = golden(case)["input_ids"].tolist(), llm.model.runner
    sequences = []
    for index, plan in enumerate(plans):
        starts = [start for start in accumulate(plan, initial=0) if start < len(ids)]
        pages = range(index, 8 * len(plans), len(plans))
        sequences.append([chunk(ids[start:stop], start, pages) for start, stop in zip(starts, [*starts[1:], None])])
    logits = [[] for _ in plans]
    for pieces in zip_longest(*sequences):
        runner.run([piece for piece in pieces if piece])
        owners = [rows for rows, piece in zip(logits, pieces) if piece for _ in piece.tokens]
        for row, rows in enumerate(owners):
            rows.append(runner.logits(row).copy())
    for rows in logits:
        assert_matches_golden(case, rows, runner.settings.dtype)
    return np.array(logits)


@NEEDS_INTERPRETER
@pytest.mark.parametrize(("case", "dtype"), INTERPRETED.items())
def test_interpreted(case, dtype):
    want = golden(case)["logits"].astype(np.float32)
    with interpreted(), load(case, "cpu", dtype) as llm:
        (logits,) = assert_plans_match_golden(case, llm, [len(want) - 1])
    error = np.linalg.norm(logits[-1] - want[-1]) / np.linalg.norm(want[-1])
    assert error < RELATIVE_ERROR[dtype]  # the one row from the matrix-vector kernel


@NEEDS_GPU
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("case", CASES)
def test_on_a_card(case, dtype):
    with load(case, "cuda", dtype) as llm:
        first, again = (assert_plans_match_golden(case, llm, [1] * 200) for _ in range(2))
        np.testing.assert_array_equal(first, again)  # a difference would be a race
        assert_plans_match_golden(case, llm, [1] * 200, [5, 40] + [1, 3] * 50, [70] + [2] * 20 + [30] + [1] * 60)
        assert llm.model.runner._buckets.keys() >= {1, 4, 8}
        greedy = expected(case)["greedy"]
        assert llm.generate([greedy["prompt_ids"]], max_tokens=16, temperature=0)[0].token_ids == greedy["ids"]


@NEEDS_GPU
def test_the_interpreter_too():
    """A process has either compiled or interpreted kernels."""
    command = [sys.executable, "-m", "pytest", "-q", str(Path(__file__).parent), "-k", "triton-cpu or test_interpreted"]
    subprocess.run(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, check=True)
