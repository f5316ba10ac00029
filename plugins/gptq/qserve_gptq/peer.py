"""auto-gptq 0.7.1, which needs an environment of its own with transformers 4.51.3. See `qserve_core.Peer`."""

from __future__ import annotations

import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from auto_gptq import AutoGPTQForCausalLM

SETTINGS = "quantize_config.json"


def load(path: str, device: str, threads: int, sequences: int, context: int) -> Any:
    """On a CPU it runs its torch code, in float32, which makes it an oracle too."""
    torch.set_num_threads(threads)
    folder, on_cpu = Path(path).absolute(), device == "cpu"
    config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    own = folder / SETTINGS
    settings = json.loads(own.read_text(encoding="utf-8")) if own.exists() else config["quantization_config"]
    if settings.get("checkpoint_format", "gptq") != "gptq" or settings.get("dynamic") or settings.get("lm_head"):
        raise RuntimeError("it reads neither v2 zero points, nor settings by module, nor a quantized head")
    first = min(folder.glob("*.safetensors.index.json"), default=None) or min(folder.glob("*.safetensors"))
    with tempfile.TemporaryDirectory() as view:  # with the settings in the one place where this release looks
        for file in folder.iterdir():
            if file != own:
                Path(view, file.name).symlink_to(file)
        known = {name: settings[name] for name in ("bits", "group_size", "desc_act", "sym") if name in settings}
        Path(view, SETTINGS).write_text(json.dumps(known), encoding="utf-8")
        loaded = AutoGPTQForCausalLM.from_quantized(
            view, device=device, model_basename=first.name.partition(".safetensors")[0],
            torch_dtype=torch.float32 if on_cpu else torch.float16, disable_exllama=True, disable_exllamav2=on_cpu,
        )  # fmt: skip
    return loaded.model.float() if on_cpu else loaded.model
