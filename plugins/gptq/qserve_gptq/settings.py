"""What the tensors cannot tell, merged from every file that may hold it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

from qserve_core import Checkpoint, CheckpointError, StoredTensor, read_json

from .zeros import Convention

_FILES = ("quantize_config.json", "quant_config.json", "quantization_config.json")
_METHODS = ("gptq", "auto-round", "auto_round", "intel/auto-round")
_LAYOUTS = ("gptq", "gptq_v2", "gptq_p")
_TGI_TENSORS = {"gptq_bits": "bits", "gptq_groupsize": "group_size", "gptq_sym": "sym"}


class Settings:
    """Each attribute maps a value to the place that states it, so that a conflict can name both sides."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._path = checkpoint.path
        sources = {name: read_json(checkpoint.path / name) for name in _FILES}
        sources["config.json"] = _section(checkpoint.config, "quantization_config")
        sources["the gptq_* tensors"] = {
            key: checkpoint.take(name).read().item()
            for name, key in _TGI_TENSORS.items()
            if name in checkpoint.tensors and checkpoint.tensors[name].shape in ((), (1,))
        }
        self._scopes = [(name, scope) for name, source in sources.items() for scope in _scopes(source)]
        self.methods = self._stated("quant_method", "method")
        self.layouts = self._stated("checkpoint_format", "format")
        if "true" in (marlin := self._stated("is_marlin_format")):
            self.layouts["marlin"] = marlin["true"]
        # Per-module rules are patterns from an untrusted file, and are never run. Shapes tell which value applies.
        sizes = self._stated("group_size", "q_group_size")
        self._group_sizes = {int(size): place for size, place in sizes.items() if re.fullmatch(r"[1-9]\d{0,8}", size)}
        self.symmetric = self._stated("sym").keys() == {"true"}
        self.act_order = "true" in self._stated("desc_act") and "true" not in self._stated("static_groups")
        writers = re.search(r"gptqmodel:(\d{1,9})", " ".join(self._stated("quantizer")))
        self._gptqmodel = int(writers[1]) if writers else None

    def _stated(self, *keys: str) -> dict[str, str]:
        values = ((scope.get(key), name) for name, scope in self._scopes for key in keys)
        return {str(value).lower(): name for value, name in values if value is not None}

    def require_readable(self) -> None:
        """Refuse the layouts that share GPTQ's settings but not its meaning."""
        for key, stated, known in (("layout", self.layouts, _LAYOUTS), ("quant_method", self.methods, _METHODS)):
            for value in stated.keys() - known:
                raise CheckpointError(
                    f"{self._path}: {stated[value]} gives the {key} {value!r:.60}, which qserve does not read; "
                    "use a plain GPTQ version of the model"
                )
        for key in ("rotation", "adapter"):
            for name, scope in self._scopes:
                if scope.get(key):
                    raise CheckpointError(
                        f"{self._path}: {name} sets {key} = {scope[key]!r:.60}, which changes the forward pass "
                        "in a way that qserve does not implement"
                    )

    def convention(self, zeros: StoredTensor, width: int) -> Convention:
        """How the writer stored zero points that vary."""
        if "gptq" in self.layouts and len(self.layouts) > 1:
            sides = " and ".join(f"{place} says {layout}" for layout, place in self.layouts.items())
            raise zeros.error(f"cannot be read, because {sides}")
        if self.layouts.keys() - {"gptq"}:
            return "exact"
        if self.methods.keys() - {"gptq"} and "auto_round:auto_gptq" not in self._stated("packing_format", "backend"):
            raise zeros.error("holds AutoRound's asymmetric zero points, which are read only in its auto_gptq packing")
        return "field" if self._gptqmodel is None or (width == 3 and self._gptqmodel >= 7) else "word"

    def group_size(self, scales: StoredTensor, columns: int) -> int:
        """The group size of a module that has no `g_idx`."""
        groups = scales.shape[0]
        stated = {size: place for size, place in self._group_sizes.items() if -(-columns // size) == groups}
        if len(stated) > 1:
            sides = " and ".join(f"{place} says {size}" for size, place in stated.items())
            raise scales.error(f"has no g_idx and fits several group sizes: {sides}")
        usual = (columns // groups if columns % groups == 0 else 0, *(2**power for power in range(4, 13)))
        fitting = set(stated) or {size for size in usual if size and -(-columns // size) == groups}
        if len(fitting) != 1:
            raise scales.error(
                f"has {groups} groups for {columns} inputs, and neither g_idx nor a group_size tells where they end"
            )
        return fitting.pop()


def _section(settings: Mapping[str, Any], key: str) -> dict[str, Any]:
    value = settings.get(key)
    return {name.lower(): item for name, item in value.items()} if isinstance(value, dict) else {}


def _scopes(source: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """The settings of the whole model, and then each set of overrides."""
    source = {key.lower(): value for key, value in source.items()}
    yield source
    yield {key: value for key, value in _section(source, "meta").items() if key in ("quantizer", "static_groups")}
    for rules in (_section(source, "dynamic"), _section(source, "extra_config")):
        yield from (_section(rules, rule) for rule in rules)
