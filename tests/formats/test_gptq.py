import numpy as np
import pytest

import packers
from folder_edits import (
    assert_same_matrices,
    copy_case,
    edit_json,
    edit_tensors,
    load_module,
    matrices,
    pull,
    values,
)
from qserve import QServeError
from zoo_cases import model_path

WEIGHT = np.random.default_rng(0).standard_normal((160, 96), np.float32)
ACT_ORDER = "gptq-llama-4bit-g128-actorder"


def by(version):
    return {"meta": {"quantizer": [f"gptqmodel:{version}"]}}


def check(tmp_path, packed, settings=None, **files):
    tensors, want = packed
    method = load_module(tmp_path, tensors, want.shape, settings, **files)
    np.testing.assert_array_equal(values(method), want)
    for rows in (np.random.default_rng(0).permutation(len(want))[:7], np.arange(len(want) // 2, len(want))):
        np.testing.assert_array_equal(method.dequantize(rows), want[rows])
    return method.packed().segments[0]


def without_g_idx(packed):
    del packed[0]["g_idx"]
    return packed


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize(
    ("writer", "settings"), [("field", None), ("word", by("5.0.0")), ("v2", {"checkpoint_format": "gptq_v2"})]
)
def test_each_writers_zero_points_decode_exactly_even_at_zero(bits, writer, settings, tmp_path):
    assert check(tmp_path, packers.gptq(WEIGHT, bits, writer=writer), settings).encoding.offset == "zero"


def test_gptqmodel_7_stores_three_bit_zero_points_by_field(tmp_path):
    check(tmp_path, packers.gptq(WEIGHT, 3), by("7.0.0"))


@pytest.mark.parametrize(
    ("word", "settings", "zeros"),
    [(0xFFFFFFF7, None, [8, 0, 0, 0, 0, 0, 0, 0]), (0x287653F7, by("1.0"), [8, 0, 5, 6, 7, 8, 9, 3])],
)
def test_known_underflows(word, settings, zeros, tmp_path):
    tensors = {
        "qweight": np.zeros((1, 8), np.int32),
        "qzeros": np.array([[word]], np.uint32).view(np.int32),
        "scales": np.ones((1, 8), np.float16),
    }
    assert (-values(load_module(tmp_path, tensors, (8, 8), settings))[:, 0]).tolist() == zeros


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("writer", ["field", "word", "v2"])
@pytest.mark.parametrize("label", ["gptq", "gptq_v2"])
def test_symmetric_zero_points_are_known_whatever_the_label(bits, writer, label, tmp_path):
    packed = packers.gptq(WEIGHT, bits, sym=True, writer=writer)
    assert check(tmp_path, packed, {"checkpoint_format": label}).encoding.offset == "mid"


def test_one_symmetric_group_does_not_make_a_symmetric_layer(tmp_path):
    tensors, want = packers.gptq(WEIGHT, sym=True)
    tensors["qzeros"][2, 0] -= 1
    want[0, 64:] += tensors["scales"][2, 0]
    check(tmp_path / "stated", (tensors, want), {"sym": True, "dynamic": {"m": {"sym": False}}})
    with pytest.raises(QServeError, match=r"m\.qzeros.*sym: true"):
        check(tmp_path / "contradicted", (tensors, want), {"sym": True})


@pytest.mark.parametrize("word", [8, 16, 64])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_words_of_other_sizes(word, bits, tmp_path):
    check(tmp_path, packers.gptq(WEIGHT, bits, writer="word", word=word), by("2.0"))


@pytest.mark.parametrize("group", [1, 8, 24, 64, 96])
@pytest.mark.parametrize("act_order", [False, True])
def test_any_group_size_and_g_idx_wins_over_the_flags(group, act_order, tmp_path):
    check(tmp_path, packers.gptq(WEIGHT, group=group, act_order=act_order), {"desc_act": not act_order, "bits": 8})


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_scales_keep_their_dtype(dtype, tmp_path):
    tensors, _ = packers.gptq(WEIGHT)
    method = load_module(tmp_path, tensors | {"scales": tensors["scales"].astype(dtype)}, WEIGHT.shape)
    assert method.packed().segments[0].encoding.scale_dtype == dtype


def test_padded_outputs_are_cut(tmp_path):
    tensors, want = packers.gptq(WEIGHT)
    check(tmp_path, (tensors, want[:130]))


@pytest.mark.parametrize(
    "files",
    [
        {"quantize_config": {"group_size": 64}},
        {"quant_config": {"Q_GROUP_SIZE": "64"}},
        {"quantization_config": {"quant_method": "gptq", "group_size": 128, "extra_config": {"M": {"group_size": 64}}}},
        {"quantize_config": {"group_size": 32, "dynamic": {r"+:(\S+)+$": {"group_size": 64}}}},
        {"quantize_config": {"group_size": 64, "desc_act": True, "meta": {"static_groups": True}}},
    ],
)
def test_without_g_idx_any_file_may_give_the_group_size(files, tmp_path):
    check(tmp_path, without_g_idx(packers.gptq(WEIGHT, group=64)), **files)


def test_without_g_idx_plain_shapes_need_no_settings(tmp_path):
    check(tmp_path, without_g_idx(packers.gptq(WEIGHT)))


def test_one_group_needs_no_g_idx_even_with_act_order(tmp_path):
    check(tmp_path, without_g_idx(packers.gptq(WEIGHT, group=96)), {"group_size": -1, "desc_act": True})


@pytest.mark.parametrize(
    ("settings", "files", "cause"),
    [
        (None, {}, "neither g_idx nor a group_size"),
        ({"group_size": 64, "desc_act": True}, {}, r"m\.g_idx is missing"),
        ({"group_size": 64}, {"quantize_config": {"group_size": 48}}, "quantize_config.json says 48 and config.json"),
    ],
)
def test_groups_are_never_guessed(settings, files, cause, tmp_path):
    with pytest.raises(QServeError, match=cause):
        check(tmp_path, without_g_idx(packers.gptq(WEIGHT, group=64)), settings, **files)


def test_a_conflict_is_refused_only_if_it_changes_the_result(tmp_path):
    conflict = {"settings": {"checkpoint_format": "gptq"}, "quantize_config": {"format": "gptq_v2"}}
    check(tmp_path / "symmetric", packers.gptq(WEIGHT, sym=True), **conflict)
    with pytest.raises(QServeError, match=r"quantize_config\.json says gptq_v2 and config\.json says gptq"):
        check(tmp_path, packers.gptq(WEIGHT), **conflict)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"is_marlin_format": True}, "marlin"),
        ({"quant_method": "marlin"}, "marlin"),
        *(({"checkpoint_format": name}, name) for name in ("marlin", "bitblas", "qqq", "exl3", "unheard_of")),
        ({"format": "gptq_p"}, "planar"),
        ({"rotation": "hadamard"}, "rotation"),
        ({"adapter": {"name": "lora"}}, "adapter"),
        ({"quant_method": "auto-round", "packing_format": "auto_round"}, "AutoRound"),
    ],
)
def test_other_layouts_are_refused_by_name(settings, cause, tmp_path):
    with pytest.raises(QServeError, match=cause):
        check(tmp_path, packers.gptq(WEIGHT, 3), settings)


