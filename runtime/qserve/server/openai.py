"""OpenAI's routes."""

from __future__ import annotations

import secrets
import time
from collections.abc import AsyncGenerator, Sequence
from dataclasses import replace
from typing import Any

from aiohttp import web

from ..engine.chat import chat_readers
from ..engine.intake import split_prompts
from ..engine.output import Reader
from ..engine.sampling import MAX_CHOICES
from ..fields import Fields
from .choices import ChatChoice, Choice, TextChoice
from .service import SERVICE, Service
from .unsupported import CHAT_ONLY, COMPLETIONS_ONLY, UNSUPPORTED
from .wire import HttpError, event, json_response, read_fields, stream_events, to_json

routes = web.RouteTableDef()


def _model_card(service: Service, name: str) -> dict[str, Any]:
    card = {"id": name, "object": "model", "created": service.started, "owned_by": "qserve"}
    return card | {"root": service.name, "max_model_len": service.llm.context}


@routes.get("/v1/models")
async def models(request: web.Request) -> web.Response:
    service = request.app[SERVICE]
    return json_response({"object": "list", "data": [_model_card(service, name) for name in service.settings.names]})


@routes.get("/v1/models/{name:.+}")
async def model(request: web.Request) -> web.Response:
    service, name = request.app[SERVICE], request.match_info["name"]
    if name not in service.settings.names:
        raise HttpError(404, "that model is not served here", "model", "model_not_found")
    return json_response(_model_card(service, name))


@routes.post("/v1/completions")
async def completions(request: web.Request) -> web.StreamResponse:
    service, fields = request.app[SERVICE], await read_fields(request)
    fields.refuse(CHAT_ONLY)
    answer, intake = _Answer(service, fields, chat=False), service.llm.intake
    prompts, sampling = split_prompts(fields.any("prompt")), intake.sampling(fields)
    if not prompts:
        raise fields.error("prompt", "must not be empty")
    if fields.get("echo", bool, False) and sampling.prompt_logprobs is None:
        sampling = replace(sampling, prompt_logprobs=sampling.logprobs)
    readers = await service.prepare(lambda: intake.completions(prompts, fields, sampling), len(prompts) * sampling.n)
    choices = [TextChoice(intake.tokenizer, sampling, fields, prompts[each.index // sampling.n]) for each in readers]
    return await answer.send(request, readers, choices)


@routes.post("/v1/chat/completions")
async def chat_completions(request: web.Request) -> web.StreamResponse:
    service, fields = request.app[SERVICE], await read_fields(request)
    fields.refuse(COMPLETIONS_ONLY)
    answer, intake = _Answer(service, fields, chat=True), service.llm.intake
    readers = await service.prepare(lambda: chat_readers(intake, fields, service.settings.tool_call_parser), answer.n)
    choices = [ChatChoice(intake.tokenizer, reader.sequence.sampling, fields) for reader in readers]
    return await answer.send(request, readers, choices)


class _Answer:
    """The envelope around the choices, whole or as a stream."""

    def __init__(self, service: Service, fields: Fields, chat: bool) -> None:
        service.check_model(fields.get("model", str, None))
        self.n = fields.integer("n", 1, 1, MAX_CHOICES)
        fields.refuse({**UNSUPPORTED, "best_of": (1, self.n)})
        self._service, self._chat = service, chat
        self._streaming = fields.get("stream", bool, False)
        options = fields.section("stream_options")
        if options.values and not self._streaming:
            raise fields.error("stream_options", "needs stream to be true")
        options.refuse({"include_obfuscation": (False,)})
        self._final_usage = options.get("include_usage", bool, False)
        self._running_usage = options.get("continuous_usage_stats", bool, False) and self._final_usage
        kind = "chat.completion.chunk" if self._streaming else "chat.completion"
        name = fields.get("request_id", str, "")[:200] or secrets.token_hex(16)
        self._head = {
            "id": f"chatcmpl-{name}" if chat else f"cmpl-{name}",
            "object": kind if chat else "text_completion",
            "created": int(time.time()),
            "model": service.name,
        }

    async def send(self, request: web.Request, readers: list[Reader], choices: Sequence[Choice]) -> web.StreamResponse:
        if self._streaming:
            return await stream_events(request, self._events(readers, choices), HttpError.openai)
        parts = await self._service.worker.complete(readers)
        rendered = [choice.render(part, streaming=False) for choice, part in zip(choices, parts)]
        return json_response({**self._head, "choices": rendered, "usage": _usage(readers[:: self.n], readers)})

    async def _events(self, readers: list[Reader], choices: Sequence[Choice]) -> AsyncGenerator[str, None]:
        opening = f'data: {to_json(self._head)[:-1]},"choices":['
        closing = '],"usage":null}\n\n' if self._final_usage else "]}\n\n"

        def frame(choice: dict[str, Any]) -> str:
            if not self._running_usage:
                return opening + to_json(choice) + closing
            own = [readers[choice["index"]]]
            return event({**self._head, "choices": [choice], "usage": _usage(own, own)})

        # The role goes out with the first token, since benchmark clients time the first chunk.
        role = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        frames = [frame({"index": reader.index, **role}) for reader in readers] if self._chat else []
        with self._service.worker.running(readers, streaming=True) as job:
            async for parts in job.parts():
                frames += [frame(choices[part.index].render(part, streaming=True)) for part in parts]
                if not job.unread:
                    usage = {**self._head, "choices": [], "usage": _usage(readers[:: self.n], readers)}
                    frames += [event(usage) if self._final_usage else "", "data: [DONE]\n\n"]
                yield "".join(frames)
                frames.clear()


def _usage(prompts: list[Reader], readers: list[Reader]) -> dict[str, Any]:
    prompt, generated = sum(len(reader.prompt) for reader in prompts), sum(reader.position for reader in readers)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": generated,
        "total_tokens": prompt + generated,
        "prompt_tokens_details": {"cached_tokens": sum(reader.sequence.cached_tokens for reader in prompts)},
    }
