"""Random checkpoints of well-known shapes, from the plugins' writers."""

from __future__ import annotations

import fnmatch
import itertools
import json
import tempfile
import zlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from qserve_core import QServeError, installed_plugins


def _llama(
    layers: int, hidden: int, mlp: int, heads: int, kv_heads: int, vocabulary: int, tied: bool
) -> dict[str, Any]:
    return {
        "num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": mlp, "num_attention_heads": heads,
        "num_key_value_heads": kv_heads, "vocab_size": vocabulary, "tie_word_embeddings": tied,
        "max_position_embeddings": 16384, "rope_theta": 500000.0, "rms_norm_eps": 1e-5,
    }  # fmt: skip


SHAPES = {
    "tiny": _llama(2, 256, 512, 4, 2, 512, tied=False),
    "135m": _llama(30, 576, 1536, 9, 3, 49152, tied=True),  # SmolLM2-135M
    "1b": _llama(16, 2048, 8192, 32, 8, 128256, tied=True),  # Llama-3.2-1B
    "1.5b": _llama(28, 1536, 8960, 12, 2, 151936, tied=True),  # Qwen2.5-1.5B
    "8b": _llama(32, 4096, 14336, 32, 8, 128256, tied=False),  # Llama-3-8B
    "moe": _llama(12, 1024, 2048, 16, 4, 49152, tied=True) | {"num_local_experts": 16, "num_experts_per_tok": 4},
}


def _writers() -> dict[str, Callable[[Mapping[str, Any], Path], Path]]:
    return {
        f"{name}:{variant}": writer
        for name, plugin in installed_plugins().plugins.items()
        for variant, writer in (plugin.call("qserve_random_writers") or {}).items()
    }


def formats(patterns: Iterable[str]) -> list[str]:
    """The PLUGIN:VARIANT names that patterns match. With no variant, a pattern takes each plugin's usual one."""
    names = list(_writers())
    usual = [next(variants) for _, variants in itertools.groupby(names, lambda name: name.partition(":")[0])]
    found = []
    for pattern in patterns:
        matches = fnmatch.filter(names, pattern) if ":" in pattern else fnmatch.filter(usual, f"{pattern}:*")
        if not matches:
            raise QServeError(f"no installed plugin writes {pattern}; there are {', '.join(names)}")
        found += matches
    return list(dict.fromkeys(found))


def kept(folder: Path, write: Callable[[Path], Path]) -> Path:
    """The path that `write` made in an empty folder. It is called once, and if interrupted it leaves nothing."""
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            made = Path(scratch, "made")
            (made / "model").mkdir(parents=True)
            (made / "path").write_text(write(made / "model").relative_to(made).as_posix(), encoding="utf-8")
            made.rename(folder)
    return folder / (folder / "path").read_text(encoding="utf-8")


def random_checkpoint(shape: str, format_name: str, cache: Path) -> Path:
    from ..model.spec import build_spec
    from ..source import open_source

    def write(folder: Path) -> Path:
        path = _writers()[formats([format_name])[0]](config, folder)
        if "num_local_experts" in config and not build_spec(open_source(path).loader.config()).experts:
            raise QServeError(f"the writer of {format_name} makes no experts, which the shape {shape} has")
        return path

    config = SHAPES[shape]
    version = installed_plugins().plugin(format_name.partition(":")[0]).version
    key = zlib.crc32(json.dumps([config, version]).encode())
    return kept(cache / f"{shape}-{format_name.replace(':', '-')}-{key:08x}", write)
