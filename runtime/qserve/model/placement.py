"""Choosing the backend, the device, the dtypes and the size of the KV cache."""

from __future__ import annotations

import ctypes
import importlib.util
import logging
import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from qserve_core import FLOAT_NAMES, ModelSpec, Plugin, QServeError
from qserve_kernels.runner import KV_BYTES, PAGE, KvDtype, Settings

from ..options import Options
from .machine import free_memory, usable_cores

log = logging.getLogger("qserve")

GIB = 1 << 30
CPU_KV_BYTES = 4 * GIB  # the default cap, unless one whole context needs more
GPU_RESERVE = GIB  # for activations, graphs and the CUDA context
SHORTEST_CONTEXT = 2048  # a model that leaves no room for this many positions does not fit
STEP_TOKENS = {"cpu": 192, "cuda": 2048}
_EIGHT_BIT: dict[str, KvDtype] = {"fp8": "fp8_e4m3", "fp8_e4m3": "fp8_e4m3", "fp8_e5m2": "fp8_e5m2"}


class Placement(NamedTuple):
    backend: str
    settings: Settings


class Seat(NamedTuple):
    """Which of the ranks on this host is being placed. They share its cores and memory, and a GPU named by number."""

    rank: int
    ranks: int


ALONE = Seat(0, 1)


def kv_bytes_per_token(spec: ModelSpec, kv_dtype: KvDtype) -> int:
    return 2 * len(spec.layers) * spec.kv_heads * spec.head_dim * KV_BYTES[kv_dtype]


def wanted_context(options: Options, longest: int) -> int:
    if (options.max_model_len or 0) > longest:
        raise QServeError(f"max_model_len is {options.max_model_len}, but the model's context is {longest}")
    return options.max_model_len or longest


def place(
    spec: ModelSpec, config: Mapping[str, Any], plugin: Plugin, weight_bytes: int, options: Options, seat: Seat = ALONE
) -> Placement:
    wanted = wanted_context(options, spec.context)
    least = kv_bytes_per_token(spec, "float16") * (options.max_model_len or min(spec.context, SHORTEST_CONTEXT))
    sharers = gpu_sharers(options, seat)
    backend, device = choose_device(options, (weight_bytes + least + GPU_RESERVE) * sharers, seat.rank)
    kind = device.partition(":")[0]

    safe = [name for name in FLOAT_NAMES if name != "float16" or spec.fits_float16]
    stored, requested = config.get("dtype") or config.get("torch_dtype"), options.activation_dtype
    if backend == "llvm":  # rows are float32 there, so the dtype is that of the KV cache, where precision counts most
        dtype = plugin.dtype_policy(kind).resolve(requested, "float16")
        dtype = "float16" if requested == "auto" and dtype == "bfloat16" else dtype
    else:
        dtype = plugin.dtype_policy(kind).resolve(requested, stored if kind == "cuda" else "float32", safe)
    kv_dtype = _EIGHT_BIT.get(options.kv_cache_dtype, dtype)

    page_bytes = kv_bytes_per_token(spec, kv_dtype) * PAGE
    if kind == "cuda":
        budget = _gpu_memory(device, options) // sharers - weight_bytes - GPU_RESERVE
        if (options.kv_cache_memory_bytes or 0) > budget:
            raise QServeError(f"kv_cache_memory_bytes is more than the {_size(budget)} that are free on {device}")
    else:
        free = free_memory() // seat.ranks
        room = (free - weight_bytes) * 3 // 4
        if room <= 0:
            raise QServeError(f"the weights need {_size(weight_bytes)} of memory, and {_size(free)} are free")
        budget = min(room, max(CPU_KV_BYTES, -(-wanted // PAGE) * page_bytes))
    pages = options.kv_cache_memory_bytes or budget
    pages = min(pages // page_bytes, -(-wanted // PAGE) * options.max_num_seqs * 4)
    if pages < 1:
        raise QServeError(f"the KV cache has no room for one page of {page_bytes} bytes")
    context = min(wanted, pages * PAGE)
    if context < wanted:
        if options.max_model_len and not options.kv_cache_memory_bytes:
            needed = _size(wanted * page_bytes // PAGE)
            raise QServeError(f"a context of {wanted} needs {needed} of KV cache, and {_size(budget)} are free")
        log.warning("the KV cache holds %d tokens, so that is the longest context, not %d", context, wanted)

    max_tokens = options.max_num_batched_tokens or STEP_TOKENS[kind]
    max_outputs = min(max_tokens, max(options.max_num_seqs, 64))
    threads = options.threads or max(1, usable_cores() // seat.ranks)
    return Placement(backend, Settings(device, dtype, kv_dtype, pages, context, max_tokens, max_outputs, threads))


def gpu_sharers(options: Options, seat: Seat) -> int:
    return seat.ranks if options.device.startswith("cuda:") else 1


def _size(nbytes: int) -> str:
    return f"{nbytes:,} bytes"


def choose_device(options: Options, needed: int, first_choice: int = 0) -> tuple[str, str]:
    backend, device = options.backend, options.device
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", device):
        raise QServeError(f"device must be auto, cpu, cuda or cuda:N, not {device!r}")
    if backend == "llvm" and device.startswith("cuda"):
        raise QServeError("the llvm backend runs on the CPU only")
    if backend == "triton" and device in ("auto", "cpu") and os.environ.get("TRITON_INTERPRET") == "1":
        return backend, "cpu"
    if backend == "triton" and device == "cpu":
        raise QServeError("the triton backend runs on a CPU only under TRITON_INTERPRET=1")
    on_cpu = "torch" if backend == "torch" else "llvm", "cpu"
    if device == "cpu" or backend == "llvm":
        return on_cpu

    gpu = f"cuda:{first_choice}" if device in ("auto", "cuda") else device
    obstacle = _cuda_obstacle(gpu, needed, options)
    slow = None if obstacle or backend == "torch" else _triton_obstacle(gpu)
    if not obstacle and not slow:
        return "torch" if backend == "torch" else "triton", gpu
    if device == "auto" and backend != "triton":
        log.info("running on the CPU: %s", obstacle or slow)
        return on_cpu
    if obstacle or backend == "triton":
        raise QServeError(f"cannot run on {gpu}: {obstacle or slow}")
    log.warning("using the slow torch backend: %s", slow)
    return "torch", gpu


def _cuda_obstacle(device: str, needed: int, options: Options) -> str | None:
    try:  # the driver answers without the second that importing torch takes
        ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return "there is no NVIDIA driver"
    import torch

    if int(device.partition(":")[2]) >= torch.cuda.device_count():
        return f"torch sees {torch.cuda.device_count()} GPUs"
    free = _gpu_memory(device, options)
    return f"the model needs {_size(needed)} on the GPU, and {_size(free)} are free" if needed > free else None


def _triton_obstacle(device: str) -> str | None:
    import torch

    if not importlib.util.find_spec("triton"):
        return "Triton is not installed"
    major, minor = torch.cuda.get_device_capability(device)
    return f"the GPU is sm_{major}{minor}, and the kernels need sm_80 or later" if major < 8 else None


def _gpu_memory(device: str, options: Options) -> int:
    import torch

    free, total = torch.cuda.mem_get_info(device)
    return min(free, int(total * options.gpu_memory_utilization))
