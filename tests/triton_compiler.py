"""Compile the kernels that the triton backend launches for a model, with no GPU.

    python tests/triton_compiler.py CAPABILITY MODEL...

prints a line of JSON about each kernel's machine code. Tensors are on torch's meta device, and every launch goes
through Triton's own entry point, so the kernels are specialized as they would be on a card.
"""

import json
import re
import subprocess
import sys
import tempfile
from collections import Counter
from types import SimpleNamespace

import numpy as np
import triton
from triton.backends.compiler import GPUTarget

from kernel_cases import ENCODINGS, chunk, random_norm, random_segment, rope
from qserve_core import Encoding, PackedWeight, Segment
from qserve_kernels.ops import Attention, Linear, Mlp, Routing
from qserve_kernels.runner import Settings
from qserve_kernels.triton import TritonBackend, layout
from qserve_kernels.triton.card import Card

RNG = np.random.default_rng(0)
GPTQ, Q4_K, Q6_K = (ENCODINGS[name] for name in ("4bit-zero-g128", "4bit-min-g32-blocks", "6bit-mid-g16-blocks"))
HALF = ENCODINGS["plain-float16"]


def weight(rows, columns, *encodings, permuted=False):
    segments = []
    for encoding in encodings:
        row = random_segment(RNG, encoding, 1, columns // len(encodings), 1.0)
        segments.append(Segment(encoding, row.columns, lambda wanted, row=row: row.read(wanted * 0)))
    return PackedWeight(rows, segments, np.arange(columns)[::-1] if permuted else None)


def mlp(hidden, width, encoding, activation="silu", permuted=False):
    gate, up = (Linear(weight(width, hidden, encoding, permuted=permuted)) for _ in range(2))
    return Mlp(gate, up, Linear(weight(hidden, width, encoding)), activation)


def llama(ops):
    """One layer of the 8B shape."""
    x, norm = ops.embed(weight(128256, 4096, HALF)), random_norm(RNG, 4096)
    qkv = ops.linear(x, [Linear(weight(rows, 4096, GPTQ)) for rows in (4096, 1024, 1024)], norm)
    ops.linear(ops.attention(qkv, Attention(32, 8, 128, 0.09, rope(64))), [Linear(weight(4096, 4096, GPTQ))], into=x)
    ops.mlp(x, mlp(4096, 14336, GPTQ), norm, x)
    ops.finish(ops.linear(ops.outputs(x), [Linear(weight(128256, 4096, HALF))], norm))


def projection(*encodings, permuted=False):
    def record(ops):
        table = weight(4096, 4096, *encodings, permuted=permuted)
        ops.finish(ops.linear(ops.embed(table), [Linear(table)], random_norm(RNG, 4096)))

    return record


def attention(*arguments, **options):
    def record(ops):
        layer = Attention(*arguments, **options)
        qkv = ops.embed(weight(8, (layer.heads + 2 * layer.kv_heads) * layer.head_dim, HALF))
        ops.finish(ops.norm(ops.attention(qkv, layer), None))

    return record


def experts(ops):
    x, logits = ops.embed(weight(8, 576, HALF)), ops.embed(weight(8, 6, HALF))
    mlps = [mlp(576, 480, Encoding(4, 32), "gelu", permuted=True) for _ in range(6)]
    ops.finish(ops.norm(ops.experts(x, logits, mlps, Routing(2, "softmax"), x), random_norm(RNG, 576, True)))


def steps(*sizes):
    """Below 100, so many sequences decode. Otherwise one prompt is that long."""
    return [[chunk([0], 512)] * size if size < 100 else [chunk([0] * size, outputs=1)] for size in sizes]


NORMS = {"q_norm": random_norm(RNG, 2048), "k_norm": random_norm(RNG, 1024)}
MODELS = {  # the recording, its dtype, the cache's, and the steps
    "llama": (llama, "float16", "float16", steps(1, 32, 2048)),
    "q4_k": (projection(Q4_K), "bfloat16", "bfloat16", steps(1, 32)),
    "q6_k": (projection(Q6_K), "bfloat16", "bfloat16", steps(1, 64)),
    "mixed": (projection(Encoding(5, 32), Encoding(3, 128), permuted=True), "float16", "float16", steps(1, 4)),
    "codebook": (projection(ENCODINGS["4bit-codebook-g32-blocks"]), "bfloat16", "bfloat16", steps(1, 4)),
    "float32": (projection(ENCODINGS["8bit-mid-g32"], ENCODINGS["plain-float32"]), "float32", "float32", steps(1, 32)),
    "experts": (experts, "float16", "float16", steps(1, 32)),
    "gemma": (attention(8, 4, 256, 0.06, rope(128), 512, 50.0, **NORMS), "bfloat16", "fp8_e4m3", steps(1, 100)),
    "phi": (attention(6, 6, 96, 0.1, rope(24)), "float32", "float32", steps(1, 100)),
}


def describe(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        text = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-sass", "-res-usage", file.name], text=True
        )
    instructions = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@\S+ )?([A-Z0-9]+)", text)
    waits = "ACQBULK" in instructions
    return {
        "kernel": kernel.name,
        "registers": int(re.search(r"REG:(\d+)", text)[1]),
        "stack": int(re.search(r"STACK:(\d+)", text)[1]),
        "shared": kernel.metadata.shared,
        "warps": kernel.metadata.num_warps,
        "overlaps": kernel.metadata.launch_pdl,
        "instructions": Counter(instructions),
        "before_wait": Counter(instructions[: instructions.index("ACQBULK")]) if waits else None,
    }


def compile_model(capability, record, dtype, kv_dtype, batches):
    """Each kernel that the steps launch, compiled."""
    target, compiled = GPUTarget("cuda", capability, 32), {}
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target, get_current_device=lambda: capability, get_current_stream=lambda _: 0
        )
    )

    class Compiling(Card):
        def launch(self, kernel, *arguments, **options):
            def warm_up(*values, **keywords):
                result = kernel.run(*values, grid=None, warmup=True, **keywords)
                compiled[result.hash] = result

            super().launch({arguments[0]: warm_up}, *arguments, **options)

    layout.slabs = lambda rows, columns: [slice(0, 1)]  # meta tensors hold nothing, so one row is as good as all
    backend = TritonBackend(
        Settings("meta", dtype, kv_dtype, 64, 4096, 2048, 64, 1), Compiling("meta", capability, 132)
    )
    record(backend)
    for batch in batches:
        backend.run(batch)
    return list(compiled.values())


if __name__ == "__main__":
    for name in sys.argv[2:]:
        for kernel in compile_model(int(sys.argv[1]), *MODELS[name]):
            print(json.dumps({"model": name, **describe(kernel)}), flush=True)
