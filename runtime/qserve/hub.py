"""From the name of a model to a local path, fetching from the Hugging Face Hub only the files that are needed."""

from __future__ import annotations

import difflib
import glob
import logging
import os
import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath
from typing import Any

from qserve_core import CheckpointError, QServeError, installed_plugins, part_names, read_json
from qserve_core.folder import INDEX_NAMES, WEIGHT_SUFFIXES, choose_weight_files

log = logging.getLogger("qserve")

LISTING_SECONDS = 10
_REPO = re.compile(r"(?P<id>\w[\w.-]*(?:/\w[\w.-]*)?)(?::(?P<name>[^\\]+))?")
_SETTINGS = re.compile(r"[^/]+\.(json|jinja|model|tiktoken)|merges\.txt|additional_chat_templates/[^/]+\.jinja")
_TOKENIZERS = {"tokenizer.json", "tokenizer.model", "vocab.json"}


class _NoListingError(QServeError):
    """Neither the Hub nor the cache has this revision of the repo."""


def fetch(model: str | os.PathLike[str], revision: str | None = None, weights: bool = True) -> Path:
    """The path of a folder, a file, a Hub repo, or `repo:NAME`, where NAME picks one file of many or a branch.

    Without `weights`, a repo's weight files are fetched only if the tokenizer is inside them.
    """
    text = os.fspath(model)
    path = Path(os.path.expanduser(text))
    if text and os.path.lexists(path):
        if revision:
            raise QServeError(f"{path} is a local path, and a revision applies to Hub repos only")
        return path
    match = _REPO.fullmatch(text) if isinstance(model, str) else None
    if not match or _names_a_file(Path(match["id"])):
        raise CheckpointError(f"{text or repr(text)}: no such file or folder{_suggestion(path)}")
    if match["name"]:
        return _fetch_named(match["id"], match["name"], revision, weights)
    return _Repo(match["id"], revision).fetch(weights)


def _names_a_file(path: Path) -> bool:
    suffixes = [plugin.format.file_suffix for plugin in installed_plugins().plugins.values()]
    return path.suffix in (*WEIGHT_SUFFIXES, ".json", *suffixes) and os.path.isdir(path.parent)


def _suggestion(path: Path) -> str:
    siblings = glob.glob("*", root_dir=path.parent) if os.path.isdir(path.parent) else []
    near = difflib.get_close_matches(path.name, siblings, 1, cutoff=0.8)
    return f"; did you mean {path.with_name(near[0])}?" if near else ""


def _fetch_named(repo_id: str, name: str, revision: str | None, weights: bool) -> Path:
    try:
        repo = _Repo(repo_id, revision)
    except _NoListingError:
        if revision:
            raise
        return _Repo(repo_id, name).fetch(weights)  # the cache may hold that branch alone
    if matches := _matching(repo.single_files(), name):
        return repo.fetch_one_of(matches)
    if not revision:
        try:
            return _Repo(repo_id, name).fetch(weights)
        except _NoListingError:
            pass
    raise repo.needs_choice(f"has nothing named {name}", [*repo.single_files(), *repo.branches()])


def _matching(files: Collection[str], name: str) -> list[str]:
    """The files that `name` spells in full, or else those that have it as a word, so that F16 is not BF16."""
    exact = [file for file in files if name in (*part_names(file), PurePosixPath(file).name, PurePosixPath(file).stem)]
    word = re.compile(rf"(?<![a-z0-9]){re.escape(name)}(?!\w)", re.IGNORECASE)
    return exact or [file for file in files if word.search(file)]


def _reason(error: Exception) -> str:
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return "the repo is gated; accept its terms on the Hub, and run `hf auth login`"
    if isinstance(error, errors.RevisionNotFoundError):
        return "the repo has no such revision"
    if isinstance(error, errors.RepositoryNotFoundError):
        return "the Hub has no such repo, or it is private and needs `hf auth login`"
    return f"{type(error).__name__}: {' '.join(str(error).split()):.200}"


