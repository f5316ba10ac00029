"""Building a transformers model whose matrices are our `LinearMethod`s.

Transformers loads the plain tensors, since it knows how each family renames them. In the place of each of ours it
gets a stand-in of the right shape that takes no memory, and the module is rewired afterwards.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion
from transformers.pytorch_utils import Conv1D

from qserve_core import FLOAT_NAMES, Checkpoint, CheckpointError, LinearMethod, Target, WeightLoader
from qserve_kernels import host
from qserve_kernels.ops import Linear
from qserve_kernels.torch.arithmetic import Layer, to_tensor, torch_dtype
from qserve_kernels.torch.weights import StoredWeight

_STACKED_EXPERTS = ({"gate_up_proj": 3, "down_proj": 3}, {"up_proj": 3, "down_proj": 3})  # dimensions by parameter
_OWN_KERNELS = {"attn_implementation": "eager", "experts_implementation": "eager"}  # the others skip some soft caps


def build_model(model_class: Any, config: Any, loader: WeightLoader, target: Target) -> Any:
    dtype, checkpoint = torch_dtype(target.dtype), loader.checkpoint
    with torch.device("meta"):
        skeleton = model_class._from_config(copy.deepcopy(config), **_OWN_KERNELS)
    weights, stored = skeleton.num_parameters(), sum(tensor.nbytes for tensor in checkpoint.tensors.values())
    if weights > 8 * stored:  # transformers would fill what is missing with random numbers before saying so
        raise CheckpointError(f"{checkpoint.path}: tensors are missing: {stored} bytes cannot hold {weights} weights")
    rewiring = _Rewiring(skeleton, loader, target)
    state = {name: torch.zeros((), dtype=dtype).expand(shape) for name, shape in rewiring.stand_ins.items()}
    for tensor in checkpoint.untaken():
        values = to_tensor(checkpoint.take(tensor.name).read(), "cpu")
        state[tensor.name] = values.to(dtype) if tensor.dtype in FLOAT_NAMES and values.ndim == 2 else values
    model, report = model_class.from_pretrained(
        None, config=config, state_dict=state, dtype=dtype, use_kernels=False, output_loading_info=True,
        ignore_mismatched_sizes=True, **_OWN_KERNELS,
    )  # fmt: skip
    _require_exact(checkpoint, model_class.__name__, report)
    for name, rewire in rewiring.steps.items():
        rewire(model.get_submodule(name))
    return model.to(target.device).requires_grad_(False)


def _require_exact(checkpoint: Checkpoint, name: str, report: Any) -> None:
    problems = [
        *(
            f"{key} has shape {list(got)}, expected {list(want)}"
            for key, got, want in sorted(report["mismatched_keys"])
        ),
        *(f"{key} is missing" for key in sorted(report["missing_keys"])),
        *(
            f"{key} is not part of {name}; the model would be wrong without it"
            for key in sorted(report["unexpected_keys"])
        ),
    ]
    if problems:
        raise CheckpointError(f"{checkpoint.path}: tensor {problems[0]}")


class _Rewiring:
    """Takes from the loader the matrices that stay packed, and plans how each module gets its own."""

    def __init__(self, skeleton: Any, loader: WeightLoader, target: Target) -> None:
        self._skeleton, self._loader, self._target = skeleton, loader, target
        self.stand_ins: dict[str, torch.Size] = {}
        self.steps: dict[str, Callable[[Any], None]] = {}
        for name, module in skeleton.named_modules():
            shapes = {key: parameter.ndim for key, parameter in module.named_parameters(recurse=False)}
            if shapes.get("weight") == 2:
                self._plan_matrix(name, module)
            elif shapes in _STACKED_EXPERTS and hasattr(module, "_apply_gate"):
                self._plan_experts(name, module)

    def _stored_modules(self, name: str, parameter: Tensor) -> dict[str, torch.Size]:
        """The modules as which `save_pretrained` would write a parameter, with their shapes."""
        saved = revert_weight_conversion(self._skeleton, {name: parameter})
        return {key.removesuffix(".weight"): tensor.shape for key, tensor in saved.items()}

    def _plan_matrix(self, name: str, module: Any) -> None:
        loader, transposed = self._loader, isinstance(module, Conv1D)
        rows, columns = module.weight.shape[:: -1 if transposed else 1]
        stored = name
        if not loader.has(name):
            saved = self._stored_modules(f"{name}.weight", module.weight)
            stored = next(iter(saved)) if [*saved.values()] == [module.weight.shape] else name
        plain = loader.checkpoint.tensors.get(f"{stored}.weight")
        halves = [stored.removesuffix("gate_up_proj") + half for half in ("gate_proj", "up_proj")]
        # Torch multiplies by a plain matrix of the right dtype best. One of another dtype is not widened in memory.
        # A plain head is left to transformers, which may have to tie the embedding to it.
        narrow = plain and plain.dtype != self._target.dtype and type(module) is nn.Linear
        if not loader.has(stored) and all(map(loader.has, halves)):
            parts = [loader.linear(half, rows // 2, columns) for half in halves]
            for half in halves:
                self._drop_zero_bias(half, rows // 2)
        elif narrow and module is not self._skeleton.get_output_embeddings():
            parts = [loader.linear(stored, rows, columns)]
        elif method := loader.quantized(stored, rows, columns):
            parts = [method]
        else:
            return
        if getattr(module, "bias", None) is None:
            self._drop_zero_bias(stored, rows)
        self.stand_ins[f"{name}.weight"] = module.weight.shape
        self.steps[name] = lambda module: _rewire_matrix(module, parts, transposed, self._target)

    def _plan_experts(self, name: str, module: Any) -> None:
        parameters = {f"{name}.{key}": getattr(module, key) for key in _expert_parameters(module)}
        saved = {key: shape for item in parameters.items() for key, shape in self._stored_modules(*item).items()}
        count = len(module.down_proj)
        if not any(self._loader.has(key) and f"{key}.weight" not in self._loader.checkpoint.tensors for key in saved):
            return
        experts: list[list[LinearMethod]] = [[] for _ in range(count)]
        for key, (rows, columns) in saved.items():  # each expert's gate comes before its up, and its down last
            experts[int(key.split(".")[-2])].append(self._loader.linear(key, rows, columns))
            self._drop_zero_bias(key, rows)
        self.stand_ins |= {key: parameter.shape for key, parameter in parameters.items()}
        self.steps[name] = lambda module: _rewire_experts(module, experts, self._target)

    def _drop_zero_bias(self, module: str, size: int) -> None:
        if self._loader.bias(module, size) is not None:
            raise self._loader.checkpoint.tensors[f"{module}.bias"].error("is not part of this architecture")


def _multiplier(parts: list[LinearMethod], target: Target) -> Layer:
    """The outputs of all parts side by side, for an input of any number of dimensions."""

    def single(method: LinearMethod) -> Layer:
        packed = None if method.kernel(target) else method.packed()
        return (
            StoredWeight(packed, target.device).multiply if packed else host.linear([Linear(method)], target).function
        )

    layers, rows = [single(part) for part in parts], sum(part.rows for part in parts)

    def multiply(x: Tensor) -> Tensor:
        out = torch.cat([layer(x.reshape(-1, x.shape[-1])) for layer in layers], 1)
        return out.reshape(*x.shape[:-1], rows).to(x.dtype)

    return multiply


def _rewire_matrix(module: Any, parts: list[LinearMethod], transposed: bool, target: Target) -> None:
    def weight(module: nn.Module) -> Tensor:
        """For code that reads the weight itself, as routers do: it exists unpacked only while it is used."""
        rows = np.vstack([part.dequantize(np.arange(part.rows)) for part in parts])
        values = to_tensor(rows, target.device).to(torch_dtype(target.dtype))
        return values.T if transposed else values

    members: dict[str, Any] = {"weight": property(weight)}
    if type(module).forward in (nn.Linear.forward, Conv1D.forward):
        multiply = _multiplier(parts, target)
        members["forward"] = lambda self, x: multiply(x) if self.bias is None else multiply(x) + self.bias
    del module.weight
    module.__class__ = type(type(module).__name__, (type(module),), members)


def _expert_parameters(module: nn.Module) -> tuple[str, str]:
    return "gate_up_proj" if hasattr(module, "gate_up_proj") else "up_proj", "down_proj"


def _rewire_experts(module: Any, experts: list[list[LinearMethod]], target: Target) -> None:
    multipliers = [(_multiplier(expert[:-1], target), _multiplier(expert[-1:], target)) for expert in experts]
    activate = module._apply_gate if hasattr(module, "gate_up_proj") else module.act_fn

    def forward(hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        out = torch.zeros_like(hidden_states)
        for expert in sorted(set(top_k_index.flatten().tolist())):
            (gate_up, down), (tokens, ranks) = multipliers[expert], torch.where(top_k_index == expert)
            y = down(activate(gate_up(hidden_states[tokens]))) * top_k_weights[tokens, ranks, None]
            out.index_add_(0, tokens, y.to(out.dtype))
        return out

    for parameter in _expert_parameters(module):
        delattr(module, parameter)
    module.forward = forward
