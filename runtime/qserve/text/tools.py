"""The ways in which models write tool calls, and the grammars that hold them to one."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Convention:
    """Calls are `start`, then each one's `head`, arguments and `tail` with `separator` between, then `end`."""

    markers: tuple[str, ...]  # the first announces calls; any may be a special token
    head: str  # NAME stands for the function's
    tail: str
    separator: str | None  # None if the template can hold only one call in a turn
    start: str = ""
    end: str = ""
    bare: bool = False  # whether a reply that starts with a JSON object may be a call with no marker
    id_prefix: str = "call_"  # Mistral's templates insist on nine letters and digits


_HEAD = '{"name": "NAME", "arguments": '
CONVENTIONS = {
    "hermes": Convention(("<tool_call>", "</tool_call>"), "<tool_call>\n" + _HEAD, "}\n</tool_call>", "\n"),
    "llama3_json": Convention(("<|python_tag|>",), '{"name": "NAME", "parameters": ', "}", None, bare=True),
    "mistral": Convention(("[TOOL_CALLS]",), _HEAD, "}", ", ", start="[TOOL_CALLS][", end="]", id_prefix=""),
    "mistral_args": Convention(("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"), "[TOOL_CALLS]NAME[ARGS]", "", "", id_prefix=""),
}
PLAIN = Convention((), _HEAD, "}", "\n", bare=True)  # forced on a model that has no convention


def choose_convention(template: str, name: str | None = None) -> Convention | None:
    """The named convention, or else the one that the template shows. As in vLLM, `mistral` names both of Mistral's."""
    if name == "mistral" or (not name and "[TOOL_CALLS]" in template):
        return CONVENTIONS["mistral_args" if "[ARGS]" in template else "mistral"]
    if name:
        return CONVENTIONS[name]
    if "<tool_call>" in template:  # some templates put XML, not JSON, between the same tags
        return None if "<function=" in template or "<arg_key>" in template else CONVENTIONS["hermes"]
    if "<|python_tag|>" in template or ("<|start_header_id|>" in template and "tools" in template):
        return CONVENTIONS["llama3_json"]
    return None


def call_rules(
    convention: Convention, schemas: Mapping[str, str], token_ids: Mapping[str, int], several: bool, announced: bool
) -> str:
    """Lark rules in which `calls` is one or more calls. If `announced`, the first marker has been written already."""
    tokens = [marker for marker in convention.markers if marker in token_ids]

    def literal(text: str) -> str:
        parts = re.split(f"({'|'.join(map(re.escape, tokens))})", text) if tokens else [text]
        return " ".join(f"<[{token_ids[part]}]>" if part in tokens else json.dumps(part) for part in parts if part)

    def choice(head: str) -> str:
        return " | ".join(
            f"{literal(head.replace('NAME', name))} arguments_{index} {literal(convention.tail)}"
            for index, name in enumerate(schemas)
        )

    opening = convention.start + convention.head
    opening = opening.removeprefix(convention.markers[0]) if announced else opening
    more = (
        f"({choice(convention.separator + convention.head)})*" if several and convention.separator is not None else ""
    )
    rules = [f"calls: ({choice(opening)}) {more} {literal(convention.end)}"]
    return "\n".join(rules + [f"arguments_{index}: %json {schema}" for index, schema in enumerate(schemas.values())])
