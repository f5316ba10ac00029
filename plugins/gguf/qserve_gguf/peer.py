"""llama.cpp at its best, through the low-level API of llama-cpp-python. See `qserve_core.Peer`."""

from __future__ import annotations

import ctypes
import re
from typing import Any

import llama_cpp as llama
import numpy as np

BATCH = 2048
# NumPy's name for each extension of the CPU, and llama.cpp's
EXTENSIONS = {
    "AVX2": "AVX2",
    "AVX512_SKX": "AVX512",
    "AVX512VNNI": "AVX512_VNNI",
    "ASIMD": "NEON",
    "ASIMDDP": "DOTPROD",
}
_SILENCE = llama.llama_log_callback(lambda level, text, user: None)


def require_native_build() -> None:
    """A portable build is several times slower, and would flatter qserve."""
    from numpy._core._multiarray_umath import __cpu_features__ as present

    built = re.findall(r"(\w+) = 1", llama.llama_print_system_info().decode())
    if missing := [theirs for ours, theirs in EXTENSIONS.items() if present.get(ours) and theirs not in built]:
        raise RuntimeError(f"this build lacks {', '.join(missing)}, which the CPU has; compile llama-cpp-python here")


class Session:
    def __init__(self, path: str, device: str, threads: int, sequences: int, context: int) -> None:
        llama.llama_log_set(_SILENCE, ctypes.c_void_p())
        llama.llama_backend_init()
        if device == "cpu":
            require_native_build()
        elif not llama.llama_supports_gpu_offload():
            raise RuntimeError("this build has no GPU support")
        loading = llama.llama_model_default_params()
        loading.load_mode = llama.LLAMA_LOAD_MODE_NONE  # a mapped file gets no huge pages
        loading.n_gpu_layers = 0 if device == "cpu" else -1
        if not (model := llama.llama_model_load_from_file(path.encode(), loading)):
            raise RuntimeError(f"it cannot load {path}")
        settings = llama.llama_context_default_params()
        settings.n_ctx, settings.n_seq_max, settings.n_batch = context * sequences, sequences, BATCH
        settings.n_threads = settings.n_threads_batch = threads
        settings.flash_attn_type = llama.LLAMA_FLASH_ATTN_TYPE_ENABLED
        self._context: Any = llama.llama_init_from_model(model, settings)
        if not self._context:
            raise RuntimeError(f"it cannot hold {sequences} sequences of {context} tokens")
        self._memory: Any = llama.llama_get_memory(self._context)
        self._batch: Any = llama.llama_batch_init(BATCH, 0, 1)
        self._vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
        self._length = 0

    def forward(self, rows: list[list[int]], start: int, every_output: bool = False) -> None:
        if start < self._length:
            llama.llama_memory_seq_rm(self._memory, -1, start, -1)
        self._length = start + len(rows[0])
        entries = [
            (token, position, sequence, every_output or position == self._length - 1)
            for sequence, row in enumerate(rows)
            for position, token in enumerate(row, start)
        ]
        for first in range(0, len(entries), BATCH):
            self._decode(entries[first : first + BATCH])
        llama.llama_synchronize(self._context)

    def logits(self, tokens: list[int]) -> Any:
        if len(tokens) > BATCH:
            raise RuntimeError(f"it gives the logits of at most {BATCH} tokens")
        self.forward([tokens], 0, every_output=True)
        return np.ctypeslib.as_array(llama.llama_get_logits(self._context), (len(tokens), self._vocabulary))

    def _decode(self, entries: list[tuple[int, int, int, bool]]) -> None:
        batch = self._batch
        batch.n_tokens = len(entries)
        for at, (token, position, sequence, wanted) in enumerate(entries):
            batch.token[at], batch.pos[at], batch.logits[at] = token, position, wanted
            batch.n_seq_id[at], batch.seq_id[at][0] = 1, sequence
        if status := llama.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode failed with status {status}")


load = Session
