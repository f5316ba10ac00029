"""`qserve export`, checked by loading its folders in transformers."""

import json
import shutil

import numpy as np
import pytest
import transformers
from safetensors.numpy import load_file, save_file

from gguf_files import convert, tiny_model, transformers_logits, write_gguf
from qserve import LLM, QServeError, load_tokenizer
from qserve.cli import main
from qserve.options import Options
from qserve.tools import export
from qserve.tools.export import export_model
from qserve_core import installed_plugins
from zoo_cases import CASES, assert_matches_golden, expected, golden, model_path

MODEL = model_path("gguf-llama-q4_k_m")
READABLE = [case for case in CASES if case.partition("-")[0] in installed_plugins().plugins]


@pytest.mark.parametrize("case", [case for case in READABLE if "sparsetral" not in case])
def test_transformers_gets_the_golden_from_an_export(tmp_path, case):
    out, ids = tmp_path / "out", golden(case)["input_ids"].tolist()
    export_model(model_path(case), out, Options())
    model, loading = transformers.AutoModelForCausalLM.from_pretrained(
        out, dtype="float32", attn_implementation="eager", output_loading_info=True
    )
    assert not any(loading.values())
    assert_matches_golden(case, transformers_logits(model, ids), "float32")

    original, tokenizer = load_tokenizer(model_path(case)).vocabulary, transformers.AutoTokenizer.from_pretrained(out)
    assert tokenizer(expected(case)["text"]).input_ids == ids
    assert tokenizer.chat_template == original.chat_templates.get("default")
    assert set(model.generation_config.eos_token_id) == original.stop_ids


def test_a_family_that_transformers_lacks_exports_for_qserve(tmp_path):
    case = "fp16-sparsetral"
    export_model(model_path(case), tmp_path, Options())
    with LLM(tmp_path, backend="torch", dtype="float32") as llm:
        assert_matches_golden(case, llm.logits(golden(case)["input_ids"].tolist()), "float32")


def test_plain_weights_keep_their_dtype_and_bits(tmp_path):
    source = model_path("fp16-llama-bf16")
    assert export_model(source, tmp_path, Options()) == "bfloat16"
    got, want = (installed_plugins().open(folder).tensors for folder in (tmp_path, source))
    assert {name: t.read().tobytes() for name, t in got.items()} == {n: t.read().tobytes() for n, t in want.items()}


def test_the_command_writes_a_folder_once_and_never_overwrites(tmp_path, capsys):
    out = tmp_path / "new" / "out"
    for status in (0, 1):
        with pytest.raises(SystemExit) as stopped:
            main(["export", str(MODEL), str(out), "--dtype", "bfloat16" if status == 0 else "float32"])
        assert (stopped.value.code or 0) == status
    assert "never overwrites" in capsys.readouterr().err
    assert json.loads((out / "config.json").read_text())["dtype"] == "bfloat16"
    assert list(out.parent.iterdir()) == [out]


@pytest.mark.parametrize("name", ["", "out"])
@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(28, "No space left on device")])
def test_a_failure_leaves_nothing_behind(tmp_path, monkeypatch, name, failure):
    def fail(path, *_):
        path.write_bytes(b"half")
        raise failure

    monkeypatch.setattr(export, "write_tensors", fail)
    with pytest.raises((KeyboardInterrupt, QServeError)):
        export_model(MODEL, tmp_path / name, Options())
    assert not any(tmp_path.iterdir())


def test_the_checkpoint_s_folder_is_not_written_to(tmp_path):
    folder = shutil.copytree(model_path("fp16-llama-bf16"), tmp_path / "model")
    with pytest.raises(QServeError, match="inside the checkpoint"):
        export_model(folder, folder / "out", Options())


def test_a_value_beyond_the_dtype_is_an_error(tmp_path):
    metadata, tensors = convert(tiny_model("llama"), "llama")
    tensors["blk.1.ffn_up.weight"][3, 3] = 1e5
    with pytest.raises(QServeError, match=r"layers\.1\.mlp\.up_proj\.weight .* needs --dtype float32"):
        export_model(write_gguf(tmp_path / "a.gguf", metadata, tensors), tmp_path / "out", Options(dtype="float16"))


def test_named_templates_are_exported(tmp_path):
    metadata, tensors = convert(tiny_model("llama"), "llama")
    metadata |= {"tokenizer.chat_template": "a", "tokenizer.chat_template.../tool_use": "b"}
    export_model(write_gguf(tmp_path / "a.gguf", metadata, tensors), tmp_path / "out", Options())
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert tokenizer.chat_template == {"default": "a", "../tool_use": "b"}


def with_query_bias(folder, model_type):
    tiny_model(model_type).save_pretrained(folder)
    bias = {"model.layers.1.self_attn.q_proj.bias": np.linspace(-3, 3, 64, dtype=np.float32)}
    save_file(load_file(folder / "model.safetensors") | bias, folder / "biased.safetensors")
    (folder / "biased.safetensors").replace(folder / "model.safetensors")
    return Options(tokenizer=str(MODEL))


def test_a_bias_that_no_key_announces_reaches_transformers(tmp_path):
    export_model(tmp_path / "in", tmp_path / "out", with_query_bias(tmp_path / "in", "llama"))
    layers = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out").model.layers
    assert [layer.self_attn.q_proj.bias[-1].item() for layer in layers] == [0, 3]


def test_a_bias_that_transformers_would_drop_is_an_error(tmp_path):
    with pytest.raises(QServeError, match=r"no place for model\.layers\.1\.self_attn\.q_proj\.bias"):
        export_model(tmp_path / "in", tmp_path / "out", with_query_bias(tmp_path / "in", "mistral"))


def test_a_model_with_a_vision_tower_exports_its_text_model(tmp_path):
    text = tiny_model("gemma3_text", head_dim=32)
    tensors = {f"language_model.{name}": values.detach().numpy() for name, values in text.named_parameters()}
    config = {"architectures": ["Gemma3ForConditionalGeneration"], "model_type": "gemma3"}
    (tmp_path / "in").mkdir()
    save_file(tensors | {"vision_tower.patch.weight": np.ones((4, 4), "f")}, tmp_path / "in" / "model.safetensors")
    (tmp_path / "in" / "config.json").write_text(json.dumps(config | {"text_config": text.config.to_dict()}))
    export_model(tmp_path / "in", tmp_path / "out", Options(tokenizer=str(MODEL)))
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", attn_implementation="eager")
    np.testing.assert_allclose(*(transformers_logits(model, [1, 2, 3]) for model in (exported, text)), atol=1e-5)
