"""What tests of ops share: the backends to try, random weights of any encoding, and a way to run one op."""

import contextlib
from array import array
from typing import NamedTuple

import numpy as np
import pytest

from qserve_core import Encoding, PackedWeight, Plain, Rope, Segment, Slab
from qserve_kernels import create_backend
from qserve_kernels.ops import Attention, HostCall, Linear, Mlp, Norm
from qserve_kernels.runner import PAGE, Chunk, Settings
from triton_interpreter import HAS_TRITON, ON_GPU, interpreted

TOLERANCES = {"float32": 1e-4, "float16": 3e-3, "bfloat16": 2e-2, "int8": 3e-2}  # of a row's relative error


class Subject(NamedTuple):
    """A backend under test."""

    backend: str
    device: str
    dtype: str

    def __str__(self):
        return "-".join(self)

    @property
    def tolerance(self):
        return TOLERANCES["int8" if self.backend == "llvm" and self.dtype != "float32" else self.dtype]

    def environment(self):
        return interpreted() if self[:2] == ("triton", "cpu") else contextlib.nullcontext()

    def create(self, settings):
        if self[:2] != ("triton", "cpu"):
            return create_backend(self.backend, settings)
        from qserve_kernels.triton import TritonBackend
        from qserve_kernels.triton.card import Card

        # Float16 takes an H100's tiles and splits. The others take the interpreter's, which are far quicker there.
        return TritonBackend(settings, Card("cpu", 90, 8) if self.dtype == "float16" else None)


REFERENCE = Subject("torch", "cpu", "float32")
NEEDS_GPU = pytest.mark.skipif(not (ON_GPU and HAS_TRITON), reason="there is no GPU")
NEEDS_INTERPRETER = pytest.mark.skipif(ON_GPU or not HAS_TRITON, reason="Triton is missing, or compiles for the GPU")
SUBJECTS = [
    pytest.param(Subject(backend, device, dtype), marks=marks, id=f"{backend}-{device}-{dtype}")
    for backend, device, dtypes, marks in [
        ("torch", "cpu", ["bfloat16"], ()),
        ("llvm", "cpu", ["float32", "float16"], ()),
        ("triton", "cpu", ["float32", "float16", "bfloat16"], NEEDS_INTERPRETER),
        ("triton", "cuda:0", ["float32", "float16", "bfloat16"], NEEDS_GPU),
        ("torch", "cuda:0", ["float16"], NEEDS_GPU),
    ]
    for dtype in dtypes
]

CODEBOOK = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
ENCODINGS = {
    "1bit-mid-g32": Encoding(1, 32),
    "2bit-zero-g64": Encoding(2, 64, "zero"),
    "3bit-mid-g16-float32": Encoding(3, 16, scale_dtype="float32"),
    "4bit-zero-g128": Encoding(4, 128, "zero"),
    "4bit-zero-g16-bfloat16": Encoding(4, 16, "zero", "bfloat16"),
    "5bit-min-g32": Encoding(5, 32, "min"),
    "6bit-zero-g48": Encoding(6, 48, "zero"),
    "7bit-min-g128": Encoding(7, 128, "min", "float32"),
    "8bit-mid-g32": Encoding(8, 32),
    "8bit-zero-g512": Encoding(8, 512, "zero"),
    "2bit-min-g16-blocks": Encoding(2, 16, "min", block=256, sub_bits=4),
    "4bit-min-g32-blocks": Encoding(4, 32, "min", block=256, sub_bits=6),
    "6bit-mid-g16-blocks": Encoding(6, 16, block=256),
    "3bit-min-g8-small-blocks": Encoding(3, 8, "min", block=64),
    "4bit-codebook-g32": Encoding(4, 32, codebook=CODEBOOK),
    "4bit-codebook-g32-blocks": Encoding(4, 32, block=256, sub_bits=6, codebook=CODEBOOK),
    "3bit-codebook-g16-blocks": Encoding(3, 16, block=256, codebook=(-43, -25, -8, 8, 25, 43)),
    "plain-float16": Plain("float16"),
    "plain-bfloat16": Plain("bfloat16"),
    "plain-float32": Plain("float32"),
}
FOUR_BIT = Encoding(4, 32, "zero")


def normal(rng, *shape):
    """Values that every activation dtype holds exactly."""
    return (np.round(rng.standard_normal(shape) * 32).clip(-255, 255) / 32).astype(np.float32)


