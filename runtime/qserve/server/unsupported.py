"""Fields that other servers honour and this one does not, each with the values that ask for nothing.

Any other value is a 400. Fields that cannot change an answer, such as `user` and `metadata`, are accepted.
"""

from __future__ import annotations

from typing import TypeAlias

_Neutral: TypeAlias = dict[str, tuple[object, ...]]
_OFF, _ONE = (0,), (1,)
_EMPTY: tuple[object, ...] = ("", [], {})

_OPENAI: _Neutral = {
    "audio": (), "function_call": ("none",), "functions": _EMPTY, "modalities": (["text"],), "moderation": (),
    "prediction": (), "prompt_cache_options": _EMPTY, "prompt_cache_retention": ("in_memory", "in-memory"),
    "service_tier": ("auto", "default"), "store": _OFF, "suffix": _EMPTY, "verbosity": ("medium",),
    "web_search_options": (),
}  # fmt: skip
_VLLM: _Neutral = {
    "bad_words": _EMPTY, "chat_template": (), "early_stopping": _OFF, "guided_decoding_backend": ("auto", "guidance"),
    "guided_whitespace_pattern": (), "kv_transfer_params": _EMPTY, "length_penalty": _ONE, "logits_processors": _EMPTY,
    "logprob_token_ids": _EMPTY, "mm_processor_kwargs": _EMPTY, "priority": _OFF, "prompt_embeds": (),
    "repetition_detection": (), "structural_tag": (), "thinking_token_budget": (), "use_beam_search": _OFF,
    "vllm_xargs": _EMPTY,
}  # fmt: skip
_APHRODITE: _Neutral = {
    "custom_token_bans": _EMPTY, "dry_multiplier": _OFF, "dynatemp_max": _OFF, "dynatemp_min": _OFF,
    "epsilon_cutoff": _OFF, "eta_cutoff": _OFF, "mirostat_mode": _OFF, "no_repeat_ngram_size": _OFF, "nsigma": _OFF,
    "sampler_priority": _EMPTY, "skew": _OFF, "smoothing_factor": _OFF, "temperature_last": _OFF, "tfs": _ONE,
    "top_a": _OFF, "typical_p": _ONE, "xtc_probability": _OFF,
}  # fmt: skip
_LLAMA_SERVER: _Neutral = {
    "dynatemp_range": _OFF, "grammar": _EMPTY, "json_schema": (), "lora": _EMPTY, "mirostat": _OFF, "n_predict": (-1,),
    "n_probs": _OFF, "repeat_penalty": _ONE, "samplers": (), "tfs_z": _ONE, "top_n_sigma": (-1, 0),
}  # fmt: skip

UNSUPPORTED = _OPENAI | _VLLM | _APHRODITE | _LLAMA_SERVER | {"tool_prompt": _EMPTY}
CHAT_ONLY: _Neutral = {"messages": (), "tools": _EMPTY, "tool_choice": ("none",), "chat_template_kwargs": _EMPTY}
COMPLETIONS_ONLY: _Neutral = {"echo": _OFF, "prompt": ()}
TGI_UNSUPPORTED: _Neutral = {"adapter_id": (), "best_of": _ONE, "typical_p": _ONE, "watermark": _OFF}
