"""A peer's process: `python worker.py SCRIPT DISTRIBUTION`. It answers lines of JSON, and imports nothing of qserve."""

from __future__ import annotations

import json
import os
import random
import runpy
import sys
import time
from importlib import metadata
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from qserve_core import PeerSession


class TransformersSession:
    def __init__(self, model: Any) -> None:
        import torch

        torch.set_grad_enabled(False)
        self._tensor, self._model = torch.tensor, model.eval()
        self._cache: Any = None

    def forward(self, rows: list[list[int]], start: int) -> None:
        if not start:
            self._cache = None
        elif surplus := self._cache.get_seq_length() - start:
            self._cache.crop(-surplus)
        ids = self._tensor(rows, device=self._model.device)
        output = self._model(ids, past_key_values=self._cache, use_cache=True, logits_to_keep=1)
        self._cache = output.past_key_values
        output.logits[0, 0, 0].item()  # which waits for a GPU

    def logits(self, tokens: list[int]) -> Any:
        return self._model(self._tensor([tokens], device=self._model.device)).logits[0].float().cpu().numpy()


class Worker:
    session: PeerSession

    def load(self, *settings: Any) -> str:
        try:
            version = metadata.version(sys.argv[2])
        except metadata.PackageNotFoundError:
            raise RuntimeError(f"{sys.argv[2]} is not installed for {sys.executable}") from None
        loaded = runpy.run_path(sys.argv[1])["load"](*settings)
        self.session = loaded if hasattr(loaded, "logits") else TransformersSession(loaded)
        return version

    def run(self, prompts: list[list[int]], steps: int, kept: int) -> tuple[float, list[float]]:
        length = len(prompts[0])
        prefill = self._seconds([prompt[kept:] for prompt in prompts], kept)
        # Tokens differ from step to step, as they would if sampled, so that experts do too.
        ids = ([[random.randint(0, max(prompt))] for prompt in prompts] for step in range(steps))
        times = [self._seconds(rows, length + step) for step, rows in enumerate(ids)]
        _wait_until_idle()
        return prefill, times

    def save_logits(self, tokens: list[int], path: str) -> None:
        import numpy as np

        np.save(path, self.session.logits(tokens))

    def _seconds(self, rows: list[list[int]], start: int) -> float:
        begun = time.perf_counter()
        self.session.forward(rows, start)
        return time.perf_counter() - begun


def _wait_until_idle() -> None:
    """OpenMP's threads spin on after their work, and would slow whoever has the next turn."""
    for _ in range(100):
        used = time.process_time()
        time.sleep(0.005)
        if time.process_time() - used < 0.001:
            return


def main() -> None:
    worker, answers = Worker(), os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # libraries print
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        try:
            answer = {"result": getattr(worker, name)(*arguments)}
        except Exception as error:  # any failure of a peer is a reason to skip it
            kind = "" if type(error) is RuntimeError else f"{type(error).__name__}: "
            answer = {"error": kind + " ".join(str(error).split())}
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main()
