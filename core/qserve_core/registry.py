"""Finding the plugins, and the one that reads a checkpoint."""

from __future__ import annotations

import functools
import itertools
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import pluggy

from . import hooks
from .checkpoint import Checkpoint
from .dtypes import DtypePolicy
from .errors import CheckpointError, PluginError, QServeError
from .folder import open_folder
from .hooks import CONTRACT, Claim, Format
from .loader import WeightLoader
from .spec import Architecture

log = logging.getLogger("qserve")


class Plugin:
    """One format. Each has a plugin manager of its own, so that one's failure stays its own."""

    def __init__(self, name: str, implementation: object, version: str = "") -> None:
        self.name, self.implementation, self.version = name, implementation, version
        self._manager = pluggy.PluginManager("qserve")
        self._manager.add_hookspecs(hooks)
        self._manager.register(implementation, name)
        self.format: Format = self.call("qserve_format")
        if not isinstance(self.format, Format):
            raise PluginError("qserve_format must return a Format")
        if self.format.contract != CONTRACT:
            raise PluginError(
                f"it was written for version {self.format.contract} of the plugin contract, and this qserve has "
                f"version {CONTRACT}; upgrade {'qserve' if self.format.contract > CONTRACT else 'the plugin'}"
            )
        self._manager.check_pending()  # a misspelt hook would otherwise be ignored
        for hook in ("qserve_claim", "qserve_loader"):
            if not getattr(self._manager.hook, hook).get_hookimpls():
                raise PluginError(f"it does not implement {hook}")

    def call(self, hook: str, **arguments: object) -> Any:
        """A hook's result, or `None` if the plugin does not implement it."""
        return next(iter(getattr(self._manager.hook, hook)(**arguments)), None)

    def loader(self, checkpoint: Checkpoint) -> WeightLoader:
        loader = self.call("qserve_loader", checkpoint=checkpoint)
        if not isinstance(loader, WeightLoader):
            raise PluginError(f"plugin {self.name}: qserve_loader must return a WeightLoader")
        return loader

    def dtype_policy(self, device: str) -> DtypePolicy:
        return self.call("qserve_dtype_policy", device=device) or DtypePolicy()


@dataclass(frozen=True)
class Detection:
    plugin: Plugin
    reason: str


class Registry:
    """Plugins by name. `failures` holds the reason for each that could not be loaded."""

    def __init__(self) -> None:
        self.plugins: dict[str, Plugin] = {}
        self.failures: dict[str, str] = {}

    def register(self, name: str, implementation: object, version: str = "") -> None:
        """Add a plugin, which is a module or an object with hook implementations."""
        if name in self.plugins:
            raise PluginError(f"two plugins are named {name}; uninstall one of them")
        self.plugins[name] = Plugin(name, implementation, version)

    def load_installed(self) -> None:
        entries = sorted(metadata.entry_points(group="qserve"), key=lambda entry: entry.name)
        for first, second in itertools.pairwise(entries):
            if first.name == second.name:
                raise PluginError(f"two plugins are named {first.name} ({first.value}, {second.value}); uninstall one")
        for entry in entries:
            try:
                self.register(entry.name, entry.load(), entry.dist.version if entry.dist else "")
            except (Exception, SystemExit) as error:  # one broken plugin must not stop the others
                self._report(entry.name, error)

    def plugin(self, name: str) -> Plugin:
        if name in self.plugins:
            return self.plugins[name]
        if name in self.failures:
            raise PluginError(f"plugin {name} failed to load: {self.failures[name]}")
        raise QServeError(f"no plugin is named {name}; installed: {', '.join(self.plugins)}")

    def open(self, path: Path) -> Checkpoint:
        """Read the headers of a file or folder. A folder of Hugging Face weights wins over other files in it."""
        try:
            path.stat()
            if (path / "config.json").is_file() and any(path.glob("*.safetensors")):
                return open_folder(path)
            opened: list[Checkpoint] = list(self._ask_all("qserve_open", Checkpoint, path=path).values())
            return opened[0] if opened else open_folder(path)
        except OSError as error:
            raise CheckpointError(f"{error.filename or path}: {error.strerror}") from None

    def claims(self, checkpoint: Checkpoint) -> dict[str, Claim]:
        """The claims that stand, by plugin name."""
        claims: dict[str, Claim] = self._ask_all("qserve_claim", Claim, checkpoint=checkpoint)
        return {name: claim for name, claim in claims.items() if not claim.fallback} or claims

    def detect(self, checkpoint: Checkpoint, quant: str | None = None) -> Detection:
        """The plugin that claims a checkpoint. `quant` confirms it, or picks one of several."""
        wanted = self.plugin(quant.lower()).name if quant else None
        claims = self.claims(checkpoint)
        if not claims:
            raise CheckpointError(f"{checkpoint.path}: no installed plugin reads it: {self._describe(checkpoint)}")
        found = " and ".join(f"{name} ({claim.reason})" for name, claim in claims.items())
        if wanted and wanted not in claims:
            raise CheckpointError(f"{checkpoint.path}: --quant {quant} was given, but the checkpoint is {found}")
        if not wanted and len(claims) > 1:
            raise CheckpointError(f"{checkpoint.path}: claimed by {found}; choose with --quant")
        name = wanted or next(iter(claims))
        return Detection(self.plugins[name], claims[name].reason)

    def architectures(self) -> list[Architecture]:
        return [row for rows in self._ask_all("qserve_architectures", Sequence).values() for row in rows]

    def _ask_all(self, hook: str, kind: type, **arguments: object) -> dict[str, Any]:
        answers = {}
        for name, plugin in self.plugins.items():
            try:
                answer = plugin.call(hook, **arguments)
                if not isinstance(answer, kind | None):
                    raise TypeError(f"it must return a {kind.__name__} or None")
                answers[name] = answer
            except QServeError:
                raise
            except Exception as error:  # as in load_installed
                self._report(name, error, f"{hook}: ")
        return {name: answer for name, answer in answers.items() if answer is not None}

    def _report(self, name: str, error: BaseException, place: str = "") -> None:
        kind = "" if isinstance(error, QServeError) else f"{type(error).__name__}: "
        self.failures[name] = f"{place}{kind}{error}"
        log.warning("plugin %s is broken: %s", name, self.failures[name])

    def _describe(self, checkpoint: Checkpoint) -> str:
        settings = checkpoint.config.get("quantization_config")
        stated = settings if isinstance(settings, dict) else {}
        odd = (t for t in checkpoint.tensors.values() if not t.name.endswith((".weight", ".bias")))
        example = next(odd, None) or next(iter(checkpoint.tensors.values()), None)
        facts = [f"it holds tensors such as {example.name} ({example.dtype})" if example else "it holds no tensors"]
        facts += [f"its {key} is {stated[key]!s:.60}" for key in ("quant_method", "version") if stated.get(key)]
        return "; ".join(facts + [f"plugin {name} is broken ({why})" for name, why in self.failures.items()])


@functools.cache
def installed_plugins() -> Registry:
    """The registry that qserve loads models with."""
    registry = Registry()
    registry.load_installed()
    return registry
