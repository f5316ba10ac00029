"""What is particular to the CPU backend: its instruction sets, its rounding, its cache and its threads."""

import subprocess
import sys
import threading

import ml_dtypes
import numpy as np
import pytest

from kernel_cases import (
    ATTENTIONS,
    ENCODINGS,
    Subject,
    assert_close,
    assert_like_reference,
    chunk,
    normal,
    random_linear,
    random_mlp,
    recorded,
    run_op,
    run_steps,
)  # fmt: skip
from qserve_core import Encoding, PackedWeight, QServeError, Segment, Slab
from qserve_kernels.llvm import attention, compiler, products
from qserve_kernels.llvm.emit import I32
from qserve_kernels.llvm.isa import ISAS, Isa, chosen_isa, host_isas
from qserve_kernels.llvm.layout import Layout
from qserve_kernels.ops import Attention, Linear, Mlp, Routing

ROUNDED, EXACT = Subject("llvm", "cpu", "float16"), Subject("llvm", "cpu", "float32")
# One of each way to decode and multiply.
KINDS = [
    "3bit-mid-g16-float32", "4bit-zero-g128", "5bit-min-g32", "8bit-mid-g32", "2bit-min-g16-blocks",
    "4bit-min-g32-blocks", "6bit-mid-g16-blocks", "4bit-codebook-g32-blocks", "3bit-codebook-g16-blocks",
]  # fmt: skip


class Imitation(Isa):
    """An instruction set's shapes and 32-bit sums, in plain IR that any CPU runs."""

    def _multiply_add(self, total, codes, acts):
        terms = codes.to(I32, signed=self.largest_code == 127) * acts.to(I32)
        return sum((terms.shuffle(range(byte, terms.lanes, 4)) for byte in range(4)), total or 0)


@pytest.fixture(params=ISAS)
def isa(request, monkeypatch):
    wanted = ISAS[request.param]
    if wanted in host_isas():
        monkeypatch.setenv("QSERVE_ISA", wanted.name)
        return chosen_isa()
    if not wanted.name.startswith("neon"):  # VNNI differs from these only in its shapes, which compile slowly
        pytest.skip(f"this CPU cannot run {wanted.name}")
    plain = {"name": f"like-{wanted.name}", "features": (), "shuffle": "", "pause": "", "halves": False}
    imitation = Imitation(**vars(wanted) | plain)
    monkeypatch.setattr("qserve_kernels.llvm.backend.chosen_isa", lambda: imitation)
    return imitation


def to_int8(x, block):
    blocks = x.astype(np.float32).reshape(len(x), -1, block)
    peaks = np.abs(blocks).max(2, keepdims=True)
    return (np.rint(blocks * (np.float32(127) / peaks).astype(np.float64)) * peaks / 127).reshape(x.shape)


def apply(linear, x):
    return x @ linear.weight.dequantize(np.arange(linear.weight.rows)).T + (0 if linear.bias is None else linear.bias)


@pytest.mark.parametrize("name", KINDS)
def test_a_product_is_exact_but_for_rounding_activations_to_int8(isa, name):
    rng, encoding = np.random.default_rng(0), ENCODINGS[name]
    linear, x = random_linear(rng, 37, [(encoding, 768)], bias=True), rng.standard_normal((100, 768), np.float32)
    x[0] = np.abs(x[0]).max()  # the largest sums, which must not overflow 16 bits on their way
    tokens = [*range(max(isa.packed_tiles) * isa.tile + 2), 0]  # staged, and then packed
    got = run_op(ROUNDED, lambda ops, x: ops.linear(x, [linear]), [x], [[chunk(tokens[:-1])], [chunk([0])]])
    assert_close(got, apply(linear, to_int8(x, encoding.block or max(encoding.group, 32)))[tokens], 2e-5)


