"""exllamav2, through its model's forward pass. See `qserve_core.Peer`."""

from __future__ import annotations

from typing import Any

import torch


class Session:
    def __init__(self, path: str, device: str, threads: int, sequences: int, context: int) -> None:
        if device == "cpu":
            raise RuntimeError("it runs on a GPU only")
        import exllamav2  # only now, since importing it compiles CUDA code

        config = exllamav2.ExLlamaV2Config(path)
        config.max_batch_size, config.max_seq_len = sequences, context
        self._model = exllamav2.ExLlamaV2(config)
        self._model.load()
        self._cache = exllamav2.ExLlamaV2Cache(self._model, sequences, context)

    def forward(self, rows: list[list[int]], start: int) -> None:
        self._cache.current_seq_len = start
        self._model.forward(torch.tensor(rows), self._cache, last_id_only=True)
        torch.cuda.synchronize()

    def logits(self, tokens: list[int]) -> Any:
        self._cache.current_seq_len = 0
        return self._model.forward(torch.tensor([tokens]), self._cache)[0].float().cpu().numpy()


load = Session
