"""The torch backend itself, against NumPy in float64 and torch's own functions."""

import math
import weakref

import numpy as np
import pytest
import torch
from torch.nn import functional

from kernel_cases import (
    ATTENTIONS,
    ENCODINGS,
    FOUR_BIT,
    REFERENCE,
    assert_close,
    chunk,
    normal,
    random_linear,
    random_mlp,
    random_norm,
    random_weight,
    run_op,
)
from qserve_kernels.columns import stored_bytes
from qserve_kernels.ops import Attention, HostCall, Routing
from qserve_kernels.runner import PAGE, Settings
from qserve_kernels.torch.attention import PagedAttention
from qserve_kernels.torch.weights import StoredWeight

ACTIVATIONS = {
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
}


def assert_gives(op, inputs, want):
    assert_close(run_op(REFERENCE, op, inputs, [[chunk(range(len(want)))]]), want, 1e-5)


def project(x, part):
    values = part.weight.dequantize(np.arange(part.weight.rows)).astype(np.float64)
    return x @ values.T + (0 if part.bias is None else part.bias)


def feed_forward(x, mlp):
    activate, up = ACTIVATIONS[mlp.activation], project(x, mlp.up)
    return project(activate(project(x, mlp.gate)) * up if mlp.gate else activate(up), mlp.down)


def normalize(x, norm, span=None):
    if norm is None:
        return x
    runs = torch.tensor(x, dtype=torch.float64).view(len(x), -1, span or x.shape[1])
    function = functional.layer_norm if norm.centered else functional.rms_norm
    return function(runs, runs.shape[2:], eps=norm.epsilon).flatten(1).numpy() * norm.weight


@pytest.mark.parametrize("name", ENCODINGS)
def test_linear_and_embed(name):
    rng = np.random.default_rng(0)
    part = random_linear(rng, 21, [(ENCODINGS[name], 512), (FOUR_BIT, 40)], bias=True, permuted=True, padding=7)
    x, base, norm = normal(rng, 5, 545), normal(rng, 5, 21), random_norm(rng, 545, "mid" in name)
    want = base + 0.5 * project(normalize(x, norm), part)
    assert_gives(lambda ops, x, base: ops.linear(x, [part], norm, base, 0.5), [x, base], want)
    assert_gives(lambda ops: ops.embed(part.weight, 2.0), [], 2 * part.weight.dequantize(np.arange(21)))


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_mlp(activation, gated):
    rng = np.random.default_rng(0)
    mlp, x = random_mlp(rng, 32, 40, activation, gated, bias=True), normal(rng, 4, 32)
    assert_gives(lambda ops, x: ops.mlp(x, mlp, into=x), [x], x + feed_forward(x, mlp))


@pytest.mark.parametrize("scores", ["softmax", "renormalized", "sigmoid"])
def test_experts(scores):
    rng = np.random.default_rng(0)
    experts, x, logits = [random_mlp(rng, 32, 32) for _ in range(5)], normal(rng, 6, 32), normal(rng, 6, 5).round()
    want = []
    for row, own in zip(x, np.exp(logits.astype(np.float64))):
        chosen = sorted(range(5), key=lambda expert: -own[expert])[:2]
        weights = own / {"softmax": own.sum(), "renormalized": own[chosen].sum(), "sigmoid": 1 + own}[scores]
        want.append(sum(weights[expert] * feed_forward(row, experts[expert]) for expert in chosen))
    assert_gives(
        lambda ops, x, logits: ops.experts(x, logits, experts, Routing(2, scores)), [x, logits], np.array(want)
    )


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention(name):
    attention, tokens = ATTENTIONS[name], 40
    heads, kv_heads, dim = attention.heads, attention.kv_heads, attention.head_dim
    qkv = normal(np.random.default_rng(0), tokens, (heads + 2 * kv_heads) * dim)
    q, k, v = np.split(qkv.astype(np.float64), [heads * dim, (heads + kv_heads) * dim], 1)
    span = None if attention.norm_projection else dim
    q, k, v = (
        x.reshape(tokens, -1, dim)
        for x in (normalize(q, attention.q_norm, span), normalize(k, attention.k_norm, span), v)
    )
    if attention.rope:
        half = len(attention.rope.frequencies)
        turn = attention.rope.magnitude * np.exp(1j * np.outer(range(tokens), attention.rope.frequencies))[:, None]
        for x in (q, k):
            turned = (x[..., :half] + 1j * x[..., half : 2 * half]) * turn
            x[..., : 2 * half] = np.concatenate([turned.real, turned.imag], 2)
    want = np.empty((tokens, heads, dim))
    for token, head in np.ndindex(tokens, heads):
        seen = slice(max(0, token + 1 - (attention.window or tokens)), token + 1), head * kv_heads // heads
        scores = k[seen] @ q[token, head] * attention.scale
        weights = np.exp(attention.cap * np.tanh(scores / attention.cap) if attention.cap else scores)
        want[token, head] = weights @ v[seen] / weights.sum()
    assert_gives(lambda ops, qkv: ops.attention(qkv, attention), [qkv], want.reshape(tokens, -1))


@pytest.mark.parametrize("name", ENCODINGS)
def test_weights_stay_packed(name):
    weight = random_weight(np.random.default_rng(0), 16, [(ENCODINGS[name], 1536)])
    held = sum(field.nbytes for part in StoredWeight(weight, "cpu")._segments for field in part._fields.values())
    assert held <= 1.2 * stored_bytes(weight)


def test_an_8_bit_cache_takes_a_byte_for_each_value():
    settings = Settings("cpu", "float32", "fp8_e4m3", 3, 96, 1, 1, 1)
    assert PagedAttention(Attention(4, 2, 16, 1.0, None), settings)._cache.nbytes == 3 * PAGE * 2 * 2 * 16


def test_a_replay_frees_each_value_after_its_last_use():
    earlier, alive = [], []

    def note(x):
        alive.append(sum(value() is not None for value in earlier))
        earlier.append(weakref.ref(x))
        return x + 1

    def op(ops, x):
        for _ in range(4):
            x = ops.call(HostCall(note, 32), x)
        return x

    assert_gives(op, [np.zeros((1, 32), np.float32)], np.full((1, 32), 4))
    assert alive == [0, 0, 0, 0]