@pytest.mark.parametrize(
    "encoding",
    [
        *(Encoding(bits, 128) for bits in (3, 4, 5, 6, 7, 8)),
        Encoding(6, 128, "zero"),
        Encoding(6, 16, block=256),
        Encoding(8, 32, block=256),
        Encoding(8, 32, "min", block=256),
        Encoding(2, 32, block=256, sub_bits=5, codebook=(-100, -90, 3, 20)),
        Encoding(2, 32, codebook=(-127, -1, 1, 127)),
    ],
    ids=str,
)
def test_the_largest_codes_scales_and_activations_do_not_overflow(isa, encoding):
    """Rows of the lowest and of the highest code, under the lowest and the highest sub-scale."""
    codes = np.repeat(np.uint8([[0], [2**encoding.bits - 1]] * 2), 256, 1)
    scales, groups = np.ones((4, 256 // (encoding.block or encoding.group)), np.float16), 256 // encoding.group
    offsets = {"mid": None, "zero": np.zeros(scales.shape, np.uint8), "min": scales}[encoding.offset]
    top = 2 ** (encoding.sub_bits - 1)
    ends = np.int8([-top, top - 1]) if encoding.offset == "mid" else np.uint8([1, 2 * top - 1])
    subs = np.repeat(ends.repeat(2)[:, None], groups, 1) if encoding.block else None
    slab = Slab(codes, scales, offsets, subs, subs if encoding.offset == "min" else None)
    segment = Segment(encoding, 256, lambda rows: Slab(*(None if field is None else field[rows] for field in slab)))
    linear = Linear(PackedWeight(4, [segment]))
    x = np.float32([[1] * 256, [-1] * 256, [1, 1, -1, -1] * 64])
    got = run_op(ROUNDED, lambda ops, x: ops.linear(x, [linear]), [x])
    assert_close(got[:3], apply(linear, x), 2e-5)


@pytest.mark.parametrize("offset", ["mid", "min"])
@pytest.mark.parametrize("sub_bits", [1, 3, 5, 7])
def test_sub_scales_that_straddle_bytes_and_words(offset, sub_bits):
    rng = np.random.default_rng(sub_bits)
    linear = random_linear(
        rng, 16, [(Encoding(int(rng.integers(1, 9)), 16, offset, block=256, sub_bits=sub_bits), 256)]
    )
    x = rng.standard_normal((1, 256), np.float32)
    assert_close(run_op(ROUNDED, lambda ops, x: ops.linear(x, [linear]), [x])[:1], apply(linear, to_int8(x, 256)), 2e-5)


@pytest.mark.parametrize("name", [*KINDS, "plain-float16"])
def test_few_tokens_reading_several_strips_get_the_bits_of_a_batch(isa, name):
    rng, segments = np.random.default_rng(0), [(ENCODINGS[name], 256), (Encoding(4, 32), 256)]
    # Three groups that end in a partial strip, and five groups with strips left over
    short = random_linear(rng, 187, segments, bias=True)
    gate, up = (random_linear(rng, 420, [(ENCODINGS[name], 512)], bias=True) for _ in range(2))
    mlp, x = Mlp(gate, up, random_linear(rng, 187, 420), "silu"), normal(rng, 3, 512)
    steps = [[chunk([0, 1, 2])], [chunk([0])], [chunk([1, 2])]]
    got = run_op(ROUNDED, lambda ops, x: ops.mlp(x, mlp, into=ops.linear(x, [short])), [x], steps)
    np.testing.assert_array_equal(got[3:], got[:3])


def test_an_mlp_rounds_its_input_and_its_hidden_values():
    rng = np.random.default_rng(0)
    mlp, x = random_mlp(rng, 64, 32, bias=True), rng.standard_normal((3, 64), np.float32)
    gate, up = (apply(part, to_int8(x, 32)) for part in (mlp.gate, mlp.up))
    want = apply(mlp.down, to_int8(gate / (1 + np.exp(-gate)) * up, 32))
    assert_close(run_op(ROUNDED, lambda ops, x: ops.mlp(x, mlp), [x])[:3], want, 2e-5)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_plain_weights(isa, dtype):
    rng = np.random.default_rng(0)
    linear = Linear(PackedWeight.from_values((rng.standard_normal((37, 200)) * 1e-4).astype(dtype)))
    assert_like_reference(ROUNDED, lambda ops, x: ops.linear(x, [linear]), [normal(rng, 1, 200)], tolerance=1e-5)


@pytest.mark.parametrize(
    ("kv_dtype", "stored"),
    [
        ("float16", np.float16),
        ("bfloat16", ml_dtypes.bfloat16),
        ("fp8_e4m3", ml_dtypes.float8_e4m3fn),
        ("fp8_e5m2", ml_dtypes.float8_e5m2),
    ],
)
def test_the_cache_rounds_to_nearest(isa, kv_dtype, stored):
    rng, layer = np.random.default_rng(0), Attention(1, 1, 32, 1.0, None, window=1)
    qkv = (rng.standard_normal((20, 96)) * 2.0 ** rng.integers(-18, 6, (20, 96))).astype(np.float32)
    got = run_op(EXACT, lambda ops, x: ops.attention(x, layer), [qkv], kv_dtype=kv_dtype)
    np.testing.assert_array_equal(got[:20], qkv[:, 64:].astype(stored).astype(np.float32))


@pytest.mark.parametrize("window", [None, 300])
def test_a_token_gets_the_same_bits_in_any_batch(window):
    rng, layer = np.random.default_rng(0), Attention(3, 1, 32, 0.2, ATTENTIONS["1-to-1-dim32"].rope, window)
    table, length = PackedWeight.from_values(normal(rng, 50, 256)), 600
    qkv = random_linear(rng, 160, [(ENCODINGS["4bit-min-g32-blocks"], 256)])
    router, experts = random_linear(rng, 4, 96), [random_mlp(rng, 96, 64) for _ in range(4)]
    ids = rng.integers(50, size=length).tolist()

    def record(ops):
        x = ops.outputs(ops.attention(ops.linear(ops.embed(table), [qkv]), layer))
        ops.finish(ops.linear(ops.experts(x, ops.linear(x, [router]), experts, Routing(2, "softmax")), [router]))

    def logits(backend, size, company):
        others = [chunk([7] * company, 0, [31], 0)] if company else []
        return run_steps(backend, ([*others, chunk(ids[at : at + size], at)] for at in range(0, length, size)))

    with recorded(ROUNDED, record) as backend:
        alone = logits(backend, 1, 0)  # long contexts are split between threads
        for size, company in [(1, 9), (3, 0), (13, 2), (200, 0)]:
            np.testing.assert_array_equal(logits(backend, size, company), alone)


@pytest.mark.parametrize(("name", "instruction"), [("neon", "sdot"), ("neon_i8mm", "usdot")])
def test_kernels_cross_compile_for_arm(name, instruction):
    isa = ISAS[name]
    machine = compiler.target_machine(isa, "aarch64-unknown-linux-gnu")

    def assembly(kernel, **constants):
        return machine.emit_assembly(compiler.optimized(machine, "kernel", kernel, {"isa": isa, **constants}))

    for encoding in (ENCODINGS[kind] for kind in KINDS):
        code = assembly(products.product, scheme=Layout(encoding).scheme(isa), encoding=encoding, tokens=2)
        assert f"\t{instruction}\t" in code
        assert "\tbl\t" not in code  # nothing is left to a support library
    assert "\tfmla\t" in assembly(attention.attend_span, heads=attention.Heads(2, 3, 64, "float16"), rows=6)


def test_an_instruction_set_that_the_cpu_lacks_is_refused(monkeypatch):
    monkeypatch.setenv("QSERVE_ISA", "mmx")
    with pytest.raises(QServeError, match=r"QSERVE_ISA is mmx, but this CPU runs .*generic"):
        chosen_isa()


def test_a_damaged_or_unwritable_cache_costs_only_time(tmp_path, monkeypatch):
    script = (
        "import numpy as np; from qserve_kernels.llvm import compiler, isa, layout, rounding;"
        "x, y = np.arange(32, dtype='f'), np.zeros(32, 'f');"
        "copy = compiler.as_function(isa.chosen_isa(), rounding.quantize, scheme=layout.FLOATS);"
        "copy(x.ctypes.data, 1, y.ctypes.data, 0, 0); print(y.sum())"
    )

    def run(folder):
        monkeypatch.setenv("QSERVE_CACHE", str(folder))
        return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout

    assert run(tmp_path) == "496.0\n"
    (cached,) = (tmp_path / "llvm").iterdir()
    whole = cached.read_bytes()
    cached.write_bytes(whole[:-40])
    assert run(tmp_path) == "496.0\n"
    assert cached.read_bytes() == whole
    assert run(cached) == "496.0\n"  # a file where the folder should be


def test_closing_ends_the_threads():
    rng, before = np.random.default_rng(0), set(threading.enumerate())
    linear = random_linear(rng, 64, [(Encoding(4, 32), 64)])
    run_op(ROUNDED, lambda ops, x: ops.linear(x, [linear]), [normal(rng, 2, 64)])
    for thread in set(threading.enumerate()) - before:
        thread.join(10)
    assert set(threading.enumerate()) <= before