def test_marlin_tensors_are_refused_by_name(tmp_path):
    with pytest.raises(QServeError, match="Marlin"):
        load_module(tmp_path, {"B": np.zeros((6, 320), np.int32), "s": np.ones((1, 160), np.float16)}, WEIGHT.shape)


def test_the_layout_of_march_2023(tmp_path):
    codes = np.random.default_rng(0).integers(16, size=WEIGHT.shape)
    scales, zeros = WEIGHT[:, :1], WEIGHT[:, 1:2]
    tensors = {"qweight": packers.signed(packers.stream(codes, 4).T), "scales": scales, "zeros": zeros}
    check(tmp_path, (tensors, scales * codes.astype(np.float32) - zeros))


@pytest.mark.parametrize("group", [-1, 3])
def test_g_idx_must_name_stored_groups(group, tmp_path):
    packed = packers.gptq(WEIGHT)
    packed[0]["g_idx"][5] = group
    with pytest.raises(QServeError, match=r"m\.g_idx names groups"):
        check(tmp_path, packed)


def test_settings_tensors_zero_biases_and_rotary_buffers_are_dropped(tmp_path):
    folder = copy_case(ACT_ORDER, tmp_path)
    (folder / "quantize_config.json").unlink()
    with edit_tensors(folder) as tensors:
        assert "model.layers.0.mlp.up_proj.bias" in tensors
        tensors |= {"gptq_bits": np.array([4]), "gptq_groupsize": np.array([128]), "gptq_sym": np.array([True])}
        tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = np.ones(32, np.float32)
    assert_same_matrices(folder, model_path(ACT_ORDER))
    assert not [name for name in pull(folder).vectors if name.endswith("bias")]


def test_each_module_has_its_own_settings():
    weights = pull(model_path("gptq-qwen3-dynamic-head"))
    attention = weights.layers[1]
    encodings = [part.weight.packed().segments[0].encoding for part in (attention.q, attention.k, weights.head)]
    assert [(encoding.bits, encoding.group) for encoding in encodings] == [(4, 64), (2, 32), (8, 32)]
    assert attention.o.weight.packed().segments[0].encoding.dtype in ("float16", "bfloat16")


def test_the_base_name_picks_one_of_several_files(tmp_path):
    folder = copy_case(ACT_ORDER, tmp_path)
    (file,) = folder.glob("*.safetensors")
    (folder / "other.safetensors").write_bytes(file.read_bytes())
    for base in (None, file.stem):
        with edit_json(folder / "quantize_config.json") as settings:
            settings["model_file_base_name"] = base
        if base is None:
            with pytest.raises(QServeError, match=f"{file.name} and other.safetensors"):
                matrices(folder)
    assert_same_matrices(folder, model_path(ACT_ORDER))
