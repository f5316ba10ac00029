"""Checked access to a model's config, which is untrusted."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from qserve_core import Activation, CheckpointError

MAX_SIZE = 1 << 24
MAX_LIST = 4096
_ACTIVATIONS = {
    "silu": "silu", "swish": "silu", "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh", "gelu_fast": "gelu_tanh",
}  # fmt: skip


def _value(config: Mapping[str, Any], key: str, default: Any) -> Any:
    value = default if config.get(key) is None else config[key]
    if value is None:
        raise CheckpointError(f"the model's config has no {key}")
    return value


def _refuse(key: str, value: object, expected: str) -> CheckpointError:
    return CheckpointError(f"the model's config has {key} = {value!r:.60}; expected {expected}")


def size(config: Mapping[str, Any], key: str, default: int | None = None, limit: int = MAX_SIZE) -> int:
    value = _value(config, key, default)
    if type(value) not in (int, float) or not 1 <= value <= limit or value != int(value):
        raise _refuse(key, value, f"an integer from 1 to {limit}")
    return int(value)


def number(config: Mapping[str, Any], key: str, default: float | None = None) -> float:
    value = _value(config, key, default)
    if type(value) not in (int, float) or not 1e-38 < value < 1e38:
        raise _refuse(key, value, "a positive number")
    return float(value)


def optional_number(config: Mapping[str, Any], key: str) -> float | None:
    return number(config, key) if config.get(key) else None


def listed(config: Mapping[str, Any], key: str, length: int | None = None) -> list[Any]:
    """A list, which is empty if the key is absent and no length is asked for."""
    value = _value(config, key, [] if length is None else None)
    if not isinstance(value, list | tuple) or length not in (None, len(value)):
        raise _refuse(key, value, "a list" if length is None else f"a list of {length}")
    if len(value) > MAX_LIST:
        raise _refuse(key, len(value), f"at most {MAX_LIST} items")
    return list(value)


def section(config: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    value = _value(config, key, {})
    if not isinstance(value, Mapping):
        raise _refuse(key, value, "an object")
    return value


def choice(config: Mapping[str, Any], key: str, options: Mapping[str, Any], default: str | None = None) -> Any:
    value = _value(config, key, default)
    if not isinstance(value, str) or value not in options:
        raise _refuse(key, value, f"one of {', '.join(options)}")
    return options[value]


def activation(config: Mapping[str, Any], key: str, default: str) -> Activation:
    name: Activation = choice(config, key, _ACTIVATIONS, default)
    return name


def require_neutral(config: Mapping[str, Any], neutral: Mapping[str, Any]) -> None:
    """Refuse settings that qserve does not implement, unless they have the value that changes nothing."""
    for key, harmless in neutral.items():
        value = config.get(key)
        if value is not None and value != harmless and (value or harmless):
            raise CheckpointError(
                f"the model's config has {key} = {value!r:.60}, which changes the forward pass in a way that "
                "qserve does not implement"
            )
