"""The check that damage is refused by name. It is done to copies, never to the checkpoint."""

from __future__ import annotations

import functools
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from qserve_core import Checkpoint, CheckpointError, StoredTensor

from .failures import blamed, require
from .subject import LOADER, Sample, Subject

KEPT_BYTES = 32 << 20  # of a file that is cut short: enough for its header. The rest is a hole
MAX_MODULES = 3
_LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:%b\nsize 1\n" % (b"0" * 64)


def check_damage(subject: Subject) -> str:
    # A head may be absent by right, so the damage is done to layers, one for each set of tensors.
    layers = [sample for sample in reversed(subject.samples) if ".layers." in sample.module and sample.tensors]
    count = 0
    for sample in list({frozenset(sample.tensors) - {"bias"}: sample for sample in layers}.values())[-MAX_MODULES:]:
        module = next(iter(sample.tensors.values())).name.rpartition(".")[0]
        for situation, tensors, may_load in _damaged_tensors(subject.checkpoint, sample.tensors, module):
            # If nothing is left of a fused module, the model asks for its parts, which lie beside it.
            name = module if any(key.startswith(f"{module}.") for key in tensors) else module.rpartition(".")[0]
            _require_refused(
                subject, functools.partial(subject.copy, tensors), sample, name, LOADER, situation, may_load
            )
            count += 1

    sample = layers[-1] if layers else subject.samples[0]
    file = max(subject.checkpoint.tensors.values(), key=lambda tensor: tensor.nbytes).file
    for situation, start, size in _damaged_files(file):
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            try:
                path = _linked_copy(subject.path, file, Path(folder), start, size)
            except OSError as error:  # Windows lets few users make links
                subject.gaps.append(f"damaged files, since no copy can be made: {error.strerror}")
                break
            _require_refused(
                subject, functools.partial(_open, subject, path), sample, file.name, "qserve_open", situation
            )
            count += 1
    return f"{count} kinds of damage are refused by name, or change nothing"


def _damaged_tensors(
    checkpoint: Checkpoint, own: Mapping[str, StoredTensor], module: str
) -> Iterator[tuple[str, Mapping[str, StoredTensor], bool]]:
    """Each situation, its tensors, and whether they may load, as they do if the damaged tensor is not needed."""
    tensors = checkpoint.tensors
    for tensor in (tensor for suffix, tensor in own.items() if suffix != "bias" and tensor.name in tensors):
        tensor = tensors[tensor.name]
        yield f"without {tensor.name}", {name: t for name, t in tensors.items() if t is not tensor}, True
        if tensor.shape:
            short = replace(tensor, shape=(tensor.shape[0] - 1, *tensor.shape[1:]), read=tensor.read()[:-1].view)
            yield f"with {tensor.name} a row short", {**tensors, tensor.name: short}, True
        if checkpoint.container == "huggingface":  # another container may admit only the dtypes that it can read
            flags = replace(tensor, dtype="bool", read=np.broadcast_to(True, tensor.shape).view)
            yield f"with {tensor.name} of dtype bool", {**tensors, tensor.name: flags}, True
    stray = replace(next(iter(own.values())), name=f"{module}.stray")
    yield f"with the unknown tensor {stray.name}", {**tensors, stray.name: stray}, False


def _damaged_files(file: Path) -> Iterator[tuple[str, bytes, int]]:
    """Each situation, the bytes with which the file then starts, and its size."""
    with file.open("rb") as opened:
        start, size = opened.read(KEPT_BYTES), file.stat().st_size
    yield f"with the end of {file.name} cut off", start, size - min(4096, size // 4)
    yield f"with {file.name} cut off in its header", start[:20], 20
    yield f"with {file.name} empty", b"", 0
    yield f"with a Git LFS pointer for {file.name}", _LFS_POINTER, len(_LFS_POINTER)


def _linked_copy(path: Path, file: Path, folder: Path, start: bytes, size: int) -> Path:
    """The path of a copy in `folder`, in which everything is a link but `file`."""
    with (folder / file.name).open("xb") as damaged:
        damaged.write(start)
        damaged.truncate(size)
    for neighbour in file.parent.iterdir():
        if neighbour.name != file.name:
            (folder / neighbour.name).symlink_to(neighbour.absolute())
    return folder if path.is_dir() else folder / path.name


def _open(subject: Subject, path: Path) -> Checkpoint:
    subject.plugin.call("qserve_open", path=path)  # the registry would only log an exception
    return subject.registry.open(path)


def _require_refused(
    subject: Subject, opening: Callable[[], Checkpoint], sample: Sample, name: str, hook: str, situation: str,
    may_load: bool = False,
) -> None:  # fmt: skip
    values = sample.values
    try:
        with blamed(hook, f"{situation}, it must raise CheckpointError", passing=CheckpointError):
            checkpoint = opening()
            with blamed("qserve_claim", situation, passing=CheckpointError):
                subject.plugin.call("qserve_claim", checkpoint=checkpoint)
            method = subject.pull(checkpoint).matrices[f"{sample.module}.weight"]
            same = may_load and np.array_equal(method.dequantize(sample.rows), values)
    except CheckpointError as error:
        require(name in str(error), hook, f"{situation}, the error does not name {name}: {error}")
    else:
        require(same, hook, f"{situation}, the checkpoint loads{', with other values' * may_load}")
