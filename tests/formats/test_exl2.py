import numpy as np
import pytest

import packers
from folder_edits import assert_same_matrices, copy_case, edit_json, load_module, pull, values
from qserve import QServeError
from qserve.source import open_source
from zoo_cases import golden, model_path

WEIGHT = np.random.default_rng(0).standard_normal((40, 336), np.float32)
PADDED = "exl2-llama-allwidths-padded"


def test_rows_equal_those_that_exllamav2_reconstructs():
    weights = pull(model_path(PADDED)).matrices
    rows = {name.removeprefix("rows."): want for name, want in golden(PADDED).items() if name.startswith("rows.")}
    assert len(rows) == len(weights) - 1
    for module, want in rows.items():
        np.testing.assert_array_equal(weights[f"{module}.weight"].dequantize(np.arange(8)).astype(np.float16), want)


@pytest.mark.parametrize(
    "groups",
    [*(((bits, 128),) for bits in (2, 3, 4, 5, 6, 8)), ((8, 32), (6, 64), (5, 32), (4, 32), (4, 64), (3, 32), (2, 64))],
)
@pytest.mark.parametrize("size", [1.0, 1e-3])  # small scales are subnormal on the way
def test_widths_groups_and_padding(groups, size, tmp_path):
    tensors, want = packers.exl2(WEIGHT * size, groups)
    method = load_module(tmp_path, tensors | {"q_perm": np.argsort(tensors["q_invperm"])}, WEIGHT.shape)
    np.testing.assert_array_equal(values(method), want)
    np.testing.assert_array_equal(method.dequantize(np.array([39, 3, 17])), want[[39, 3, 17]])
    assert len(method.packed().segments) == len(groups)


def test_more_inputs_than_a_signed_short_can_name(tmp_path):
    tensors, want = packers.exl2(np.random.default_rng(0).standard_normal((1, 33024), np.float32), ((2, 128),))
    tensors["q_invperm"] = tensors["q_invperm"].astype(np.uint16).view(np.int16)
    np.testing.assert_array_equal(values(load_module(tmp_path, tensors, want.shape)), want)


@pytest.mark.parametrize(
    ("name", "index", "value"),
    [("q_groups", 0, 7), ("q_groups", 1, 1), ("q_groups", 3, 0), ("q_groups", 2, 3), ("q_invperm", 0, -1),
     ("q_invperm", 0, 336), ("q_invperm", slice(2), 0)],
)  # fmt: skip
def test_inconsistent_tables_are_refused(name, index, value, tmp_path):
    tensors, _ = packers.exl2(WEIGHT)
    tensors[name][index] = value
    with pytest.raises(QServeError, match=f"tensor m.{name}"):
        load_module(tmp_path, tensors, WEIGHT.shape).packed()


def test_a_stored_head_is_used_though_the_config_ties_it():
    weights = pull(model_path("exl2-qwen2-tied-6.5bpw-h8"))
    assert weights.head.weight.packed().segments[0].encoding.bits == 8
    assert not np.array_equal(values(weights.head.weight), values(weights.embedding))


def test_a_stale_index_is_ignored_and_noted():
    assert "model.safetensors.index.json" in open_source(model_path(PADDED)).checkpoint.notes[0]


def test_it_is_recognised_from_its_tensors_under_any_dtype(tmp_path):
    folder = copy_case("exl2-llama-4.0bpw-h6", tmp_path)
    with edit_json(folder / "config.json") as config:
        del config["quantization_config"]
        config["torch_dtype"] = "bfloat16"
    assert open_source(folder).detection.plugin.dtype_policy("cuda").resolve("auto", "bfloat16") == "bfloat16"
    assert_same_matrices(folder, model_path("exl2-llama-4.0bpw-h6"))


def test_exl3_is_refused_by_name(tmp_path):
    trellis = {"trellis": np.zeros((4, 4, 64), np.int16), "suh": np.ones(64, np.float16), "weight": WEIGHT}
    for name, tensors, settings in (("a", trellis, None), ("b", packers.exl2(WEIGHT)[0], {"quant_method": "exl3"})):
        with pytest.raises(QServeError, match="EXL3"):
            load_module(tmp_path / name, tensors, WEIGHT.shape, settings)


def test_a_conversion_that_dropped_the_adapters_names_them(tmp_path):
    folder = copy_case("exl2-llama-4.0bpw-h6", tmp_path)
    with edit_json(folder / "config.json") as config:
        config |= {"model_type": "sparsetral", "architectures": ["modeling_sparsetral.MistralForCausalLM"]}
        config |= {"num_experts": 4, "topk": 2, "adapter_dim": 32}
    with pytest.raises(QServeError, match=r"moe_adapter\.router\.weight is missing"):
        pull(folder)
