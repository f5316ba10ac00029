"""`ChatTemplate`: messages to a prompt."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from qserve_core import RequestError

from ..sandbox.process import Sandbox, SandboxError

_END_MARK = "QSERVE_END_OF_MESSAGE"


class ChatTemplate:
    def __init__(self, sources: Mapping[str, str], special_tokens: Mapping[str, str]) -> None:
        self.sources, self._special_tokens = sources, special_tokens
        self.sandbox = Sandbox("templates", lambda: None)

    def source(self, with_tools: bool = False) -> str:
        """The template's text, which is empty if there is none."""
        return (with_tools and self.sources.get("tool_use")) or self.sources.get("default", "")

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """`variables` are the template's other inputs, such as `tools`."""
        if continue_final_message:
            *earlier, last = messages
            messages = [*earlier, {**last, "content": f"{last.get('content', '')}{_END_MARK} "}]
        text = self._run({
            "tools": None, "documents": None, **self._special_tokens, **(variables or {}),
            "messages": messages, "add_generation_prompt": add_generation_prompt,
        })  # fmt: skip
        if not continue_final_message:
            return text
        before, mark, after = text.rpartition(_END_MARK)
        if not mark:
            raise RequestError("the chat template drops the final message, so it cannot be continued", "messages")
        return before if after.startswith(" ") else before.rstrip()  # as the template trims, or does not

    def _run(self, variables: Mapping[str, Any]) -> str:
        source = self.source(bool(variables["tools"]))
        if not source:
            raise RequestError("this model has no chat template; use raw completions, or give one with --chat-template")
        try:
            question = json.dumps([source, variables])
        except (TypeError, ValueError, RecursionError) as error:
            raise RequestError(f"messages, tools and template arguments must be plain JSON data: {error}") from None
        try:
            return self.sandbox.ask(question)
        except SandboxError as error:
            raise RequestError(f"the chat template failed: {error}", "messages") from None
