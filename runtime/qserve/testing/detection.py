"""Checks that a plugin claims the right checkpoints, and reads the whole of them."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from qserve_core import Checkpoint, Claim

from .failures import blamed, require
from .subject import Subject

CLAIM = "qserve_claim"
WRITERS = "qserve_random_writers"
_TINY_LLAMA = {
    "vocab_size": 288, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1,
    "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64,
}  # fmt: skip


def check_claims(subject: Subject) -> str:
    name = subject.plugin.name
    claimants = _claimants(subject, subject.copy(), "the checkpoint")
    found = " and ".join(claimants) or "no plugin"
    require(claimants == [name], CLAIM, f"the checkpoint goes to {found}, and should go to {name} alone")
    others = []
    for other, plugin in subject.registry.plugins.items():
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            try:
                writers: Mapping[str, Callable[[Mapping[str, Any], Path], Path]] = plugin.call(WRITERS) or {}
                path = next(iter(writers.values()))(_TINY_LLAMA, Path(folder)) if writers else None
            except Exception:  # another plugin's fault is not this one's
                with blamed(WRITERS, "writing a small model"):
                    if other == name:
                        raise
                path = None
            if path:
                _check_written(subject, other, path)
            if other != name:
                others += [other] if path else []
                subject.gaps += [] if path else [f"{other} writes no checkpoint to try {CLAIM} on"]
    return f"claims this checkpoint, and none of {', '.join(others) or 'the others'}"


def _check_written(subject: Subject, writer: str, path: Path) -> None:
    plugin, described = subject.plugin, f"a checkpoint that {writer} wrote"
    with blamed("qserve_open", described):
        opened = plugin.call("qserve_open", path=path)
        checkpoint = subject.registry.open(path)
    claimed = plugin.name in _claimants(subject, checkpoint, described)
    if writer == plugin.name:
        require(claimed, WRITERS, f"{CLAIM} does not claim what it writes")
    else:
        require(opened is None, "qserve_open", f"it opens {described}")
        require(not claimed, CLAIM, f"it claims {described}")


def _claimants(subject: Subject, checkpoint: Checkpoint, described: str) -> list[str]:
    with blamed(CLAIM, described):
        claim = subject.plugin.call(CLAIM, checkpoint=checkpoint)  # the registry would only log an exception
        require(isinstance(claim, Claim | None), CLAIM, f"it returns a {type(claim).__name__}, not a Claim or None")
        return list(subject.registry.claims(checkpoint))


def check_tensors(subject: Subject) -> str:
    return (
        f"{len(subject.weights.matrices)} matrices load, and all {len(subject.checkpoint.tensors)} tensors are consumed"
    )
