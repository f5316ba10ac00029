"""The machine code of the kernels that the triton backend launches, for cards that need not be there."""

import json
import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

from triton_interpreter import HAS_TRITON

pytestmark = pytest.mark.skipif(not HAS_TRITON, reason="Triton is missing")

SHARED_BYTES = {80: 163 << 10, 86: 99 << 10, 89: 99 << 10, 90: 227 << 10}
MODELS = {  # of tests/triton_compiler.py
    90: ["llama", "q4_k", "q6_k", "mixed", "codebook", "experts"],
    80: ["llama", "q6_k", "float32", "phi"],
    86: ["gemma"],
    89: ["q4_k"],
}


def compiled(capability):
    """In another process, since this one may have interpreted the kernels."""
    command = [sys.executable, Path(__file__).parents[1] / "triton_compiler.py", str(capability), *MODELS[capability]]
    result = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def leaves_registers(kernel):
    """Whether it spills, or is a matrix-vector product that passes its weights through shared memory."""
    product = kernel["kernel"] == "gemv_kernel" and kernel["model"] != "float32"
    return kernel["stack"] or (product and kernel["instructions"].get("BAR", 0) >= 10)


def check_hopper(kernel):
    instructions, early = kernel["instructions"], kernel["before_wait"]
    assert not early.keys() & {"STG", "ATOMG", "RED", "LDGSTS"}
    if kernel["kernel"] == "gemv_kernel" and kernel["model"] != "experts":
        assert early["LDG"] >= 8  # a load for each row of weights
    else:
        assert "LDG" not in early
    if "gemm" in kernel["kernel"]:
        assert instructions["HGMMA"] and instructions["LDGSTS"]


@pytest.mark.parametrize("capability", MODELS)
def test_kernels_fit_the_card_and_use_its_units(capability):
    kernels = compiled(capability)
    assert {kernel["model"] for kernel in kernels} == set(MODELS[capability])
    for kernel in kernels:
        assert kernel["shared"] <= SHARED_BYTES[capability], kernel
        assert kernel["overlaps"] == (kernel["before_wait"] is not None) == (capability == 90), kernel
        if capability == 90:
            check_hopper(kernel)
        elif kernel["kernel"] in ("gemm_kernel", "attention_kernel") and kernel["model"] not in ("float32", "phi"):
            assert kernel["instructions"]["HMMA"], kernel
    slow = [kernel for kernel in kernels if leaves_registers(kernel)]
    if slow and not metadata.version("triton").startswith("3.6."):
        pytest.xfail("the kernels are shaped for Triton 3.6, and this one compiles some of them to slower code")
    assert not slow
