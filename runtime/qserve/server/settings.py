"""What a server is started with, beyond its model."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    names: tuple[str, ...]  # of the model; the first is the one that answers carry
    check_names: bool = False  # whether a request for any other model is refused
    api_keys: tuple[str, ...] = field(default=(), repr=False)
    allowed_origins: tuple[str, ...] = ()
    tool_call_parser: str | None = None  # by default it follows from the chat template
    max_body_bytes: int = 8 << 20
    max_queued: int = 1024  # sequences that wait for their first step
    drain_seconds: float = 60.0
