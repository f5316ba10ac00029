"""The two collectives of a step, over gloo and over NCCL. Every rank gets the same sum, bit for bit."""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from qserve_core import Array

from .group import Group
from .mesh import SMALL_BYTES, Mesh


class Transport(Protocol):
    name: str
    capturable: bool

    def sum(self, x: Tensor) -> Tensor:
        """It may overwrite `x`."""

    def gather(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        """On rank 0, all ranks' columns side by side; elsewhere `x`."""

    def settle(self) -> None:
        """Wait for the step that has been started."""


class Gloo:
    """Sends and receives, which take a fraction of the time of gloo's all-reduce. Sums are float32, in rank order."""

    name, capturable = "gloo", False

    def __init__(self, mesh: Mesh, waiting: AbstractContextManager[None]) -> None:
        self._mesh, self._waiting = mesh, waiting

    def sum(self, x: Tensor) -> Tensor:
        mesh, own = self._mesh, _array(x)
        with self._waiting:
            if mesh.ranks == 2 or own.nbytes <= SMALL_BYTES:
                return _like(functools.reduce(np.add, mesh.everyones(own)), x)
            # Each rank sums one piece, and then hands it round.
            pieces = dict(enumerate(np.array_split(own.reshape(-1), mesh.ranks)))
            mine = pieces.pop(mesh.rank)
            parts = {peer: np.empty_like(mine) for peer in pieces}
            mesh.exchange(pieces, parts)
            mine[:] = functools.reduce(np.add, (parts.get(rank, mine) for rank in range(mesh.ranks)))
            mesh.exchange(dict.fromkeys(pieces, mine), pieces)
        return _like(own, x)

    def gather(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        mesh, own = self._mesh, _array(x)
        with self._waiting:
            if mesh.rank:
                mesh.exchange({0: own}, {})
                return x
            parts = {peer: np.empty((len(own), widths[peer]), np.float32) for peer in mesh.peers}
            mesh.exchange({}, parts)
        return _like(np.hstack([own, *parts.values()]), x)

    def settle(self) -> None:
        """Its collectives have all finished."""


def _array(x: Tensor) -> Array:
    """NumPy does the arithmetic, since torch would wake threads that compete with the backend's."""
    return np.ascontiguousarray(x.float().numpy(force=True))


def _like(values: Array, x: Tensor) -> Tensor:
    return torch.from_numpy(values).to(x.device, x.dtype)


class Nccl:
    """Collectives that are queued on the current stream, where a CUDA graph can record them."""

    name, capturable = "NCCL", True

    def __init__(self, communicator: Any, device: str, waiting: AbstractContextManager[None]) -> None:
        self._communicator, self._device, self._waiting = communicator, device, waiting

    def sum(self, x: Tensor) -> Tensor:
        x = x.contiguous()
        with self._waiting:
            self._communicator.allreduce([x]).wait()
        return x

    def gather(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        padded = torch.nn.functional.pad(x, (0, max(widths) - x.shape[1])).contiguous()
        parts = padded.new_empty(len(widths) * len(x), max(widths))
        with self._waiting:
            self._communicator._allgather_base(parts, padded).wait()
        if self._communicator.rank():
            return x
        return torch.cat([part[:, :width] for part, width in zip(parts.chunk(len(widths)), widths)], 1)

    def settle(self) -> None:
        with self._waiting:
            torch.cuda.current_stream(self._device).synchronize()


def connect_nccl(group: Group, device: str) -> Nccl:
    if group.seat.ranks == group.shard.ranks:
        os.environ["NCCL_SOCKET_IFNAME"] = "=lo"
    nccl: Any = dist.ProcessGroupNCCL
    communicator = nccl(dist.PrefixStore("nccl", group.store), group.shard.rank, group.shard.ranks, nccl.Options())
    group.on_end.insert(0, communicator.abort)  # last, as it may block
    with torch.cuda.device(device):  # connecting takes longer than a step may, and cannot be captured
        communicator.allreduce([torch.zeros(1, device=device)]).wait()
        torch.cuda.synchronize()
    return Nccl(communicator, device, group.watch)
