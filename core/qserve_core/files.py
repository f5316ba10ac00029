"""Reading a checkpoint's files, with errors that name the file."""

from __future__ import annotations

import json
import mmap
import re
from pathlib import Path
from typing import Any

from .errors import CheckpointError

MAX_JSON_BYTES = 100 << 20
MAX_JSON_ITEMS = 1_500_000  # a parsed item takes far more memory than its text
_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.\w+)")


def map_file(path: Path) -> mmap.mmap:
    """Map a file read-only. Empty files and Git LFS pointers are refused."""
    try:
        if not path.is_file():
            raise CheckpointError(f"{path}: the file is missing")
        with path.open("rb") as file:
            content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except ValueError:
        raise CheckpointError(f"{path}: the file is empty; download it again") from None
    except OSError as error:
        raise CheckpointError(f"{path}: {error.strerror}") from None
    if content[:23] == b"version https://git-lfs":
        raise CheckpointError(f"{path}: this is a Git LFS pointer, not the file itself; run `git lfs pull`")
    return content


def parse_json(data: bytes | mmap.mmap, source: Path) -> dict[str, Any]:
    """The JSON object in `data`."""
    if len(data) > MAX_JSON_BYTES:
        raise CheckpointError(f"{source}: more than {MAX_JSON_BYTES >> 20} MiB of JSON")
    text = data[:]
    if sum(map(text.count, b",[{")) > MAX_JSON_ITEMS:
        raise CheckpointError(f"{source}: more than {MAX_JSON_ITEMS} items of JSON")
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{source}: not valid JSON ({error})") from None
    if not isinstance(content, dict):
        raise CheckpointError(f"{source}: expected a JSON object")
    return content


def read_json(path: Path) -> dict[str, Any]:
    """The JSON object in a file, or an empty one if there is no such file."""
    return parse_json(map_file(path), path) if path.exists() else {}


def part_names(name: str) -> list[str]:
    """The names of all the parts, if `name` is like `x-00002-of-00003.ext`; otherwise just `name`."""
    match = _PART.fullmatch(name)
    if not match or not 0 < int(match[2]) <= int(match[3]):
        return [name]
    return [f"{match[1]}-{part:05}-of-{match[3]}{match[4]}" for part in range(1, int(match[3]) + 1)]
