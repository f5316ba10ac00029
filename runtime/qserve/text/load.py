"""Finding a model's tokenizer."""

from __future__ import annotations

import os
from dataclasses import replace

from qserve_core import CheckpointError, Vocabulary, read_json

from .. import hub
from ..source import Source, open_source
from .folder import TOKENIZER_FILES, declared_stop_ids, read_vocabulary, tokenizer_file
from .tokenizer import Tokenizer


def load_tokenizer(model: str | os.PathLike[str], revision: str | None = None) -> Tokenizer:
    """The tokenizer of a folder, a file or a Hub repo. No weights are read."""
    return Tokenizer(_vocabulary_at(model, revision))


def source_tokenizer(source: Source, override: str | None = None) -> Tokenizer:
    """The tokenizer that an open checkpoint is served with. Its own stop tokens hold under an override too."""
    if override is None:
        return Tokenizer(_own_vocabulary(source))
    vocabulary, path = _vocabulary_at(override, None), source.checkpoint.path
    own = declared_stop_ids(source.loader.config(), read_json(path / "generation_config.json"))
    return Tokenizer(replace(vocabulary, stop_ids=vocabulary.stop_ids | own))


def _vocabulary_at(model: str | os.PathLike[str], revision: str | None) -> Vocabulary:
    path = hub.fetch(model, revision, weights=False)
    file = path if path.is_file() and path.suffix in (".json", ".model") else tokenizer_file(path)
    return read_vocabulary(file) if file else _own_vocabulary(open_source(path))


def _own_vocabulary(source: Source) -> Vocabulary:
    if vocabulary := source.loader.vocabulary():
        return vocabulary
    path = source.checkpoint.path
    file = tokenizer_file(path if path.is_dir() else path.parent)
    if not file:
        raise CheckpointError(f"{path}: there is no {' or '.join(TOKENIZER_FILES)}; name a tokenizer with --tokenizer")
    return read_vocabulary(file)
