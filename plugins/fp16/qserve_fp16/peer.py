"""Plain torch, through transformers, in the checkpoint's own dtype. See `qserve_core.Peer`."""

from __future__ import annotations

from typing import Any

import torch
import transformers


def load(path: str, device: str, threads: int, sequences: int, context: int) -> Any:
    torch.set_num_threads(threads)
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(path, dtype="auto", trust_remote_code=False)
    return model.to(device)
