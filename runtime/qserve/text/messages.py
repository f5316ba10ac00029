"""OpenAI's messages and tools, checked and put in the shape that chat templates expect."""

from __future__ import annotations

import json
import re
from typing import Any, Literal, NamedTuple

from qserve_core import RequestError

from ..fields import Fields

MAX_TOOLS = 128
_TOOL_NAME = re.compile(r"[A-Za-z0-9_.:-]{1,128}")


class ToolChoice(NamedTuple):
    mode: Literal["none", "auto", "required", "named"]
    functions: dict[str, dict[str, Any]]  # those that may be called, by name


def read_messages(fields: Fields, template: str) -> list[dict[str, Any]]:
    messages = fields.required("messages", list)
    if not messages:
        raise fields.error("messages", "must not be empty")
    return [_message(Fields(message, f"messages[{index}]"), template) for index, message in enumerate(messages)]


def _message(message: Fields, template: str) -> dict[str, Any]:
    role = message.required("role", str)
    message.refuse({"audio": (), "function_call": ()})
    plain = {**message.values, "content": _text(message)}
    plain["role"] = "system" if role == "developer" and role not in template else role
    if reasoning := message.get("reasoning", str, ""):
        plain.setdefault("reasoning_content", reasoning)
    plain.pop("tool_calls", None)  # templates take the mere key as a sign of calls
    if calls := message.get("tool_calls", list, []):
        plain["tool_calls"] = [_past_call(Fields(call, "messages.tool_calls")) for call in calls]
    return plain


def _text(message: Fields) -> str:
    content = message.any("content", "" if message.any("role") == "assistant" else None)
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise message.error("content", "must be a string or a list of text parts")
    texts = []
    for part in content:
        kind = part.get("type", "text") if isinstance(part, dict) else None
        text = part.get("refusal" if kind == "refusal" else "text") if kind else part
        if kind not in (None, "text", "input_text", "output_text", "refusal") or not isinstance(text, str):
            raise message.error("content", "may hold only text parts: this server takes no images, audio or files")
        texts.append(text)
    return "\n".join(texts)


def _past_call(call: Fields) -> dict[str, Any]:
    function = call.section("function")
    arguments = function.any("arguments") or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        raise function.error("arguments", "is not valid JSON") from None
    return {**call.values, "function": {"name": function.required("name", str), "arguments": arguments}}


def read_tool_choice(fields: Fields) -> ToolChoice:
    tools = fields.get("tools", list, [])
    if len(tools) > MAX_TOOLS:
        raise fields.error("tools", f"may hold at most {MAX_TOOLS} tools")
    functions = dict(_function(Fields(tool, f"tools[{index}]")) for index, tool in enumerate(tools))
    choice = fields.any("tool_choice", "auto")
    if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        allowed = fields.section("tool_choice").section("allowed_tools")
        choice, functions = allowed.required("mode", str), _chosen(allowed.required("tools", list), functions)
    elif isinstance(choice, dict):
        return ToolChoice("named", _chosen([choice], functions))
    if choice not in ("none", "auto", "required"):
        raise fields.error("tool_choice", "must be none, auto, required or a named function")
    if choice == "required" and not functions:
        raise fields.error("tool_choice", "needs tools")
    return ToolChoice(choice, functions) if functions and choice != "none" else ToolChoice("none", {})


def _function(tool: Fields) -> tuple[str, dict[str, Any]]:
    if tool.any("type", "function") != "function":
        raise tool.error("type", "must be function")
    function = tool.section("function")
    name = function.required("name", str)
    if not _TOOL_NAME.fullmatch(name):
        raise function.error("name", "must be 1 to 128 letters, digits or _.:-")
    function.get("parameters", dict, None)
    return name, function.values


def _chosen(tools: list[Any], functions: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    names = [_function(Fields(tool, "tool_choice"))[0] for tool in tools]
    if not functions.keys() >= set(names):
        raise RequestError("tool_choice names a function that is not in tools", "tool_choice")
    return {name: functions[name] for name in names}
