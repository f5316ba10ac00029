"""Weights with no packed form give what their packed twins give, on every backend."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from kernel_cases import (
    REFERENCE,
    SUBJECTS,
    assert_close,
    chunk,
    random_linear,
    random_mlp,
    random_weight,
    recorded,
    run_op,
    run_steps,
)
from qserve_core import Kernel, LinearMethod, Plain, PluginError, Target
from qserve_kernels import host
from qserve_kernels.ops import HostCall, Linear, Mlp, Routing

TARGET = Target("torch", "cpu", "float32")


class OnlyDequantizes(LinearMethod):
    def __init__(self, weight):
        super().__init__(weight.rows, weight.columns)
        self.dequantize = weight.dequantize


class OwnKernel(LinearMethod):
    def __init__(self, weight):
        super().__init__(weight.rows, weight.columns)
        self.values = torch.from_numpy(weight.dequantize(np.arange(weight.rows)))

    def kernel(self, target):
        values = self.values.to(target.device, getattr(torch, target.dtype))
        return Kernel(lambda x: x @ values.T, capturable=True)


def hidden(part, method):
    return replace(part, weight=method(part.weight))


def hidden_mlp(mlp, method):
    return Mlp(*(hidden(part, method) for part in (mlp.gate, mlp.up, mlp.down)), mlp.activation)


def target(ops):
    return Target(ops.name, ops.settings.device, ops.host_dtype)


@pytest.mark.parametrize("method", [OnlyDequantizes, OwnKernel])
@pytest.mark.parametrize("subject", SUBJECTS)
def test_a_step_of_host_calls(subject, method):
    rng, routing = np.random.default_rng(0), Routing(2, "softmax")
    table, parts = random_weight(rng, 12, 32), [random_linear(rng, 20, 32, bias=True), random_linear(rng, 12, 32)]
    mlp, *experts = (random_mlp(rng, 32, 32, bias=True) for _ in range(4))
    routes = random_weight(rng, 12, [(Plain("bfloat16"), 3)])

    def packed(ops):
        x = ops.experts(ops.embed(table, 0.5), ops.embed(routes), experts, routing)
        ops.finish(ops.linear(ops.mlp(ops.outputs(x), mlp), parts), 9.0)

    def hosted(ops):
        x = ops.embed(host.lookup(OnlyDequantizes(table), target(ops)), 0.5)
        mixture = host.experts([hidden_mlp(expert, method) for expert in experts], routing, target(ops))
        x = ops.outputs(ops.call(mixture, x, ops.embed(routes)))
        x = ops.call(host.mlp(hidden_mlp(mlp, method), target(ops)), x)
        ops.finish(ops.call(host.linear([hidden(part, method) for part in parts], target(ops)), x), 9.0)

    steps = [[chunk(range(12))], [chunk([1, 2], outputs=0)], [chunk([5])], [chunk([6])]]
    with recorded(subject, hosted) as backend, recorded(REFERENCE, packed) as reference:
        assert_close(run_steps(backend, steps), run_steps(reference, steps), subject.tolerance)


def test_only_a_call_of_capturable_kernels_alone_is_capturable():
    part = random_linear(np.random.default_rng(0), 4, 32)
    own, slow = hidden(part, OwnKernel), hidden(part, OnlyDequantizes)
    assert host.linear([own, own], TARGET).capturable
    assert not host.linear([slow, own], TARGET).capturable
    assert not host.experts([Mlp(None, own, own, "silu")], Routing(1, "softmax"), TARGET).capturable


def test_a_large_weight_is_dequantized_in_slabs():
    asked = []

    class Ones(LinearMethod):
        def dequantize(self, rows):
            asked.append(len(rows))
            return np.ones((len(rows), self.columns), np.float32)

    result = host.linear([Linear(Ones(3000, 2048))], TARGET).function(torch.ones(1, 2048))
    assert result.tolist() == [[2048] * 3000]
    assert sum(asked) == 3000 and max(asked) <= 1024


@pytest.mark.parametrize("subject", SUBJECTS)
def test_a_result_of_the_wrong_shape_is_refused(subject):
    with pytest.raises(PluginError, match="shape"):
        run_op(subject, lambda ops, x: ops.call(HostCall(lambda x: x[:, 1:], 32), x), [np.ones((2, 32), np.float32)])
