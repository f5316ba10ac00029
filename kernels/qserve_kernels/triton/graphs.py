"""CUDA graphs of steps."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor


class Graphs:
    """They share their scratch memory and the buffer for their logits, since only the last step's are wanted."""

    def __init__(self, device: str, rows: int) -> None:
        self._rows = rows
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self._logits: Tensor | None = None

    def capture(self, step: Callable[[], Tensor], example: Tensor) -> Callable[[], Tensor]:
        """A faster twin of `step`, which has run before and gave `example`. Nothing runs now."""
        if self._logits is None:
            self._logits = example.new_empty(self._rows, example.shape[1])
        graph, logits = torch.cuda.CUDAGraph(), self._logits[: len(example)]
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            logits.copy_(step())

        def replay() -> Tensor:
            graph.replay()
            return logits

        return replay
