"""The shards of any packed weight add up to it."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernel_cases import ENCODINGS, random_linear, random_mlp, random_weight
from qserve_kernels.columns import stored_bytes
from qserve_kernels.ops import Mlp
from qserve_kernels.sharding import Shard

seeded = settings(derandomize=True, deadline=None, max_examples=120)
rngs = st.integers(0, 2**16).map(np.random.default_rng)


@st.composite
def layouts(draw):
    """Mixed widths, with short last groups."""
    encodings = draw(st.lists(st.sampled_from(list(ENCODINGS.values())), min_size=1, max_size=3))
    blocks = [getattr(encoding, "block", 0) for encoding in encodings]
    widths = [block * draw(st.integers(1, 3)) if block else draw(st.integers(12, 400)) for block in blocks]
    return list(zip(encodings, widths))


def shards(ranks):
    return [Shard(rank, ranks) for rank in range(ranks)]


def values(weight):
    return weight.dequantize(np.arange(weight.rows))


def apply(linear, x):
    return x @ values(linear.weight).T.astype(np.float64) + (0 if linear.bias is None else linear.bias)


def feed_forward(mlp, x):
    return apply(mlp.down, np.tanh(apply(mlp.up, x)) * (apply(mlp.gate, x) if mlp.gate else 1))


@seeded
@given(rngs, layouts(), st.booleans(), st.integers(0, 4), st.integers(1, 8))
def test_split_inputs_lose_nothing_and_hold_the_bias_once(rng, layout, permuted, padding, ranks):
    whole = random_linear(rng, 5, layout, bias=True, permuted=permuted, padding=padding)
    parts = [shard.inputs(whole, shard.span(whole.weight.columns)) for shard in shards(ranks)]
    np.testing.assert_array_equal(np.hstack([values(part.weight) for part in parts]), values(whole.weight))
    assert [part.bias is whole.bias for part in parts] == [True] + [False] * (ranks - 1)
    assert all(part.bias is None for part in parts[1:])


@seeded
@given(rngs, layouts(), st.booleans(), st.booleans(), st.integers(0, 4), st.integers(1, 8), st.integers(0, 9))
def test_the_parts_of_an_mlp_add_up(rng, layout, permuted, gated, padding, ranks, turn):
    down = random_linear(rng, 7, layout, bias=True, permuted=permuted, padding=padding)
    gate, up = (random_linear(rng, down.weight.columns, 32, bias=True, permuted=True) for _ in range(2))
    whole, x = Mlp(gate if gated else None, up, down, "silu"), rng.standard_normal((3, 32))
    parts = [shard.mlp(whole, turn) for shard in shards(ranks)]
    np.testing.assert_allclose(sum(feed_forward(part, x) for part in parts), feed_forward(whole, x), atol=1e-9)
    assert sum(part.up.weight.rows for part in parts) == up.weight.rows


@pytest.mark.parametrize(
    ("encoding", "width", "widths"),
    [
        ("4bit-zero-g128", 384, [128, 256]),
        ("4bit-min-g32-blocks", 768, [256, 512]),
        ("6bit-mid-g16-blocks", 1024, [512] * 2),
    ],
)
def test_an_mlp_is_cut_between_blocks_and_grows_no_larger(encoding, width, widths):
    whole = random_mlp(np.random.default_rng(0), 256, width, encoding=ENCODINGS[encoding])
    for turn in range(2):
        downs = [shard.mlp(whole, turn).down.weight for shard in shards(2)]
        assert [down.columns for down in downs] == widths[:: -1 if turn else 1]
        assert sum(map(stored_bytes, downs)) == stored_bytes(whole.down.weight)
        assert all(down.inputs is None for down in downs)


@seeded
@given(rngs, layouts(), st.booleans(), st.integers(8, 40), st.integers(1, 8))
def test_a_table_holds_its_span_and_a_blank_row(rng, layout, permuted, rows, ranks):
    whole = random_weight(rng, rows, layout, permuted)
    tables = [values(shard.table(whole)) for shard in shards(ranks)]
    np.testing.assert_array_equal(np.vstack([table[:-1] for table in tables]), values(whole))
    assert not any(table[-1].any() for table in tables)


@pytest.mark.parametrize("kv_heads", range(1, 10))
def test_every_query_has_one_rank_which_holds_its_kv_head(kv_heads):
    for group in range(1, 9):
        heads = kv_heads * group
        for ranks in range(1, heads + 1):
            parts = [shard.heads(heads, kv_heads) for shard in shards(ranks)]
            assert [query for part in parts for query in part.queries] == list(range(heads))
            assert [key for part in parts if part.owns_keys for key in part.keys] == list(range(kv_heads))
            for queries, keys, _ in parts:
                assert queries
                assert [query // group for query in queries] == list(np.repeat(keys, len(queries) // len(keys)))
