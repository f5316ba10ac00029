"""Peers' processes. Set QSERVE_AUTO_GPTQ_PYTHON to the Python of auto-gptq's environment to use it as an oracle."""

import os
import runpy
import sys
from unittest import mock

import pytest

from qserve import LLM
from qserve.bench.peers import PeerError, PeerProcess, declared_peers
from qserve_core import Peer, installed_plugins
from zoo_cases import divergence, model_path

AUTO_GPTQ = os.environ.get("QSERVE_AUTO_GPTQ_PYTHON")
TOKENS = list(range(3, 250, 7))
RECORDER = """
import os, sys
class load:
    def __init__(self, *settings):
        print("noise on standard output")
        self.calls = [os.environ["GLIBC_TUNABLES"], "qserve" in sys.modules, settings[1:]]
    def forward(self, rows, start):
        self.calls.append((len(rows), len(rows[0]), start))
    def logits(self, tokens):
        return repr(self.calls)
"""


def peer_of(plugin):
    (peer,) = declared_peers(installed_plugins().plugin(plugin))
    return peer


def scripted(folder, source, distribution="numpy", python=None):
    (folder / "peer.py").write_text(source)
    return PeerProcess(Peer("other", distribution, folder / "peer.py"), folder, "cpu", 1, 2, 64, python)


def test_a_peer_gets_the_same_work(tmp_path, monkeypatch):
    monkeypatch.delenv("GLIBC_TUNABLES", raising=False)
    with scripted(tmp_path, RECORDER) as peer:
        assert len(peer.run([[4] * 10] * 2, 2, kept=6).steps) == 2
        settings = ["glibc.malloc.hugetlb=1", False, ("cpu", 1, 2, 64)]
        assert str(peer.logits([1])) == repr([*settings, (2, 4, 6), (2, 1, 10), (2, 1, 11)])


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["", "absent-package"], "absent-package is not installed"),
        (["import absent_module"], "ModuleNotFoundError"),
        (["def load(*_): raise RuntimeError('no\\ncard')"], "other: no card$"),
        (["import sys; sys.exit('last words')"], "ended with status 1: last words"),
        (["", "numpy", "absent-python"], "absent-python: "),
    ],
)
def test_a_peer_that_cannot_run_gives_its_reason(tmp_path, arguments, reason):
    with pytest.raises(PeerError, match=reason):
        scripted(tmp_path, *arguments)


def test_a_portable_llama_cpp_is_refused(monkeypatch):
    built = mock.Mock(llama_print_system_info=lambda: b"CPU : SSE3 = 1 | AVX2 = 1 | AVX512 = 0 | ")
    monkeypatch.setitem(sys.modules, "llama_cpp", built)
    check = runpy.run_path(peer_of("gguf").script)["require_native_build"]
    monkeypatch.setattr("numpy._core._multiarray_umath.__cpu_features__", {"AVX2": True, "AVX512_SKX": False})
    check()
    monkeypatch.setattr("numpy._core._multiarray_umath.__cpu_features__", {"AVX2": True, "AVX512_SKX": True})
    with pytest.raises(RuntimeError, match="lacks AVX512,"):
        check()


def relative_error(plugin, model, python=None):
    with (
        LLM(model, device="cpu", dtype="float32") as llm,
        PeerProcess(peer_of(plugin), model, "cpu", 1, 2, 256, python) as peer,
    ):
        peer.run([TOKENS, TOKENS], 2)
        peer.run([TOKENS, TOKENS], 2, kept=32)
        return divergence(llm.logits(TOKENS).numpy(), peer.logits(TOKENS))[1]


def test_torch_runs_the_same_model(tiny):
    assert relative_error("fp16", tiny("fp16:float32")) < 1e-4


def test_llama_cpp_runs_the_same_model(tiny):
    pytest.importorskip("llama_cpp")
    assert relative_error("gguf", tiny("gguf:F16")) < 0.02


@pytest.mark.skipif(not AUTO_GPTQ, reason="QSERVE_AUTO_GPTQ_PYTHON is not set")
@pytest.mark.parametrize(
    "case",
    [
        "gptq-llama-3bit-g64-actorder", "gptq-llama-4bit-g128-actorder", "gptq-llama-8bit-nogroup",
        "gptq-qwen2-4bit-g32-asym", "gptq:2bit-g64", "gptq:4bit-g32-actorder",
    ],
)  # fmt: skip
def test_auto_gptq_as_an_oracle(tiny, case):
    assert relative_error("gptq", tiny(case) if ":" in case else model_path(case), AUTO_GPTQ) < 0.004
