"""Rotary scalings in each spelling, against transformers reading the same file."""

import pytest

from folder_edits import edit_json
from qserve import QServeError
from tiny_models import IDS, assert_matches, build, load, oracle, reference

ORIGINAL = {"original_max_position_embeddings": 16}
YARN = ORIGINAL | {"rope_type": "yarn", "factor": 4.0}
SCALINGS = {
    "default": {"rope_type": "default"},
    "linear": {"rope_type": "linear", "factor": 3.0},
    "dynamic": {"rope_type": "dynamic", "factor": 3.0},
    "llama3": ORIGINAL | {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 0.25, "high_freq_factor": 2.0},
    "yarn": YARN,
    "yarn with betas": YARN | {"beta_fast": 2.0, "beta_slow": 0.1, "truncate": False},
    "yarn with mscale": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5},
    "yarn with a magnitude": YARN | {"attention_factor": 0.8},
}
FACTORS = {"short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5], "long_factor": [1.5, 2.0, 3.0, 4.0, 6.0, 9.0]}


def respelled(folder, model_type, spelling, settings=()):
    build(folder, model_type, settings)
    with edit_json(folder / "config.json") as config:
        del config["rope_parameters"]
        config |= spelling
    return folder


@pytest.mark.parametrize("spelling", ["rope_parameters", "rope_scaling", "type"])
@pytest.mark.parametrize("name", SCALINGS)
def test_scaling_matches_at_late_positions(name, spelling, tmp_path):
    scaling = SCALINGS[name]
    spellings = {
        "rope_parameters": {"rope_parameters": scaling | {"rope_theta": 500.0}},
        "rope_scaling": {"rope_scaling": scaling, "rope_theta": 500.0},
        "type": {"rope_scaling": {key.removeprefix("rope_"): v for key, v in scaling.items()}, "rope_theta": 500.0},
    }
    folder = respelled(tmp_path, "llama", spellings[spelling])
    assert_matches(folder, reference(oracle(folder)))


@pytest.mark.parametrize(
    ("stated", "magnitude"),
    [
        ({"attn_factor": 0.8782488562869419}, 1.0),  # as DeepSeek-R1-0528-Qwen3-8B cancels the growth under factor 4
        ({"attn_factor": 0.5, "attention_factor": 0.9}, 0.9),
    ],
)
def test_attn_factor_multiplies_a_magnitude_that_is_not_stated(stated, magnitude, tmp_path):
    folder = respelled(tmp_path, "llama", {"rope_scaling": YARN | {"attention_factor": magnitude}})
    want = reference(oracle(folder))
    with edit_json(folder / "config.json") as config:
        config["rope_scaling"] = YARN | stated
    assert_matches(folder, want)


def test_a_scaling_added_by_hand_to_a_new_config_applies(tmp_path):
    folder = respelled(tmp_path, "qwen2", {"rope_parameters": YARN | {"rope_theta": 500.0}})
    want = reference(oracle(folder))
    with edit_json(folder / "config.json") as config:
        config["rope_parameters"] = {"rope_type": "default", "rope_theta": 500.0}
        config["rope_scaling"] = ORIGINAL | {"type": "yarn", "factor": 4.0}
    assert_matches(folder, want)


@pytest.mark.parametrize(
    "spelling",
    [
        {"rope_theta": 900.0, "rope_local_base_freq": 50.0, "rope_scaling": SCALINGS["linear"]},
        {"rope_scaling": SCALINGS["linear"]},
        {"rope_parameters": {"full_attention": YARN, "sliding_attention": {"rope_type": "default"}}},
        {"rope_parameters": {"full_attention": {}, "sliding_attention": SCALINGS["linear"] | {"rope_theta": 50.0}}},
    ],
)
def test_each_layer_type_has_its_own_settings(spelling, tmp_path):
    settings = {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 8, "sliding_window_pattern": 2}
    folder = respelled(tmp_path, "gemma3_text", spelling, settings)
    assert_matches(folder, reference(oracle(folder)))


@pytest.mark.parametrize("kind", ["longrope", "su", "yarn"])
def test_the_served_context_picks_one_set_of_longrope_factors(kind, tmp_path):
    spelling = ORIGINAL | {"rope_scaling": FACTORS | {"type": kind}, "partial_rotary_factor": 0.75}
    folder = respelled(tmp_path, "phi3", spelling)
    assert_matches(folder, reference(oracle(folder), IDS[:15]), ids=IDS[:15], max_model_len=16)
    long = reference(oracle(folder))
    assert_matches(folder, long)
    assert_matches(folder, long[:10], ids=IDS[:10])


@pytest.mark.parametrize(
    ("scaling", "cause"),
    [
        ({"rope_type": "spiral"}, "spiral"),
        (YARN | {"llama_4_scaling_beta": 0.1}, "llama_4_scaling_beta"),
        ({"rope_type": "dynamic", "factor": 1.0, "alpha": 1000.0}, "alpha"),
        ({"rope_type": "longrope", "long_mscale": 1.2}, "long_mscale"),
        (FACTORS | {"rope_type": "longrope"}, "a list of 8"),
        ({"rope_type": "linear"}, "no factor"),
    ],
)
def test_other_scalings_are_refused(scaling, cause, tmp_path):
    with pytest.raises(QServeError, match=cause):
        load(respelled(tmp_path, "llama", {"rope_scaling": scaling}))