class _Repo:
    """One revision of a repo: as the Hub lists it, or failing that, as much of it as the cache holds."""

    def __init__(self, repo_id: str, revision: str | None) -> None:
        from huggingface_hub import model_info

        self.id, self.revision = repo_id, revision
        self._cached: Path | None = None
        self._obstacle = ""
        try:
            listing = model_info(repo_id, revision=revision, timeout=LISTING_SECONDS).siblings or []
            self.files = sorted(file.rfilename for file in listing)
        except Exception as error:  # the client raises its transport's errors too, which differ between releases
            self._obstacle = _reason(error)
            self._cached = cached = self._cached_folder()
            self.files = sorted(file.relative_to(cached).as_posix() for file in cached.rglob("*") if file.is_file())
            log.info("using the cached files of %s (%s)", repo_id, self._obstacle)

    def _cached_folder(self) -> Path:
        from huggingface_hub import snapshot_download

        try:
            return Path(snapshot_download(self.id, revision=self.revision, local_files_only=True, allow_patterns=[]))
        except (OSError, ValueError):
            if self.revision:
                raise _NoListingError(f"cannot fetch revision {self.revision} of {self.id}: {self._obstacle}") from None
            problem = f"no such file or folder, and it cannot be fetched from the Hub: {self._obstacle}"
            raise _NoListingError(f"{self.id}: {problem}{_suggestion(Path(self.id))}") from None

    def single_files(self) -> list[str]:
        """The first part of each model that is kept in a plugin's own container."""
        formats = [plugin.format for plugin in installed_plugins().plugins.values()]
        models = (
            part_names(file)[0]
            for file in self.files
            for kind in formats
            if kind.file_suffix and file.endswith(kind.file_suffix)
            if not any(word in file.lower() for word in kind.side_files)
        )
        return list(dict.fromkeys(models))

    def branches(self) -> list[str]:
        """The other branches, as far as they can be listed: they only add to an error's message."""
        from huggingface_hub import list_repo_refs

        try:
            refs = [] if self._cached or self.revision else list_repo_refs(self.id).branches
        except Exception:  # as in __init__
            return []
        return sorted(ref.name for ref in refs if ref.name != "main")

    def needs_choice(self, problem: str, choices: list[str]) -> CheckpointError:
        offline = f" in the cache, and the Hub did not answer ({self._obstacle})" if self._cached else ""
        advice = f"; choose with {self.id}:NAME from {', '.join(choices)}" if choices else ""
        return CheckpointError(f"{self.id} {problem}{offline}{advice}")

    def fetch(self, weights: bool) -> Path:
        top = [file for file in self.files if "/" not in file]
        settings = [file for file in self.files if _SETTINGS.fullmatch(file)]
        if not weights and _TOKENIZERS.intersection(top):
            return self._download(settings)
        if "config.json" in top and choose_weight_files(top, {}, []):
            folder = self._download(settings)
            indexes = {name: read_json(folder / name) for name in INDEX_NAMES if name in top}
            code = [file for file in top if file.endswith(".py") and "auto_map" in read_json(folder / "config.json")]
            return self._download([*settings, *code, *choose_weight_files(top, indexes, [])]) if weights else folder
        if models := self.single_files():
            return self.fetch_one_of(models)
        raise self.needs_choice(f"has no {'model' if weights else 'tokenizer'}", self.branches())

    def fetch_one_of(self, models: list[str]) -> Path:
        if len(models) > 1:
            raise self.needs_choice("has several models", models)
        return self._download(part_names(models[0])) / models[0]

    def _download(self, files: list[str]) -> Path:
        """The folder that now holds the files. Progress bars show on a terminal only."""
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils.tqdm import tqdm

        class Bar(tqdm):
            def __init__(self, *args: Any, **kwargs: Any) -> None:
                super().__init__(*args, **kwargs | {"disable": None, "leave": False})  # type: ignore[no-untyped-call]

        if self._cached:
            return self._cached
        patterns = [glob.escape(file) for file in files]
        try:
            return Path(snapshot_download(self.id, revision=self.revision, allow_patterns=patterns, tqdm_class=Bar))
        except Exception as error:  # as in __init__
            raise CheckpointError(f"cannot download {self.id}: {_reason(error)}") from None
