"""The tokenizer, stop tokens and chat templates that a file holds."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors

from qserve_core import Array, TokenType, Vocabulary, sentencepiece_tokenizer, whole_tokens

from .metadata import Metadata
from .pretokenizers import SPLITTINGS

MAX_CHARACTERS = 1 << 23
MAX_RESPELT = 256  # each costs a regular expression for every decoded token
_ASK = "name the original tokenizer with --tokenizer"
_TEMPLATE = "tokenizer.chat_template"
_SPECIAL_KEYS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
_STOP_KEYS = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
# Conversion keeps one end-of-text id, so the others are known by their text.
_STOP_TEXTS = {
    "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>", "<end_of_turn>", "<eos>",
    "<EOT>", "_<EOT>", "[EOT]", "[EOS]", "<|return|>", "<|call|>", "<end_of_utterance>", "<｜end▁of▁sentence｜>",
    "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>",
}  # fmt: skip


def read_vocabulary(metadata: Metadata, notes: list[str]) -> Vocabulary:
    keys = metadata.under("tokenizer.ggml")
    model = keys.get("model", str, "no_vocab")
    if model not in ("llama", "gpt2"):
        raise keys.error("model", f"is {model!r:.60}, a kind of tokenizer that cannot be read; {_ASK}")
    tokens = keys.strings("tokens")
    if sum(map(len, tokens)) > MAX_CHARACTERS:
        raise keys.error("tokens", f"hold more than {MAX_CHARACTERS} characters")
    types = keys.numbers("token_type", len(tokens)) if "token_type" in keys else np.full(len(tokens), TokenType.NORMAL)
    ids = _distinct_ids(tokens)
    named = _named_ids(keys, len(tokens), _SENTENCEPIECE_IDS if model == "llama" else {})
    stops = _stop_ids(ids, types, named)
    types = types.copy()
    types[[*stops, *([named["bos"]] if "bos" in named else [])]] = TokenType.CONTROL
    if model == "llama":
        tokenizer, adds_bos = _sentencepiece(metadata, tokens, types), True
    else:
        splitting, whole = SPLITTINGS[_splitting_name(metadata, ids, notes)], whole_tokens(tokens, types)
        tokenizer, adds_bos = Tokenizer(_byte_pairs(keys, ids, splitting.whole_words)), splitting.adds_bos
        tokenizer.pre_tokenizer, tokenizer.decoder = splitting.pre_tokenizer(), _byte_decoder(whole)
        tokenizer.add_tokens(whole)
    added = [
        name for name, default in (("bos", adds_bos), ("eos", False)) if keys.get(f"add_{name}_token", bool, default)
    ]
    tokenizer.post_processor = _framing({name: named[name] for name in added if name in named}, tokens)
    specials = {variable: tokens[named[name]] for variable, name in _SPECIAL_KEYS.items() if name in named}
    return Vocabulary(tokenizer, specials, _templates(metadata), stops)


def _distinct_ids(tokens: list[str]) -> dict[str, int]:
    """The id of each text. A token that repeats an earlier one gets a filler's name, so every id has a text."""
    ids = dict(zip(tokens, range(len(tokens))))
    if len(ids) < len(tokens) or "" in ids:
        ids = {}
        for index, token in enumerate(tokens):
            while not token or token in ids:
                token = f"[PAD{index}]{token}"
            tokens[index], ids[token] = token, index
    return ids


def _named_ids(keys: Metadata, count: int, defaults: dict[str, int]) -> dict[str, int]:
    """As in llama.cpp, an id outside the vocabulary means that there is no such token."""
    names = (*_SPECIAL_KEYS.values(), *_STOP_KEYS)
    ids = {name: keys.get(f"{name}_token_id", int, defaults.get(name, -1)) for name in names}
    return {name: index for name, index in ids.items() if 0 <= index < count}


