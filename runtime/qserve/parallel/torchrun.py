"""What torchrun tells a process through its environment. Nothing slow is imported unless it is a rank."""

from __future__ import annotations

import os
from typing import NamedTuple

from qserve_core import QServeError

from ..options import Options


class Assignment(NamedTuple):
    rank: int
    ranks: int
    local_rank: int
    local_ranks: int


def assignment(options: Options) -> Assignment | None:
    """`None` if this process is to serve alone, or to start its own ranks."""
    wanted, environment = options.tensor_parallel_size, os.environ
    if wanted == 1 or not {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= environment.keys():
        return None
    numbers = {"RANK": "", "WORLD_SIZE": "", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
    try:
        found = Assignment(*(int(environment.get(name, default)) for name, default in numbers.items()))
    except ValueError:
        raise QServeError(f"each of {', '.join(numbers)} must be an integer") from None
    if found.ranks not in (1, wanted):
        raise QServeError(f"tensor_parallel_size is {wanted}, but torchrun started {found.ranks} ranks")
    return found if found.ranks > 1 else None


def follow_if_told(model: str | os.PathLike[str], options: Options) -> None:
    """On a rank other than 0, run rank 0's steps and then exit."""
    assigned = assignment(options)
    if assigned and assigned.rank:
        from .group import join_torchrun
        from .rank import follow

        follow(join_torchrun(assigned), model, options)
