"""`qserve inspect`."""

import json
import math
import shutil

import gguf
import pytest

from gguf_files import convert, tiny_model, write_gguf
from qserve import QServeError
from qserve.cli import main
from qserve.options import Options
from qserve.tools.inspect import inspect_model
from qserve_core import Segment, installed_plugins
from zoo_cases import CASES, golden, model_path


def run(capsys, *arguments):
    with pytest.raises(SystemExit) as stopped:
        main(["inspect", *map(str, arguments)])
    assert not stopped.value.code
    return capsys.readouterr().out


@pytest.mark.parametrize("case", [case for case in CASES if case.partition("-")[0] in installed_plugins().plugins])
def test_every_format_is_described_without_reading_a_weight(capsys, monkeypatch, case):
    monkeypatch.delattr(Segment, "slab")
    report = json.loads(run(capsys, model_path(case), "--json"))
    assert report["format"] == case.partition("-")[0]
    assert report["shape"]["vocab_size"] == golden(case)["logits"].shape[1]
    text = run(capsys, model_path(case))
    assert all(fact in text for fact in (report["reason"], report["head"], "layers.*.self_attn.o_proj"))


@pytest.mark.parametrize("case", ["gguf-qwen3moe-iq3_xxs", "gguf-llama-tied-q6_k"])
def test_the_counts_are_those_of_the_gguf_package(case):
    (path,) = model_path(case).iterdir()
    tensors, report = gguf.GGUFReader(path).tensors, inspect_model(path, Options())
    matrices = [tensor for tensor in tensors if len(tensor.shape) > 1]
    assert report["parameters"] == sum(tensor.n_elements for tensor in tensors if "rope" not in tensor.name)
    bits = 8 * sum(tensor.n_bytes for tensor in matrices) / sum(tensor.n_elements for tensor in matrices)
    assert report["bits_per_weight"] == pytest.approx(bits, abs=1e-3)
    assert ("tied" in report["head"]) == ("tied" in case)


def test_each_module_has_its_own_bits():
    modules = inspect_model(model_path("gptq-llama-4bit-g128-actorder"), Options())["modules"]
    by_name = {module["name"]: module for module in modules}
    assert by_name["model.embed_tokens"]["bits_per_weight"] == 16
    query = by_name["model.layers.*.self_attn.q_proj"]
    assert query["types"] == {"4-bit g128": query["count"]}
    rows = math.isqrt(query["weights"] // query["count"])  # a scale and a zero for each group, and g_idx
    assert query["bits_per_weight"] == pytest.approx(4 + 20 / 128 + 32 / rows, abs=1e-3)


@pytest.mark.parametrize(("settings", "width"), [({}, 2), ({"kv_cache_dtype": "fp8"}, 1), ({"dtype": "float32"}, 4)])
def test_memory_follows_the_context_and_the_cache_s_dtype(tmp_path, settings, width):
    model = tiny_model("llama")
    path = write_gguf(tmp_path / "a.gguf", *convert(model, "llama"))
    memory = inspect_model(path, Options(max_model_len=100, **settings))["memory"]
    assert memory["kv_cache_bytes"] == 100 * 2 * 2 * 32 * width
    assert memory["weight_bytes"] == sum(values.nbytes for values in model.parameters() if values.ndim == 2)


def test_oddities_are_noted():
    notes = inspect_model(model_path("exl2-qwen2-tied-6.5bpw-h8"), Options())["notes"]
    assert any("a head is stored" in note for note in notes)


def test_a_missing_tokenizer_and_an_unknown_architecture_are_notes(tmp_path):
    folder = shutil.copytree(model_path("fp16-llama-bf16"), tmp_path / "m", ignore=shutil.ignore_patterns("tok*", "c*"))
    (folder / "config.json").write_text('{"model_type": "gpt_neox"}')
    report = inspect_model(folder, Options())
    assert (report["architecture"], report["tokenizer"], len(report["notes"])) == ("gpt_neox", None, 2)


def test_a_missing_tensor_is_an_error(tmp_path):
    metadata, tensors = convert(tiny_model("llama"), "llama")
    del tensors["output_norm.weight"]
    with pytest.raises(QServeError, match=r"output_norm\.weight is missing"):
        inspect_model(write_gguf(tmp_path / "a.gguf", metadata, tensors), Options())


def test_text_from_the_checkpoint_cannot_command_the_terminal(tmp_path, capsys):
    metadata, tensors = convert(tiny_model("llama"), "llama")
    path = write_gguf(tmp_path / "a.gguf", metadata | {"tokenizer.chat_template.\x1b[2J": "a"}, tensors)
    assert r"\x1b[2J" in run(capsys, path)


def test_experts_that_transformers_stacked_have_their_bits(tmp_path):
    tiny_model("mixtral", num_local_experts=4).save_pretrained(tmp_path, save_original_format=False)
    assert {module["bits_per_weight"] for module in inspect_model(tmp_path, Options())["modules"]} == {32}