def _stop_ids(ids: dict[str, int], types: Array, named: dict[str, int]) -> frozenset[int]:
    texts = _STOP_TEXTS & ids.keys()
    if {"<|return|>", "<|call|>"} <= texts:  # there it ends a message within a turn
        texts.discard("<|end|>")
    if "</s>" in ids and types[ids["</s>"]] == TokenType.CONTROL:  # elsewhere it is plain HTML
        texts.add("</s>")
    return frozenset({ids[text] for text in texts} | {named[name] for name in _STOP_KEYS if name in named})


def _sentencepiece(metadata: Metadata, tokens: list[str], types: Array) -> Tokenizer:
    keys = metadata.under("tokenizer.ggml")
    scores = keys.numbers("scores", len(tokens)) if "scores" in keys else -np.arange(len(tokens))
    tokenizer = sentencepiece_tokenizer(
        tokens, scores.tolist(), types.tolist(), keys.get("add_space_prefix", bool, True)
    )
    name = metadata.get("general.name", str, "").lower()
    if "phi-3" in name or "phi3" in name:  # its special tokens swallow the whitespace after them
        tokenizer.add_tokens(
            [
                AddedToken(token.content, rstrip=True, normalized=False, special=token.special)
                for token in whole_tokens(tokens, types)
                if token.content not in ("<s>", "<unk>", "<|endoftext|>")
            ]
        )
    return tokenizer


def _splitting_name(metadata: Metadata, ids: dict[str, int], notes: list[str]) -> str:
    key = "tokenizer.ggml.pre"
    name = metadata.get(key, str, "default")
    if name in SPLITTINGS:
        return name
    if name != "default":
        raise metadata.error(key, f"is {name!r:.60}, a pre-tokenizer that is not known; {_ASK}")
    # Files from before May 2024 name none, and a generic one would split numbers wrongly.
    by_architecture = {"qwen2": "qwen2", "qwen2moe": "qwen2", "command-r": "command-r"}
    is_llama3 = len(ids) == 128256 and "<|begin_of_text|>" in ids
    guess = "llama-bpe" if is_llama3 else by_architecture.get(metadata.get("general.architecture", str, ""))
    if guess is None:
        raise metadata.error(key, f"does not say how to split text; {_ASK}")
    notes.append(f"the file names no pre-tokenizer; its vocabulary is that of {guess}")
    return guess


def _byte_pairs(keys: Metadata, ids: dict[str, int], whole_words: bool) -> models.BPE:
    merges: list[Any] = [tuple(merge.split(" ", 1)) for merge in keys.strings("merges")]
    try:
        return models.BPE(ids, merges, ignore_merges=whole_words)
    except Exception as error:  # the library has no narrower class
        raise keys.error("merges", f"do not fit the tokens: {error!s:.200}") from None


def _byte_decoder(whole: Sequence[AddedToken]) -> decoders.Decoder:
    """Whole tokens are plain text, so one such as "ü" is respelt before it can be mistaken for the byte alphabet."""
    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str
    texts = [token.content for token in whole if not token.content.isascii() and alphabet.issuperset(token.content)]
    steps = [decoders.Replace(Regex(rf"\A{re.escape(text)}\z"), to_bytes(text)[0][0]) for text in texts[:MAX_RESPELT]]
    return decoders.Sequence([*steps, decoders.ByteLevel()]) if steps else decoders.ByteLevel()


def _framing(added: dict[str, int], tokens: Sequence[str]) -> processors.TemplateProcessing:
    template = [piece for piece in ("bos", "$A", "eos") if piece == "$A" or piece in added]
    specials = [{"id": name, "ids": [index], "tokens": [tokens[index]]} for name, index in added.items()]
    return processors.TemplateProcessing(single=template, special_tokens=specials)


def _templates(metadata: Metadata) -> dict[str, str]:
    keys = [key for key in metadata.values if key == _TEMPLATE or key.startswith(f"{_TEMPLATE}.")]
    return {key[len(_TEMPLATE) + 1 :] or "default": metadata.get(key, str) for key in keys}
