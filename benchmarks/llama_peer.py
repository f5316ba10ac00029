"""llama.cpp, through the low-level API of llama-cpp-python. Only `llama_decode` is timed."""

import ctypes
import time

import llama_cpp as llama

_SILENCE = llama.llama_log_callback(lambda level, text, user: None)
BATCH = 2048


class LlamaPeer:
    def __init__(self, path, threads, context=1024, sequences=16, flash=True, unified=False, mapped=False):
        llama.llama_log_set(_SILENCE, ctypes.c_void_p())
        llama.llama_backend_init()
        if b"AVX2 = 1" not in llama.llama_print_system_info():
            raise SystemExit("this llama.cpp was not built for this CPU")
        loading = llama.llama_model_default_params()
        loading.load_mode = int(mapped)
        self.model = llama.llama_model_load_from_file(str(path).encode(), loading)
        settings = llama.llama_context_default_params()
        settings.n_ctx, settings.n_seq_max, settings.n_batch = context * sequences, sequences, BATCH
        settings.n_threads = settings.n_threads_batch = threads
        settings.flash_attn_type, settings.kv_unified = int(flash), unified
        self.context = llama.llama_init_from_model(self.model, settings)
        self.batch = llama.llama_batch_init(BATCH, 0, 1)

    def run(self, prompts, new_tokens):
        """Seconds to the first token of every prompt, and for the remaining tokens."""
        llama.llama_memory_clear(llama.llama_get_memory(self.context), False)
        entries = [(t, p, s, p == len(ids) - 1) for s, ids in enumerate(prompts) for p, t in enumerate(ids)]
        prefill = sum(self._decode(entries[at : at + BATCH]) for at in range(0, len(entries), BATCH))
        steps = (
            [(ids[n % len(ids)], len(ids) + n, s, True) for s, ids in enumerate(prompts)] for n in range(new_tokens - 1)
        )
        return prefill, sum(map(self._decode, steps))

    def batched(self, prompts, new_tokens):
        return sum(self.run(prompts, new_tokens))

    def _decode(self, entries):
        batch = self.batch
        batch.n_tokens = len(entries)
        for at, (token, position, sequence, wanted) in enumerate(entries):
            batch.token[at], batch.pos[at], batch.logits[at] = token, position, wanted
            batch.n_seq_id[at], batch.seq_id[at][0] = 1, sequence
        start = time.perf_counter()
        if llama.llama_decode(self.context, batch):
            raise RuntimeError("llama_decode failed")
        llama.llama_synchronize(self.context)
        return time.perf_counter() - start
