"""The entries of `choices` in OpenAI's answers. Each class serves one sequence, whole or part by part."""

from __future__ import annotations

from typing import Any

from ..engine.logits import Logprobs
from ..engine.output import Completion, Utf8Decoder
from ..engine.sampling import Sampling
from ..fields import Fields
from ..text.reply import ToolCall
from ..text.tokenizer import Tokenizer


class Choice:
    """Holds vLLM's additions, which both routes share."""

    def __init__(self, tokenizer: Tokenizer, sampling: Sampling, fields: Fields) -> None:
        self._tokenizer, self._sampling, self._pieces = tokenizer, sampling, tokenizer.pieces()
        self._with_ids = fields.get("return_token_ids", bool, False)
        self._names_as_ids = fields.get("return_tokens_as_token_ids", bool, False)
        self._with_prompt_logprobs = fields.any("prompt_logprobs") is not None
        self._first = True

    def render(self, part: Completion, streaming: bool) -> dict[str, Any]:
        choice = {"index": part.index, **self._body(part, streaming), "finish_reason": part.finish_reason}
        if part.finish_reason:
            choice["stop_reason"] = part.stop_reason
        if self._with_ids:
            choice |= {"token_ids": part.token_ids, "prompt_token_ids": part.prompt_token_ids if self._first else None}
        if self._with_prompt_logprobs and self._first:
            choice["prompt_logprobs"] = [None, *map(self._ranked, part.prompt_logprobs)]
        self._first = False
        return choice

    def _body(self, part: Completion, streaming: bool) -> dict[str, Any]:
        raise NotImplementedError

    def _name(self, token: int) -> str:
        return f"token_id:{token}" if self._names_as_ids else self._pieces[token].decode(errors="replace")

    def _ranked(self, scored: Logprobs) -> dict[int, Any]:
        entries = [(token, logprob, rank) for rank, (token, logprob) in enumerate(scored.top, 1)]
        return {
            token: {"logprob": logprob, "rank": rank, "decoded_token": self._name(token)}
            for token, logprob, rank in [scored[:3], *entries]
        }


class TextChoice(Choice):
    def __init__(self, tokenizer: Tokenizer, sampling: Sampling, fields: Fields, prompt: object) -> None:
        super().__init__(tokenizer, sampling, fields)
        self._echo = fields.get("echo", bool, False)
        self._prompt = prompt if sampling.truncate_prompt_tokens is None else None
        self._visible = tokenizer.pieces(tokenizer.special_ids if sampling.skip_special_tokens else frozenset())
        self._decoder, self._offset = Utf8Decoder(errors="replace"), 0

    def _body(self, part: Completion, streaming: bool) -> dict[str, Any]:
        echoed = part.prompt_token_ids if self._echo and self._first else []
        prompt = ""
        if echoed:
            skipping = self._sampling.skip_special_tokens
            prompt = self._prompt if isinstance(self._prompt, str) else self._tokenizer.decode(echoed, skipping)
        if self._sampling.logprobs is None:
            return {"text": prompt + part.text, "logprobs": None}
        offsets = self._offsets(echoed)
        if echoed:  # a tokenizer may put a space before the prompt, which its text does not have
            offsets, self._offset = [max(0, at - self._offset + len(prompt)) for at in offsets], len(prompt)
        scored: list[Logprobs | None] = [None, *part.prompt_logprobs, *part.logprobs] if echoed else [*part.logprobs]
        logprobs = {
            "tokens": list(map(self._name, echoed + part.token_ids)),
            "token_logprobs": [entry and entry.logprob for entry in scored],
            "top_logprobs": [entry and self._top(entry) for entry in scored],
            "text_offset": offsets + self._offsets(part.token_ids),
        }
        return {"text": prompt + part.text, "logprobs": logprobs}

    def _offsets(self, tokens: list[int]) -> list[int]:
        offsets = []
        for token in tokens:
            offsets.append(self._offset)
            self._offset += len(self._decoder.decode(self._visible[token]))
        return offsets

    def _top(self, scored: Logprobs) -> dict[str, float]:
        top: dict[str, float] = {}
        for token, logprob in [*scored.top, scored[:2]]:
            top.setdefault(self._name(token), logprob)  # parts of characters all print alike; the likeliest stays
        return top


class ChatChoice(Choice):
    def _body(self, part: Completion, streaming: bool) -> dict[str, Any]:
        message: dict[str, Any] = {}
        if not streaming:
            message = {"role": "assistant", "content": None if part.tool_calls or part.reasoning else ""}
        if part.text:
            message["content"] = part.text
        if part.reasoning:  # vLLM has used both names, and clients read either
            message["reasoning"] = message["reasoning_content"] = part.reasoning
        if part.tool_calls:
            message["tool_calls"] = [_tool_call(call, streaming) for call in part.tool_calls]
        logprobs = None
        if self._sampling.logprobs is not None:
            tops = ([self._scored(*pair) for pair in scored.top] for scored in part.logprobs)
            content = [self._scored(*scored[:2]) | {"top_logprobs": top} for scored, top in zip(part.logprobs, tops)]
            logprobs = {"content": content, "refusal": None}
        return {"delta" if streaming else "message": message, "logprobs": logprobs}

    def _scored(self, token: int, logprob: float) -> dict[str, Any]:
        return {"token": self._name(token), "logprob": logprob, "bytes": list(self._pieces[token])}


def _tool_call(call: ToolCall, streaming: bool) -> dict[str, Any]:
    place = {"index": call.index} if streaming else {}
    if not call.id:
        return {**place, "function": {"arguments": call.arguments}}
    return {**place, "id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
