"""Pickled state dicts. No code in them runs, and they cannot ask for more memory than their size."""

from __future__ import annotations

import io
import itertools
import pickletools
import re
import zipfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from .checkpoint import StoredTensor
from .errors import CheckpointError
from .files import map_file

MAX_BYTES, MAX_OPCODES = 25 << 20, 1_000_000  # of the pickle itself; a tensor takes about 35 opcodes
# `weights_only` admits more than these, such as a bytearray of any size.
_GLOBALS = re.compile(r"collections OrderedDict|torch\._utils _rebuild_(tensor_v[23]|parameter)|torch \w+Storage")


def pickled_tensors(file: Path, dtypes: Collection[str]) -> Iterator[StoredTensor]:
    import torch

    start = map_file(file)[:MAX_BYTES]
    try:
        _inspect(file, start)
        state = torch.load(file, map_location="cpu", weights_only=True, mmap=start.startswith(b"PK"))
    except CheckpointError:
        raise
    except Exception as error:  # an unpickler can raise anything
        raise CheckpointError(f"{file}: the file is truncated, or not a state dict ({type(error).__name__})") from None
    if not isinstance(state, dict) or not all(isinstance(value, torch.Tensor) for value in state.values()):
        raise CheckpointError(f"{file}: not a plain state dict of tensors")
    for name, value in state.items():
        dtype = str(value.dtype).removeprefix("torch.")
        if dtype not in dtypes or value.nbytes > min(value.untyped_storage().nbytes(), file.stat().st_size):
            raise CheckpointError(f"{file}: tensor {name} is not a dense tensor of a known dtype")
        words = value.detach().view(getattr(torch, f"int{8 * value.element_size()}"))
        yield StoredTensor(str(name), dtype, tuple(value.shape), value.nbytes, file, words.numpy().view(dtype).view)


def _inspect(file: Path, start: bytes) -> None:
    stream, count = io.BytesIO(start), 5  # before torch 1.6, a file began with five pickles
    if start.startswith(b"PK"):
        with zipfile.ZipFile(file) as archive:
            if any(entry.compress_type for entry in archive.infolist()):
                raise CheckpointError(f"{file}: the archive is compressed, which torch.save never does")
            names = [name for name in archive.namelist() if name.lower().endswith("data.pkl")]
            stream, count = io.BytesIO(b"".join(archive.open(name).read(MAX_BYTES) for name in names[:2])), len(names)
    opcodes: Iterator[Any] = itertools.chain.from_iterable(pickletools.genops(stream) for _ in range(count))
    for index, (opcode, argument, _) in enumerate(opcodes):
        if index == MAX_OPCODES or (opcode.name == "GLOBAL" and not _GLOBALS.fullmatch(argument)):
            found = f"more than {MAX_OPCODES} opcodes" if index == MAX_OPCODES else f"code ({argument})"
            raise CheckpointError(f"{file}: not a plain state dict: it holds {found}")
