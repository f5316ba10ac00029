"""The tokenizer of a Hugging Face folder, read as transformers reads it."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from qserve_core import CheckpointError, Vocabulary, map_file, read_json
from qserve_core.vocabulary import TokenType, sentencepiece_tokenizer

TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")  # the first that exists is read
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_PROBE = "Unquestionably,  the 1234 naïve ﬁsh-mongers\ntokenized everything (internationally)."
_QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def tokenizer_file(folder: Path) -> Path | None:
    return next((folder / name for name in TOKENIZER_FILES if (folder / name).exists()), None)


def declared_stop_ids(*configs: Mapping[str, Any]) -> frozenset[int]:
    values = [config.get("eos_token_id") for config in configs]
    return frozenset(
        token for value in values for token in (value if isinstance(value, list) else [value]) if type(token) is int
    )


def read_vocabulary(file: Path) -> Vocabulary:
    """The tokenizer in `file`, with the settings and templates that lie beside it."""
    try:
        return _read_vocabulary(file)
    except CheckpointError:
        raise
    except Exception as error:  # tokenizers raises plain exceptions
        raise CheckpointError(f"{file}: the tokenizer or its settings cannot be read: {error!s:.200}") from None


def _read_vocabulary(file: Path) -> Vocabulary:
    folder = file.parent
    config = read_json(folder / "tokenizer_config.json")
    added = config.get("added_tokens_decoder")
    if added is None:  # the layout before transformers 4.34
        config |= {key: value for key, value in read_json(folder / "special_tokens_map.json").items() if value}
        added = {index: text for text, index in read_json(folder / "added_tokens.json").items()}

    if file.suffix == ".model":
        tokenizer, special = _sentencepiece(file)
    elif file.name == "vocab.json":
        tokenizer, special = _byte_pairs(file, config), {}
    else:
        tokenizer, special = Tokenizer.from_str(_json_text(map_file(file)[:])), {}
    tokenizer.no_truncation()
    tokenizer.no_padding()

    special |= {key: _content(value) for key, value in config.items() if key.endswith("_token") and _is_token(value)}
    extra = config.get("extra_special_tokens") or config.get("additional_special_tokens") or []
    named = [*special.values(), *map(_content, extra.values() if isinstance(extra, dict) else extra)]
    _add_tokens(tokenizer, [added[index] for index in sorted(added, key=int)], named)
    if file.suffix == ".model" or file.name == "vocab.json":  # tokenizer.json has a post-processor, which decides
        _add_ends(tokenizer, special, config.get("add_bos_token", file.suffix == ".model"), config.get("add_eos_token"))

    stop_ids = declared_stop_ids(
        read_json(folder / "generation_config.json"),
        read_json(folder / "config.json"),
        {"eos_token_id": tokenizer.token_to_id(special.get("eos_token", ""))},
    )
    return Vocabulary(tokenizer, special, _templates(folder, config), stop_ids)


def _json_text(data: bytes) -> str:
    return data.decode(json.detect_encoding(data))  # as `json.loads` reads the other files


def _text(path: Path) -> str:
    map_file(path).close()  # names an empty file or a Git LFS pointer
    return path.read_text(encoding="utf-8-sig")


def _sentencepiece(file: Path) -> tuple[Tokenizer, dict[str, str]]:
    """The tokenizer, and the special tokens that the file itself names."""
    import sentencepiece

    model = sentencepiece.SentencePieceProcessor(model_proto=map_file(file)[:])
    ids = list(range(model.get_piece_size()))
    tokens, scores = model.id_to_piece(ids), model.get_score(ids)
    types = [TokenType.NORMAL] * len(ids)
    for index in (index for index in ids if scores[index] == 0 and len(tokens[index]) > 1):
        # The library does not tell which pieces are user-defined, but only they survive when every merge is dropped.
        if index in model.encode(tokens[index], enable_sampling=True, alpha=1.0):
            types[index] = TokenType.USER_DEFINED
    for kind in (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.UNUSED, TokenType.BYTE):
        types = [kind if hit else known for known, hit in zip(types, getattr(model, f"is_{kind.name.lower()}")(ids))]
    tokenizer = sentencepiece_tokenizer(tokens, scores, types, model.normalize("a").startswith("▁"))
    if tokenizer.encode(_PROBE).ids != model.encode(_PROBE):
        raise CheckpointError(f"{file}: only plain BPE models can be read this way; give --tokenizer a tokenizer.json")
    roles = {"bos_token": model.bos_id(), "eos_token": model.eos_id(), "unk_token": model.unk_id()}
    return tokenizer, {role: tokens[index] for role, index in roles.items() if index >= 0}


def _byte_pairs(file: Path, config: Mapping[str, Any]) -> Tokenizer:
    """vocab.json and merges.txt do not say how text is split into words; only the tokenizer's class does."""
    kind = str(config.get("tokenizer_class") or read_json(file.with_name("config.json")).get("model_type"))
    if not kind.lower().startswith(("gpt2", "qwen")):
        raise CheckpointError(f"{file}: how a {kind:.50} splits words is not known; give --tokenizer a tokenizer.json")
    tokenizer = Tokenizer(models.BPE.from_file(str(file), str(file.with_name("merges.txt"))))
    prefix_space = bool(config.get("add_prefix_space"))
    if kind.lower().startswith("qwen"):
        tokenizer.normalizer = normalizers.NFC()
        words = pre_tokenizers.Split(Regex(_QWEN2_WORDS), "isolated")
        letters = pre_tokenizers.ByteLevel(add_prefix_space=prefix_space, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, letters])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=prefix_space)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _is_token(value: object) -> bool:
    return bool(value) and (isinstance(value, str) or (isinstance(value, dict) and "content" in value))


def _content(token: str | Mapping[str, Any]) -> str:
    return token if isinstance(token, str) else str(token["content"])


def _add_tokens(tokenizer: Tokenizer, listed: list[Any], named: list[str]) -> None:
    """Add the tokens that only the settings have. `listed` is in id order, and `named` are the special ones."""
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    missing = []
    for token in [*listed, *named]:
        content = _content(token)
        if content not in known:
            known.add(content)
            flags = {flag: token[flag] for flag in _TOKEN_FLAGS if isinstance(token, dict) and flag in token}
            missing.append(AddedToken(content, **flags | ({"special": True} if content in named else {})))
    tokenizer.add_tokens(missing)


def _add_ends(tokenizer: Tokenizer, special: Mapping[str, str], add_bos: object, add_eos: object) -> None:
    ends = {
        name: tokenizer.token_to_id(special[name])
        for name, wanted in (("bos_token", add_bos), ("eos_token", add_eos))
        if wanted and name in special
    }
    single = [part for part in ("bos_token", "$A", "eos_token") if part == "$A" or part in ends]
    tokenizer.post_processor = processors.TemplateProcessing(single=single, special_tokens=list(ends.items()))


def _templates(folder: Path, config: Mapping[str, Any]) -> dict[str, str]:
    files = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    if (usual := folder / "chat_template.jinja").exists():
        files["default"] = usual
    if files:
        return {name: _text(path) for name, path in files.items()}
    stored = config.get("chat_template") or read_json(folder / "chat_template.json").get("chat_template") or {}
    if isinstance(stored, list):
        stored = {entry["name"]: entry["template"] for entry in stored}
    return {"default": stored} if isinstance(stored, str) else {name: str(text) for name, text in stored.items()}
