"""Loading a model on several ranks, as rank 0 does it."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from qserve_kernels.sharding import Shard

from ..hub import fetch
from ..model.load import Model
from ..options import Options
from ..source import Source, open_source
from .children import Children
from .share import Share, take_share
from .torchrun import Assignment, assignment, follow_if_told

if TYPE_CHECKING:
    from .group import Group


def load_on_ranks(model: str | os.PathLike[str], options: Options) -> tuple[Source, Model]:
    """Under torchrun, this returns on rank 0 alone."""
    follow_if_told(model, options)
    ranks = options.tensor_parallel_size
    if assigned := assignment(options):
        from .group import join_torchrun

        group = join_torchrun(assigned)  # first, so that all ranks learn of a checkpoint that one cannot open
        return _lead(
            group, lambda: take_share(open_source(model, options.quant, options.revision), group.shard), options
        )

    path = fetch(model, options.revision)
    share, children = take_share(open_source(path, options.quant), Shard(0, ranks)), Children()
    try:
        children.start(path, replace(options, quant=share.source.detection.plugin.name, revision=None))
        from torch.distributed import FileStore  # while the children import it too

        from .group import Group

        store = FileStore(children.store, -1)
        group = Group(store, Assignment(0, ranks, 0, ranks), sockets=children.sockets, check_peers=children.check)
        group.on_end.append(children.close)
        return _lead(group, lambda: share, options)
    except BaseException:
        children.close()
        raise


def _lead(group: Group, take: Callable[[], Share], options: Options) -> tuple[Source, Model]:
    from .leader import Leader
    from .rank import Rank

    try:
        share = take()
        return share.source, Model(Leader(Rank(group, share, options)), share.spec.vocab_size, share.nbytes)
    except BaseException as error:
        failure = group.fail(error)
        group.watch.close()
        if failure is error:
            raise
        raise failure from None
