"""The sampling fields, which the Python API and every HTTP route read in the same way."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from ..fields import Fields, checked_ids
from .grammar import Grammar, read_grammar

MAX_CHOICES = 128
MAX_LOGPROBS = 20
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 256
GREEDY_BELOW = 1e-5


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """Names and meanings are vLLM's."""

    n: int
    max_tokens: int | None  # None where the request gives none
    min_tokens: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    seed: int | None
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    logit_bias: Mapping[int, float]
    allowed_token_ids: list[int]
    stop: list[str]
    stop_token_ids: list[int]
    ignore_eos: bool
    include_stop_str_in_output: bool
    skip_special_tokens: bool
    logprobs: int | None  # how many of the likeliest tokens to report beside each chosen one
    prompt_logprobs: int | None
    truncate_prompt_tokens: int | None
    cache_salt: str
    grammar: Grammar | None
    shown_tokens: frozenset[int] = frozenset()  # special tokens that stay in the text, for a parser to find


def read_sampling(fields: Fields, vocabulary: int) -> Sampling:
    max_tokens = fields.integer("max_completion_tokens", fields.integer("max_tokens", None, 0), 0)
    temperature = fields.number("temperature", 1.0, 0, 1e6)
    if fields.any("allowed_token_ids") == []:
        raise fields.error("allowed_token_ids", "must not be empty")
    return Sampling(
        n=fields.integer("n", 1, 1, MAX_CHOICES),
        max_tokens=max_tokens,
        min_tokens=fields.integer("min_tokens", 0, 0),
        temperature=temperature if temperature >= GREEDY_BELOW else 0.0,
        top_k=min(max(0, fields.integer("top_k", 0, -1)), vocabulary),
        top_p=fields.number("top_p", 1.0, 0, 1, above=True),
        min_p=fields.number("min_p", 0.0, 0, 1),
        seed=_seed(fields),
        presence_penalty=fields.number("presence_penalty", 0.0, -2, 2),
        frequency_penalty=fields.number("frequency_penalty", 0.0, -2, 2),
        repetition_penalty=fields.number("repetition_penalty", 1.0, 1e-6, 1e6),
        logit_bias=_logit_bias(fields.section("logit_bias"), vocabulary),
        allowed_token_ids=fields.token_ids("allowed_token_ids", vocabulary),
        stop=_stop_strings(fields),
        stop_token_ids=fields.token_ids("stop_token_ids", vocabulary),
        ignore_eos=fields.get("ignore_eos", bool, False),
        include_stop_str_in_output=fields.get("include_stop_str_in_output", bool, False),
        skip_special_tokens=fields.get("skip_special_tokens", bool, True),
        logprobs=_logprobs(fields),
        prompt_logprobs=fields.integer("prompt_logprobs", None, 0, MAX_LOGPROBS),
        truncate_prompt_tokens=fields.integer("truncate_prompt_tokens", None, -1),
        cache_salt=fields.get("cache_salt", str, ""),
        grammar=read_grammar(fields),
    )


def _seed(fields: Fields) -> int | None:
    seed = fields.integer("seed", None, -(2**63), 2**64 - 1)
    return None if seed == -1 else seed  # vLLM and llama-server both read -1 as no seed


def _logprobs(fields: Fields) -> int | None:
    """Completions give a count. Chat gives a switch, and the count in `top_logprobs`."""
    switch, top = fields.any("logprobs", False), fields.integer("top_logprobs", 0, 0, MAX_LOGPROBS)
    if top and switch is not True:
        raise fields.error("top_logprobs", "needs logprobs to be true")
    if isinstance(switch, bool):
        return top if switch else None
    return fields.integer("logprobs", None, 0, MAX_LOGPROBS)


def _logit_bias(bias: Fields, vocabulary: int) -> dict[int, float]:
    keys = [int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 12 else key for key in bias.values]
    ids = checked_ids(keys, vocabulary, "logit_bias")
    return {token: max(-100.0, min(100.0, bias.number(key, 0, -1e300, 1e300))) for token, key in zip(ids, bias.values)}


def _stop_strings(fields: Fields) -> list[str]:
    strings = [fields.any("stop")] if isinstance(fields.any("stop"), str) else fields.get("stop", list, [])
    if len(strings) > MAX_STOP_STRINGS:
        raise fields.error("stop", f"may hold at most {MAX_STOP_STRINGS} strings")
    for string in strings:
        if not isinstance(string, str) or not 0 < len(string) <= MAX_STOP_LENGTH:
            raise fields.error("stop", f"must hold strings of 1 to {MAX_STOP_LENGTH} characters")
        if any("\ud800" <= letter <= "\udfff" for letter in string):
            raise fields.error("stop", "holds a lone surrogate, which is not valid Unicode")
    return strings
