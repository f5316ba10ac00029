"""What the triton backend launches and stores, and that the interpreter's watch sees faults."""

import numpy as np
import pytest
import torch

from kernel_cases import (
    ENCODINGS,
    NEEDS_INTERPRETER,
    Subject,
    chunk,
    random_linear,
    random_mlp,
    random_norm,
    random_weight,
    recorded,
    rope,
)
from qserve_kernels.columns import regular, stored_bytes
from qserve_kernels.ops import Attention
from triton_interpreter import interpreted, tensors_in

pytestmark = NEEDS_INTERPRETER


@pytest.fixture
def kernels():
    with interpreted():
        from qserve_kernels import triton

        yield triton


def test_a_llama_layer_takes_six_launches_for_one_token(kernels, monkeypatch):
    rng, launched = np.random.default_rng(0), []

    def record(ops):
        x, norm = ops.embed(random_weight(rng, 4, 64)), random_norm(rng, 64)
        qkv = ops.linear(x, [random_linear(rng, rows, 64, bias=True) for rows in (64, 32, 32)], norm)
        ops.linear(ops.attention(qkv, Attention(2, 1, 32, 1.0, rope(16))), [random_linear(rng, 64, 64)], into=x)
        ops.finish(ops.mlp(x, random_mlp(rng, 64, 96), norm, x))

    def note(card, kernel, grid, *arguments, **options):
        launched.append(kernel.__name__.removesuffix("_kernel"))

    with recorded(Subject("triton", "cpu", "float16"), record) as backend, monkeypatch.context() as patch:
        patch.setattr(kernels.card.Card, "launch", note)
        backend.run([chunk([0], 100)])
    assert launched == ["expand", "gemv", "store", "attention", "gemv", "gemv", "gemv"]


@pytest.mark.parametrize("name", ENCODINGS)
def test_weights_stay_packed(kernels, name):
    weight = regular(random_weight(np.random.default_rng(0), 128, [(ENCODINGS[name], 1536)]))
    matrix = kernels.layout.Matrix([[weight]], False, "cpu", 1)
    assert sum(tensor.nbytes for tensor in tensors_in(matrix.strips)) <= 1.03 * stored_bytes(weight)


def test_a_queue_holds_the_rows_of_its_member_in_order(kernels):
    chosen = torch.from_numpy(np.random.default_rng(0).integers(-1, 2, 2500, np.int32))
    queues = torch.zeros(2, 2501, dtype=torch.int32)
    kernels.card.Card.find("cpu").launch(kernels.experts.queue_kernel, (2,), chosen, 2500, queues, 2501)
    for member, (count, *rows) in enumerate(queues.tolist()):
        assert rows[:count] == np.flatnonzero(chosen == member).tolist()


def test_the_watch_sees_a_read_past_the_end(kernels):
    chosen, queues = torch.zeros(9, dtype=torch.int32), torch.zeros(16, dtype=torch.int32)
    with pytest.raises(Exception, match="out of bounds"):
        kernels.card.Card.find("cpu").launch(kernels.experts.queue_kernel, (1,), chosen[:8], 9, queues, 16)
