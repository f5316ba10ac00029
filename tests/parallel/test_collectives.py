"""Sums, gathers and steps between ranks."""

from array import array
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from qserve.parallel.steps import decode, encode
from qserve.parallel.transport import Gloo, Nccl
from qserve_kernels.runner import PAGE, Chunk
from threaded_ranks import groups, on_each


@pytest.mark.parametrize("wired", [False, True])
@pytest.mark.parametrize("ranks", [2, 3])
def test_every_rank_gets_the_sum_in_rank_order_at_any_size(ranks, wired):
    with groups(ranks, wired) as joined:
        for rows in (1, 15, 49, 700):  # 49 rows make pieces on both sides of the limit of small messages
            parts = np.random.default_rng(rows).standard_normal((ranks, rows, 1003), np.float32)
            pairs = list(zip(joined, torch.tensor(parts)))
            for total in on_each(lambda pair: Gloo(pair[0].mesh, pair[0].watch).sum(pair[1]), pairs):
                np.testing.assert_array_equal(total, sum(parts))


@pytest.mark.parametrize("name", ["gloo", "the calls made of NCCL, on gloo"])
def test_uneven_columns_reach_rank_0(name):
    whole, widths = torch.arange(4.0 * 11).view(4, 11), [4, 4, 3]

    def work(group):
        own = whole.split(widths, 1)[group.shard.rank]
        transport = Gloo(group.mesh, group.watch) if name == "gloo" else Nccl(group.mesh._gloo, "cpu", nullcontext())
        return transport.gather(own, widths), transport.sum(whole.clone())

    with groups(3) as joined:
        gathered, sums = zip(*on_each(work, joined))
    assert torch.equal(gathered[0], whole) and [part.shape[1] for part in gathered[1:]] == widths[1:]
    assert all(torch.equal(total, 3 * whole) for total in sums)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.lists(st.integers(0, 2**31 - 1), min_size=1), st.integers(0, 300), st.integers(0, 1))))
def test_a_step_survives_as_integers_with_only_the_pages_in_use(parts):
    sent = [Chunk(tokens, start, array("i", range(99, 0, -1)), outputs) for tokens, start, outputs in parts]
    for got, (tokens, start, pages, outputs) in zip(decode(encode(sent)), sent, strict=True):
        assert (list(got.tokens), got.start, got.outputs) == (tokens, start, outputs)
        assert got.pages == pages[: (start + len(tokens) - 1) // PAGE + 1] and got.pages.typecode == "i"
