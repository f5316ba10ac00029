"""How each `tokenizer.ggml.pre` splits text before byte-level BPE."""

from __future__ import annotations

from dataclasses import dataclass

from tokenizers import Regex, pre_tokenizers

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_THREE_DIGITS = "[0-9][0-9][0-9]"


def _words(number: str) -> str:
    return rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(ending: str, number: str) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


@dataclass(frozen=True)
class Splitting:
    patterns: tuple[str, ...]  # each splits the pieces that those before it left
    whole_words: bool = False  # whether a piece that is a token is taken without merging
    adds_bos: bool = False  # unless the file says otherwise

    def pre_tokenizer(self) -> pre_tokenizers.PreTokenizer:
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self.patterns]
        return pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


_LLAMA3 = _words(r"\p{N}{1,3}")
_GROUPS = {
    "llama-bpe llama3 llama-v3 falcon3 pixtral lfm2": Splitting((_LLAMA3,), whole_words=True, adds_bos=True),
    "dbrx smaug-bpe glm4 chatglm-bpe": Splitting((_LLAMA3,)),
    "qwen2 deepseek-r1-qwen stablelm2 megrez": Splitting((_words(r"\p{N}"),)),
    "tekken": Splitting((_cased_words("", r"\p{N}"),), whole_words=True, adds_bos=True),
    "gpt-4o llama4": Splitting((_cased_words(f"{_CONTRACTION}?", r"\p{N}{1,3}"),)),
    "gpt-2 mpt phi-2 olmo jais": Splitting((_GPT2,)),
    "starcoder refact smollm command-r codeshell exaone": Splitting((r"\p{N}", _GPT2)),
    "falcon": Splitting((r"[\p{P}\$\+<=>\^~\|`]+", _GPT2, _THREE_DIGITS)),
    "deepseek-coder": Splitting((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", r"\p{N}")),
}
SPLITTINGS = {name: splitting for names, splitting in _GROUPS.items() for name in names.split()}