def random_segment(rng, encoding, rows, columns, deviation):
    if isinstance(encoding, Plain):
        slab = Slab((rng.standard_normal((rows, columns)) * deviation).astype(encoding.dtype))
    else:
        levels, groups = len(encoding.codebook) or 2**encoding.bits, -(-columns // encoding.group)
        codes = rng.integers(levels, size=(rows, columns), dtype=np.uint8)
        spread = np.std(encoding.codebook or range(levels))
        scales = rng.uniform(0.5, 1.5, (rows, columns // encoding.block if encoding.block else groups))
        scales *= deviation / spread / (2 ** (encoding.sub_bits - 1) if encoding.block else 1)
        offsets = sub_scales = sub_offsets = None
        if encoding.offset == "zero":
            offsets = rng.integers(levels, size=scales.shape)
        elif encoding.offset == "min":
            offsets = (scales * rng.uniform(0.3, 0.7, scales.shape) * levels).astype(encoding.scale_dtype)
        if encoding.block:
            subs = rng.integers(2**encoding.sub_bits, size=(2, rows, groups))
            sub_scales, sub_offsets = (
                subs if encoding.offset == "min" else (subs[0] - 2 ** (encoding.sub_bits - 1), None)
            )
        slab = Slab(codes, scales.astype(encoding.scale_dtype), offsets, sub_scales, sub_offsets)
    return Segment(
        encoding, columns, lambda wanted: Slab(*(None if field is None else field[wanted] for field in slab))
    )


def random_weight(rng, rows, layout, permuted=False, padding=0):
    """`layout` lists each segment's encoding and columns, or is a number of 4-bit columns."""
    layout = [(FOUR_BIT, layout)] if isinstance(layout, int) else layout
    columns = sum(width for _, width in layout) - padding
    inputs = np.concatenate([np.arange(columns), np.full(padding, -1)])
    segments = [random_segment(rng, encoding, rows, width, columns**-0.5) for encoding, width in layout]
    return PackedWeight(rows, segments, rng.permutation(inputs) if permuted else inputs, columns)


def random_linear(rng, rows, layout, bias=False, **options):
    return Linear(random_weight(rng, rows, layout, **options), normal(rng, rows) if bias else None)


def random_mlp(rng, hidden, width, activation="silu", gated=True, encoding=FOUR_BIT, bias=False, permuted=False):
    gate, up = (random_linear(rng, width, [(encoding, hidden)], bias, permuted=permuted) for _ in range(2))
    return Mlp(gate if gated else None, up, random_linear(rng, hidden, [(encoding, width)], bias), activation)


def random_norm(rng, columns, centered=False):
    return Norm(1 + normal(rng, columns) / 4, 0.01, centered)


def rope(half, magnitude=1.0):
    return Rope(tuple(1000.0 ** (-index / half) for index in range(half)), magnitude)


def _head_norms(heads, kv_heads, dim, centered=False):
    rng = np.random.default_rng(0)
    return {"q_norm": random_norm(rng, heads * dim, centered), "k_norm": random_norm(rng, kv_heads * dim, centered)}


ATTENTIONS = {
    "1-to-1-dim32": Attention(3, 3, 32, 0.18, rope(16)),
    "2-to-1-dim64-window": Attention(4, 2, 64, 0.125, rope(32), window=4),
    "3-to-1-dim80-partial-rotary": Attention(3, 1, 80, 0.11, rope(10, 1.2)),
    "4-to-1-dim128-head-norms": Attention(8, 2, 128, 0.09, rope(64), **_head_norms(8, 2, 128)),
    "7-to-1-dim96-cap": Attention(7, 1, 96, 0.3, rope(48), cap=2.0),
    "16-to-1-dim32-no-rotary": Attention(16, 1, 32, 0.18, None, window=1000),
    "2-to-1-dim256-window-of-one": Attention(2, 1, 256, 0.06, rope(128), window=1),
    "2-to-1-dim256": Attention(2, 1, 256, 0.06, rope(128)),
    "projection-norms": Attention(3, 3, 48, 0.14, rope(24), norm_projection=True, **_head_norms(3, 3, 48)),
    "centered-norms": Attention(6, 3, 48, 0.14, rope(12), **_head_norms(6, 3, 48, True)),
}


def chunk(tokens, start=0, pages=None, outputs=None):
    pages = range(-(-(start + len(tokens)) // PAGE)) if pages is None else pages
    return Chunk(list(tokens), start, array("i", pages), len(tokens) if outputs is None else outputs)


@contextlib.contextmanager
def recorded(subject, record, kv_dtype=None, pages=32, context=1024):
    """A backend on which `record(backend)` has recorded a whole step."""
    with subject.environment():
        settings = Settings(subject.device, subject.dtype, kv_dtype or subject.dtype, pages, context, 512, 512, 2)
        with contextlib.closing(subject.create(settings)) as backend:
            record(backend)
            yield backend


def run_steps(backend, steps):
    """The logits of all steps, one under the other."""
    rows = []
    for step in steps:
        backend.run(step)
        rows += [backend.logits(row).copy() for row in range(sum(piece.outputs for piece in step))]
    return np.array(rows)


def run_op(subject, op, inputs, steps=None, **settings):
    """The rows that `op(backend, *values)` gives, where token `t` stands for row `t` of each input.

    By default there is one step of every token, and then one of the first token alone.
    """

    def record(backend):
        result = backend.outputs(op(backend, *(backend.embed(PackedWeight.from_values(x)) for x in inputs)))
        backend.finish(backend.call(HostCall(lambda x: x, _columns(op, inputs), True), result))

    with recorded(subject, record, **settings) as backend:
        return run_steps(backend, steps or [[chunk(range(len(inputs[0])))], [chunk([0])]])


def _columns(op, inputs):
    """The width of an op's result, which the reference's values know."""
    backend = REFERENCE.create(Settings("cpu", "float32", "float32", 1, PAGE, 1, 1, 1))
    return op(backend, *(backend.embed(PackedWeight.from_values(x)) for x in inputs)).columns


def assert_close(got, want, tolerance):
    """Every row is within `tolerance`, relative to its own size or the usual one."""
    assert got.shape == want.shape
    sizes = np.linalg.norm(want, axis=1)
    errors = np.linalg.norm(got - want, axis=1) / np.maximum(sizes, np.median(sizes))
    assert errors.max() <= tolerance, f"row {errors.argmax()} is off by {errors.max()}"


def assert_like_reference(subject, op, inputs, steps=None, tolerance=None, **settings):
    got, want = (run_op(who, op, inputs, steps, **settings) for who in (subject, REFERENCE))
    assert_close(got, want, tolerance or subject.tolerance)
