"""Ranks on GPUs. Decoding a token at a time puts the collectives in a CUDA graph where they allow it."""

from array import array

import numpy as np
import pytest
import torch

from kernel_cases import NEEDS_GPU
from qserve import LLM
from qserve_kernels.runner import Chunk
from threaded_ranks import leader
from zoo_cases import CONTEXT, assert_matches_golden, expected, golden, model_path

CASE = "exl2-llama-4.0bpw-h6"
IDS = golden(CASE)["input_ids"].tolist()
OPTIONS = {"dtype": "float16", "max_model_len": CONTEXT}
pytestmark = NEEDS_GPU


def test_nccl_with_one_rank_runs_inside_the_graph():
    pages, rows = array("i", range(CONTEXT // 32)), []
    with leader([model_path(CASE)], device="cuda", **OPTIONS) as runner:
        for position, token in enumerate(IDS):
            runner.run([Chunk([token], position, pages, 1)])
            rows.append(runner.logits(0).copy())
        assert runner.ranks[0]._transport.name == "NCCL" and 1 in runner.ranks[0].backend._buckets
    assert_matches_golden(CASE, np.stack(rows), "float16")


@pytest.mark.parametrize(("device", "transport"), [("cuda:0", "gloo"), ("cuda", "NCCL")])
def test_two_ranks(device, transport):
    if transport == "NCCL" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    greedy = expected(CASE)["greedy"]
    with LLM(model_path(CASE), device=device, tensor_parallel_size=2, **OPTIONS) as llm:
        assert llm.model.runner._rank._transport.name == transport
        assert_matches_golden(CASE, llm.logits(IDS), "float16")
        assert llm.generate([greedy["prompt"]], max_tokens=16, temperature=0)[0].token_ids == greedy["ids"]
