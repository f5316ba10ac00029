"""The tensors of a module, and the checkpoints that must be refused."""

from __future__ import annotations

from qserve_core import Checkpoint, CheckpointError, LinearMethod, WeightLoader

from .weight import Exl2Weight

SUFFIXES = ("q_weight", "q_invperm", "q_groups", "q_scale", "q_scale_max")
PADDING = 32  # outputs are rounded up to a multiple of this
# The classes that the converter knows and saves under their Hugging Face names, with their model types.
CONVERTED = {
    "LlamaForCausalLM": "llama", "LLaMAForCausalLM": "llama", "MistralForCausalLM": "mistral",
    "MixtralForCausalLM": "mixtral", "Qwen2ForCausalLM": "qwen2", "Qwen3ForCausalLM": "qwen3",
    "Qwen3MoeForCausalLM": "qwen3_moe", "Phi3ForCausalLM": "phi3", "GemmaForCausalLM": "gemma",
    "Gemma2ForCausalLM": "gemma2", "Gemma3ForCausalLM": "gemma3_text", "Gemma3ForConditionalGeneration": "gemma3_text",
    "CohereForCausalLM": "cohere", "Cohere2ForCausalLM": "cohere2", "GraniteForCausalLM": "granite",
    "Glm4ForCausalLM": "glm4", "Starcoder2ForCausalLM": "starcoder2",
    "LlavaForConditionalGeneration": "llava", "Mistral3ForConditionalGeneration": "mistral3",
}  # fmt: skip
_RENAMED = ("InternLM2ForCausalLM", "DbrxForCausalLM", "GPT2LMHeadModel", "GPTBigCodeForCausalLM", "YiForCausalLM")


def is_exl3(checkpoint: Checkpoint) -> bool:
    settings = checkpoint.config.get("quantization_config")
    labelled = isinstance(settings, dict) and str(settings.get("quant_method")).lower() == "exl3"
    return labelled or any("trellis" in module for module in checkpoint.modules.values())


class Exl2Loader(WeightLoader):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        if is_exl3(checkpoint):
            raise CheckpointError(f"{checkpoint.path}: this is EXL3, which qserve does not read; use an EXL2 version")
        classes = checkpoint.config.get("architectures")
        name = str(classes[0]).rpartition(".")[2] if isinstance(classes, list) and classes else None
        if name in _RENAMED:
            raise CheckpointError(f"{checkpoint.path}: the EXL2 converter stores {name} in a layout of its own")
        if name and name not in CONVERTED:
            raise CheckpointError(
                f"{checkpoint.path}: {name:.200} is not an architecture that the EXL2 converter is known to keep "
                "whole; it converts those as Llama and drops the tensors that Llama lacks"
            )

    def quantized(self, module: str, rows: int, columns: int) -> LinearMethod | None:
        if self.checkpoint.modules.get(module, {}).keys().isdisjoint(SUFFIXES):
            return None
        take, stored = self.checkpoint.take, self.stored_rows(module, "q_weight", rows, PADDING)
        self.checkpoint.ignore(f"{module}.q_perm", f"{module}.q_group_map")
        q_weight = take(f"{module}.q_weight", ["int32"], (None, stored))
        q_scale = take(f"{module}.q_scale", ["int32"], (None, -(-stored // 8)))
        groups = q_scale.shape[0]
        if not 1 <= groups <= columns:
            raise q_scale.error(f"has {groups} groups for {columns} inputs")
        q_invperm = take(f"{module}.q_invperm", ["int32", "int16", "int64"], (columns,))
        q_groups = take(f"{module}.q_groups", ["int16"], (2 * groups,))
        q_scale_max = take(f"{module}.q_scale_max", ["float16"], (groups,))
        return Exl2Weight(rows, columns, q_weight, q_invperm, q_groups, q_scale, q_scale_max)
