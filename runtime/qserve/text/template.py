"""`ChatTemplate`: messages to a prompt. The rendering happens in sandbox.py's process."""

from __future__ import annotations

import contextlib
import json
import subprocess
import sys
import threading
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from qserve_core import RequestError

MAX_SECONDS = 2
MAX_MEMORY = 768 << 20
MAX_CHARACTERS = 16 << 20
_END_MARK = "QSERVE_END_OF_MESSAGE"


class _Sandbox:
    def __init__(self) -> None:
        program = [sys.executable, "-P", str(Path(__file__).with_name("sandbox.py"))]
        limits = map(str, (MAX_SECONDS, MAX_MEMORY, MAX_CHARACTERS))
        self.process = subprocess.Popen(
            [*program, *limits], stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )
        self.close = weakref.finalize(self, self._end, self.process)

    def ask(self, question: str) -> dict[str, str]:
        assert self.process.stdin and self.process.stdout
        line = b""
        try:
            with contextlib.suppress(OSError):
                self.process.stdin.write(question.encode() + b"\n")
                self.process.stdin.flush()
                line = self.process.stdout.readline()
        finally:
            if not line.endswith(b"\n"):  # it ended, or we were interrupted and its answer would reach the next caller
                self.close()
        return json.loads(line) if self.close.alive else {"error": f"it did not finish within {MAX_SECONDS} s"}

    @staticmethod
    def _end(process: subprocess.Popen[bytes]) -> None:
        with contextlib.suppress(OSError), process:
            process.kill()


class ChatTemplate:
    def __init__(self, sources: Mapping[str, str], special_tokens: Mapping[str, str]) -> None:
        self.sources, self._special_tokens = sources, special_tokens
        self._sandbox: _Sandbox | None = None
        self._lock = threading.Lock()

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

    def close(self) -> None:
        """End the sandbox's process. The next rendering starts another."""
        if self._sandbox:
            self._sandbox.close()

    def _run(self, variables: Mapping[str, Any]) -> str:
        source = self.source(bool(variables["tools"]))
        if not source:
            raise RequestError("this model has no chat template; use raw completions, or give one with --chat-template")
        try:
            question = json.dumps([source, variables])
        except (TypeError, ValueError, RecursionError) as error:
            raise RequestError(f"messages, tools and template arguments must be plain JSON data: {error}") from None
        with self._lock:
            if not self._sandbox or self._sandbox.process.poll() is not None:
                self._sandbox = _Sandbox()
            answer = self._sandbox.ask(question)
        if "error" in answer:
            raise RequestError(f"the chat template failed: {answer['error']}", "messages")
        return answer["text"]
