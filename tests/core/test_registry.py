import sys
from importlib import metadata
from types import ModuleType

import pytest

from qserve.model.spec import build_spec
from qserve_core import (
    Architecture,
    CheckpointError,
    Claim,
    DtypePolicy,
    Format,
    PluginError,
    QServeError,
    Registry,
    WeightLoader,
    hookimpl,
    installed_plugins,
)
from zoo_cases import CASES, model_path

FP16 = model_path("fp16-llama-bf16")


def plugin(contract=1, **hooks):
    usual = {
        "qserve_format": lambda: Format(contract, "A test", (), (), "plain"),
        "qserve_claim": lambda checkpoint: None,
        "qserve_loader": lambda checkpoint: WeightLoader(checkpoint),
    }
    module = ModuleType("test_plugin")
    for name, hook in (usual | hooks).items():
        if hook:
            setattr(module, name, hookimpl(hook))
    return module


def installed(monkeypatch, *entries):
    points = [metadata.EntryPoint(name, value, "qserve") for name, value in (("fp16", "qserve_fp16"), *entries)]
    monkeypatch.setattr(metadata, "entry_points", lambda group: points)
    registry = Registry()
    registry.load_installed()
    return registry


@pytest.mark.parametrize("case", [case for case in CASES if not case.startswith("gguf")])
def test_the_format_is_detected(case):
    registry = installed_plugins()
    assert registry.detect(registry.open(model_path(case))).plugin.name == case.partition("-")[0]


def test_quant_confirms_the_format_or_says_what_it_really_is():
    registry = installed_plugins()
    checkpoint = registry.open(model_path("gptq-llama-4bit-v2"))
    assert registry.detect(checkpoint, "GPTQ").plugin.name == "gptq"
    with pytest.raises(CheckpointError, match="--quant exl2 was given, but the checkpoint is gptq"):
        registry.detect(checkpoint, "exl2")
    with pytest.raises(QServeError, match=r"no plugin is named nope; installed: .*exl2"):
        registry.detect(checkpoint, "nope")


@pytest.mark.parametrize(
    ("module", "cause"),
    [
        (None, "ModuleNotFoundError"),
        (plugin(contract=2), "version 2 .* upgrade qserve"),
        (plugin(contract=0), "upgrade the plugin"),
        (plugin(qserve_format=None), "must return a Format"),
        (plugin(qserve_format=lambda: sys.exit(3)), "SystemExit"),
        (plugin(qserve_loader=None), "does not implement qserve_loader"),
        (plugin(qserve_clame=lambda checkpoint: None), "qserve_clame"),
        (plugin(qserve_claim=lambda model: None), "model"),
    ],
)
def test_a_broken_plugin_is_reported_and_stops_no_other(module, cause, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "outsider", module)
    registry = installed(monkeypatch, ("broken", "outsider"))
    assert "plugin broken is broken" in caplog.text
    assert registry.detect(registry.open(FP16)).plugin.name == "fp16"
    with pytest.raises(PluginError, match=cause):
        registry.plugin("broken")


@pytest.mark.parametrize("claim", [lambda checkpoint: 1 / 0, lambda checkpoint: True])
def test_a_failing_hook_stops_no_other_plugin(claim, monkeypatch):
    registry = installed(monkeypatch)
    registry.register("broken", plugin(qserve_claim=claim))
    assert registry.detect(registry.open(FP16)).plugin.name == "fp16"
    assert "broken" in registry.failures


def test_two_plugins_with_one_name_are_an_error(monkeypatch):
    with pytest.raises(PluginError, match="two plugins are named fp16"):
        installed(monkeypatch).register("fp16", plugin())
    with pytest.raises(PluginError, match=r"two plugins are named fp16 \(qserve_fp16, qserve_gptq\)"):
        installed(monkeypatch, ("fp16", "qserve_gptq"))


def test_a_claim_beats_a_fallback_and_rivals_need_a_choice(monkeypatch):
    registry = installed(monkeypatch)
    checkpoint = registry.open(FP16)
    registry.register("first", plugin(qserve_claim=lambda checkpoint: Claim("mine")))
    assert registry.detect(checkpoint).plugin.name == "first"
    registry.register("second", plugin(qserve_claim=lambda checkpoint: Claim("mine too")))
    with pytest.raises(CheckpointError, match="choose with --quant"):
        registry.detect(checkpoint)
    assert registry.detect(checkpoint, "second").reason == "mine too"


def test_a_plugin_adds_an_architecture(monkeypatch):
    row = Architecture("loud", ("LoudForCausalLM",), lambda config: {"logit_scale": 2.0})
    monkeypatch.setattr(installed_plugins(), "plugins", dict(installed_plugins().plugins))
    installed_plugins().register("loud", plugin(qserve_architectures=lambda: [row]))
    config = installed_plugins().open(FP16).config | {"model_type": "loud", "architectures": ["LoudForCausalLM"]}
    assert build_spec(config).logit_scale == 2


def test_dtype_policy():
    assert DtypePolicy().resolve("auto", "float16") == "float16"
    assert DtypePolicy().resolve("auto", "float16", safe=["bfloat16", "float32"]) == "bfloat16"
    assert DtypePolicy(preferred="bfloat16").resolve("auto", "float16") == "bfloat16"
    assert DtypePolicy(("float16",)).resolve("auto", "bfloat16") == "float16"
    with pytest.raises(QServeError, match="runs in float16"):
        DtypePolicy(("float16",)).resolve("bfloat16", None)
