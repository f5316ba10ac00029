"""Ranks as threads of this process, which start far faster than processes."""

import contextlib
import socket
from array import array
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations

import numpy as np
from torch.distributed import HashStore

from qserve.options import Options
from qserve.parallel.group import Group
from qserve.parallel.leader import Leader
from qserve.parallel.rank import Rank
from qserve.parallel.share import take_share
from qserve.parallel.torchrun import Assignment
from qserve.source import open_source
from qserve_kernels.runner import PAGE, Chunk

STEP = 24


def on_each(work, items):
    with ThreadPoolExecutor(len(items)) as threads:
        return list(threads.map(work, items))


@contextlib.contextmanager
def groups(ranks, wired=False):
    store, sockets = HashStore(), [{} for _ in range(ranks)]
    for one, other in combinations(range(ranks), 2) if wired else ():
        sockets[one][other], sockets[other][one] = socket.socketpair()
    joined = on_each(lambda n: Group(store, Assignment(n, ranks, n, ranks), sockets=sockets[n]), range(ranks))
    try:
        for group in joined:
            group.watch.busy = False  # a thread must not end the process
        yield joined
    finally:
        on_each(lambda group: group.watch.close(), joined)


@contextlib.contextmanager
def leader(models, own_options=(), **options):
    """A rank for each of `models`. `own_options` are the last rank's. `ranks` lists them all."""
    options = {"dtype": "float32", "device": "cpu", "max_num_batched_tokens": STEP, "threads": 1} | options

    def load(group):
        own = dict(own_options) if group is joined[-1] else {}
        try:
            return Rank(group, take_share(open_source(models[group.shard.rank]), group.shard), Options(**options | own))
        except Exception as error:
            raise group.fail(error) from None

    with ThreadPoolExecutor(len(models)) as followers, groups(len(models)) as joined:
        ranks = on_each(load, joined)
        for rank in ranks[1:]:
            followers.submit(rank.follow).add_done_callback(lambda done, rank=rank: rank.group.fail(done.exception()))
        with contextlib.closing(Leader(ranks[0])) as runner:
            runner.ranks = ranks
            yield runner


def logits(runner, ids):
    pages, rows = array("i", reversed(range(-(-len(ids) // PAGE)))), []
    for start in range(0, len(ids), STEP):
        tokens = ids[start : start + STEP]
        runner.run([Chunk(tokens, start, pages, len(tokens))])
        rows += [runner.logits(row).copy() for row in range(len(tokens))]
    return np.stack(rows)
