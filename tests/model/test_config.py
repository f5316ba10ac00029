"""Configs and options are untrusted."""

import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qserve.model.architectures import ARCHITECTURES
from qserve.model.spec import build_spec
from qserve.options import Options
from qserve_core import CheckpointError, QServeError

CONFIG = {
    "model_type": "llama", "vocab_size": 100, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2,
    "num_attention_heads": 4, "head_dim": 4, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8,
    "shared_expert_intermediate_size": 8, "topk": 1,
}  # fmt: skip
KEYS = [
    *CONFIG, "architectures", "text_config", "num_key_value_heads", "sliding_window", "use_sliding_window",
    "max_window_layers", "layer_types", "mlp_only_layers", "sliding_window_pattern", "adapter_dim", "hidden_act",
    "rope_theta", "rope_local_base_freq", "partial_rotary_factor", "max_position_embeddings", "logits_scaling",
    "num_local_experts", "rope_scaling", "rope_parameters",
]  # fmt: skip
ROPE_KEYS = ["factor", "rope_theta", "beta_fast", "mscale", "long_factor", "short_factor", "full_attention", "type"]
VALUES = st.sampled_from(
    [
        None,
        True,
        0,
        -1,
        1,
        2,
        0.5,
        1e-300,
        1e37,
        10**400,
        float("nan"),
        float("inf"),
        "",
        "x",
        [],
        [1, 2],
        [{}],
        {"a": 1},
    ]
)
ROPES = st.builds(
    lambda kind, rest: {"rope_scaling": {"rope_type": kind, "factor": 2} | rest},
    st.sampled_from(["default", "linear", "yarn", "longrope", "llama3"]),
    st.dictionaries(st.sampled_from(ROPE_KEYS), VALUES, max_size=2),
)


@settings(derandomize=True, deadline=None, max_examples=600)
@given(st.sampled_from(ARCHITECTURES), st.dictionaries(st.sampled_from(KEYS), VALUES, max_size=2), ROPES)
def test_a_fuzzed_config_gives_a_sound_spec_or_one_line(row, changes, rope):
    with contextlib.suppress(CheckpointError):
        spec = build_spec(CONFIG | {"model_type": row.model_type} | rope | changes)
        assert spec.heads % spec.kv_heads == 0 and spec.context > 0
        for layer in spec.layers:
            assert not layer.rope or all(0 <= frequency < float("inf") for frequency in layer.rope.frequencies)


@pytest.mark.parametrize(
    "change",
    [
        {"use_bidirectional_attention": True},
        {"is_causal": False},
        {"clip_qkv": 8.0},
        {"no_rope_layers": [1, 0]},
        {"hidden_act": "relu2"},
        {"layer_types": ["full_attention", "linear_attention"]},
        {"layer_types": ["full_attention", "sliding_attention"]},
        {"num_hidden_layers": 10**9},
        {"head_dim": 10**6},
        {"vocab_size": None},
    ],
)
def test_what_cannot_be_honoured_is_refused_by_key(change):
    with pytest.raises(CheckpointError, match=next(iter(change))):
        build_spec(CONFIG | change)


def test_neutral_settings_pass():
    assert build_spec(CONFIG | {"is_causal": True, "clip_qkv": None, "no_rope_layers": []}) == build_spec(CONFIG)


@pytest.mark.parametrize(
    "option",
    [{"dtype": "int8"}, {"threads": 0}, {"max_model_len": "9"}, {"gpu_memory_utilization": 1.5}, {"device": 0},
     {"trust_remote_code": "no"}],
)  # fmt: skip
def test_a_bad_option_is_named(option):
    with pytest.raises(QServeError, match=next(iter(option))):
        Options(**option)
