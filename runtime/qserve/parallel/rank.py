"""What every rank does: load its share, and run steps."""

from __future__ import annotations

import logging
import os
import signal
import sys
import threading
import zlib
from collections.abc import Sequence
from dataclasses import replace
from typing import NoReturn

import numpy as np
import torch

from qserve_core import QServeError
from qserve_kernels import create_backend
from qserve_kernels.runner import Chunk

from ..model.load import record
from ..model.placement import Placement, gpu_sharers, place
from ..options import Options
from ..source import open_source
from .collectives import Collectives
from .group import Group
from .share import Share, take_share
from .steps import decode, encode, localized
from .transport import Gloo, Transport, connect_nccl

log = logging.getLogger("qserve")


class Rank:
    def __init__(self, group: Group, share: Share, options: Options) -> None:
        """Returns when all ranks have loaded."""
        self.group, self._vocabulary = group, group.shard.span(share.spec.vocab_size)
        name, settings = _agree(group, share, options)
        own_gpu = settings.device != "cpu" and gpu_sharers(options, group.seat) == 1
        self._transport: Transport = Gloo(group.mesh, group.watch)
        if _poll(group, own_gpu and torch.distributed.is_nccl_available()).all():
            self._transport = connect_nccl(group, settings.device)
        if name == "torch":
            torch.set_num_threads(settings.threads)
        self.backend = create_backend(name, settings)
        collectives = Collectives(self._transport, group.shard, share.spec, settings.device)
        record(self.backend, share.source, share.weights, collectives)
        try:
            sizes = " + ".join(f"{size / 1e6:,.0f}" for size in _poll(group, share.nbytes).flat)
        except BaseException:
            self.backend.close()
            raise
        log.info("%d ranks over %s, with %s MB of weights", group.shard.ranks, self._transport.name, sizes)

    def lead(self, chunks: Sequence[Chunk]) -> None:
        mesh, message = self.group.mesh, encode(chunks)
        with self.group.watch:
            for part in (np.array([len(message)]), message):
                mesh.exchange(dict.fromkeys(mesh.peers, part), {})
        self._run(chunks)

    def follow(self) -> NoReturn:
        """Until the connection to rank 0 closes."""
        mesh, length = self.group.mesh, np.array([0])
        while True:
            mesh.exchange({}, {0: length})
            message = np.empty(length[0], np.int32)
            with self.group.watch:
                mesh.exchange({}, {0: message})
            self._run(decode(message))

    def _run(self, chunks: Sequence[Chunk]) -> None:
        self.backend.run(localized(chunks, self._vocabulary))
        self._transport.settle()


def follow(group: Group, model: str | os.PathLike[str], options: Options, refusal: str = "") -> NoReturn:
    """The life of a rank other than 0. It ends with SystemExit, or with the cause of a failure."""
    log.disabled = True  # rank 0 speaks for all
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # and decides what Ctrl-C means
    try:
        if refusal:
            raise QServeError(refusal)
        Rank(group, take_share(open_source(model, options.quant, options.revision), group.shard), options).follow()
    except BaseException as error:
        failure = group.fail(error)
    group.watch.close()
    group.watch.busy = False
    if group.watch.failure:
        raise QServeError(group.watch.failure) from failure
    sys.exit(0)


def _poll(group: Group, *numbers: int) -> np.ndarray:
    """Every rank's numbers, as a row each."""
    return np.stack(group.mesh.everyones(np.array(numbers, np.int64)))


def _agree(group: Group, share: Share, options: Options) -> Placement:
    """A placement that differs between ranks in the device's number and the threads alone."""
    source, spec = share.source, share.spec
    own = replace(spec, kv_heads=len(group.shard.heads(spec.heads, spec.kv_heads).keys))

    def placed(options: Options) -> Placement:
        return place(own, source.loader.config(), source.detection.plugin, share.nbytes, options, group.seat)

    name, settings = placed(options)
    on_cpu = _poll(group, settings.device == "cpu")
    if on_cpu.any() and options.device == "auto" and settings.device != "cpu":
        log.info("running on the CPU: rank %d has no GPU that its share fits", on_cpu.argmax())
        name, settings = placed(replace(options, device="cpu"))

    alike = {
        "checkpoint": sorted((tensor.name, tensor.nbytes) for tensor in source.checkpoint.tensors.values()),
        "backend": name, "dtype": settings.dtype, "kv_cache_dtype": settings.kv_dtype,
        "max_num_batched_tokens": settings.max_tokens, "max_num_seqs": settings.max_outputs,
    }  # fmt: skip
    digests = _poll(group, *(zlib.crc32(ascii(value).encode()) for value in alike.values()))
    for rank, column in np.argwhere(digests != digests[0]):
        raise QServeError(f"rank {rank} and rank 0 differ in their {list(alike)[column]}")
    pages, context = _poll(group, settings.pages, settings.context).min(0).tolist()
    if context < settings.context:
        log.warning("another rank holds %d tokens, so that is the longest context", context)
    return Placement(name, replace(settings, pages=pages, context=context))
