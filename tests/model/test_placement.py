"""The choice of device, dtype and cache size, on machines that are made up."""

import importlib.util
import logging
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from qserve.model import machine, placement
from qserve.model.spec import build_spec
from qserve.options import Options
from qserve_core import QServeError, installed_plugins
from qserve_kernels.runner import PAGE

GIB = 1 << 30
SPEC = build_spec(
    {"model_type": "llama", "vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336,
     "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 131072}
)  # fmt: skip
TOKEN_BYTES = 128 << 10


@pytest.fixture(autouse=True)
def host(monkeypatch):
    host = SimpleNamespace(driver=True, gpus=1, free=24 * GIB, capability=(9, 0), triton=True, memory=64 * GIB)
    find_spec = importlib.util.find_spec

    def driver(name):
        if not host.driver:
            raise OSError(name)

    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(placement, "ctypes", SimpleNamespace(CDLL=driver))
    monkeypatch.setattr(placement, "free_memory", lambda: host.memory)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: host.triton if name == "triton" else find_spec(name))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: host.gpus)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (host.free, 24 * GIB))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: host.capability)
    return host


def place(spec=SPEC, stored="float16", **options):
    return placement.place(
        spec, {"torch_dtype": stored}, installed_plugins().plugin("gptq"), 5 * GIB, Options(**options)
    )


def test_auto_takes_a_gpu_that_fits_and_stays_within_its_share():
    backend, settings = place()
    assert (backend, settings.device, settings.dtype) == ("triton", "cuda:0", "float16")
    assert 14 * GIB < settings.pages * PAGE * TOKEN_BYTES <= 0.9 * 24 * GIB - 5 * GIB
    assert settings.context == settings.pages * PAGE


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"driver": False}, "no NVIDIA driver"),
        ({"gpus": 0}, "0 GPUs"),
        ({"free": 4 * GIB}, "4,294,967,296 bytes are free"),
        ({"capability": (7, 5)}, "sm_75"),
        ({"triton": False}, "Triton is not installed"),
    ],
)
def test_otherwise_it_takes_the_cpu_and_says_why(change, reason, host, caplog):
    vars(host).update(change)
    with caplog.at_level(logging.INFO, "qserve"):
        backend, settings = place()
    assert (backend, settings.device) == ("llvm", "cpu") and reason in caplog.text
    with pytest.raises(QServeError, match=reason):
        place(backend="triton")


def test_a_named_gpu_is_never_swapped_for_the_cpu(host):
    host.capability = (7, 5)
    assert place(device="cuda").backend == "torch"
    host.free = GIB
    with pytest.raises(QServeError, match=r"needs [\d,]+ bytes on the GPU, and 1,073,741,824 bytes are free"):
        place(device="cuda")


def test_dtypes():
    assert place(stored="bfloat16").settings.dtype == "bfloat16"
    assert place(replace(SPEC, fits_float16=False)).settings.dtype == "bfloat16"
    assert place(dtype="half", stored="bfloat16").settings.dtype == "float16"
    assert place(device="cpu", backend="torch").settings.dtype == "float32"
    assert place(device="cpu", dtype="float32").settings.kv_dtype == "float32"
    assert place(kv_cache_dtype="fp8").settings.pages // 2 == place().settings.pages


def test_the_context_shrinks_to_fit_memory_only_if_none_was_asked_for(host, caplog):
    assert place(device="cpu").settings.context == 131072
    host.memory = 9 * GIB
    assert place(device="cpu").settings.context == 3 * GIB // TOKEN_BYTES and "longest context" in caplog.text
    with pytest.raises(QServeError, match="a context of 65536 needs"):
        place(device="cpu", max_model_len=65536)
    host.memory = 4 * GIB
    with pytest.raises(QServeError, match="the weights need"):
        place(device="cpu")


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"device": "tpu"}, "device must be"), ({"device": "cuda:1"}, "1 GPUs"), ({"max_model_len": 131073}, "131072"),
     ({"device": "cuda", "backend": "llvm"}, "CPU only"), ({"device": "cpu", "backend": "triton"}, "TRITON_INTERPRET"),
     ({"kv_cache_memory_bytes": 100}, "no room"), ({"kv_cache_memory_bytes": 30 * GIB}, "kv_cache_memory_bytes")],
)  # fmt: skip
def test_impossible_options(options, cause):
    with pytest.raises(QServeError, match=cause):
        place(**options)


@pytest.mark.parametrize(
    ("files", "cores", "memory"),
    [
        ({}, 6, 900),
        ({"a/b/cpu.max": "max 100000", "a/b/memory.max": "max"}, 6, 900),
        ({"a/cpu.max": "250000 100000", "a/memory.max": "500", "a/b/memory.max": "700"}, 2, 400),
        ({"cpu.max": "50000 100000", "memory.max": "50"}, 1, 0),
        (
            {
                "cpu/cpu.cfs_quota_us": "300000",
                "cpu/cpu.cfs_period_us": "100000",
                "memory/memory.limit_in_bytes": "300",
            },
            3,
            200,
        ),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 6, 900),
    ],
)
def test_control_groups_limit_cores_and_memory(files, cores, memory, tmp_path, monkeypatch):
    for name, text in (files | {"membership": "0::/a/b"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    psutil = SimpleNamespace(
        cpu_count=lambda logical: 8,
        virtual_memory=lambda: SimpleNamespace(available=900),
        Process=lambda: SimpleNamespace(memory_info=lambda: SimpleNamespace(rss=100)),
    )
    monkeypatch.setattr(machine, "psutil", psutil)
    monkeypatch.setattr(machine, "os", SimpleNamespace(cpu_count=lambda: 16, sched_getaffinity=lambda pid: range(6)))
    monkeypatch.setattr(machine, "_CGROUP", tmp_path)
    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "membership")
    assert (machine.usable_cores(), machine.free_memory()) == (cores, memory)
