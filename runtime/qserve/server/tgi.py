"""TGI's routes, as a translation of their fields and answers."""

from __future__ import annotations

import itertools
import secrets
from collections.abc import AsyncGenerator
from typing import Any

from aiohttp import web

import qserve

from ..engine.logits import Logprobs
from ..engine.output import Completion, Reader, Utf8Decoder
from ..engine.sampling import MAX_LOGPROBS, MAX_STOP_STRINGS
from ..fields import Fields
from .service import SERVICE, Service
from .unsupported import TGI_UNSUPPORTED
from .wire import HttpError, event, json_response, read_fields, stream_events

PATHS = ("/", "/generate", "/generate_stream")  # whose errors take TGI's shape
DEFAULT_TOKENS = 1024
_SAME_NAME = ("temperature", "top_k", "top_p", "repetition_penalty", "frequency_penalty", "stop")

routes = web.RouteTableDef()


@routes.get("/info")
async def info(request: web.Request) -> web.Response:
    service = request.app[SERVICE]
    return json_response({
        "model_id": service.name, "model_sha": None, "model_pipeline_tag": "text-generation",
        "max_concurrent_requests": service.settings.max_queued, "max_client_batch_size": service.settings.max_queued,
        "max_best_of": 1, "max_stop_sequences": MAX_STOP_STRINGS,
        "max_input_tokens": service.llm.context - 1, "max_total_tokens": service.llm.context,
        "router": "qserve", "version": qserve.__version__,
    })  # fmt: skip


@routes.post("/")
@routes.post("/generate")
@routes.post("/generate_stream")
async def generate(request: web.Request) -> web.StreamResponse:
    service, body = request.app[SERVICE], await read_fields(request)
    streaming = body.get("stream", bool, False) if request.path == "/" else request.path == "/generate_stream"
    generation = _Generation(service, body, streaming)
    reader = await service.prepare(generation.start)
    if streaming:
        return await stream_events(request, generation.events(reader), HttpError.tgi)
    answer = generation.whole(reader, *await service.worker.complete([reader]))
    return json_response([answer] if request.path == "/" else answer)


class _Generation:
    def __init__(self, service: Service, body: Fields, streaming: bool) -> None:
        self._service, self._inputs = service, body.required("inputs", str)
        given = body.section("parameters")
        given.refuse(TGI_UNSUPPORTED)
        self._prefill = given.get("decoder_input_details", bool, False)
        if self._prefill and streaming:
            raise given.error("decoder_input_details", "is not supported in a stream")
        self._details = given.get("details", bool, False) or self._prefill
        self._top = given.integer("top_n_tokens", 0, 0, MAX_LOGPROBS)
        self._text = self._inputs if given.get("return_full_text", bool, False) else ""

        values = {name: given.any(name) for name in _SAME_NAME}
        filtered = values["top_k"] or any(values[name] not in (None, 1) for name in ("temperature", "top_p"))
        sampled = given.get("do_sample", bool, False) or filtered
        self._seed = given.integer("seed", secrets.randbits(53), 0, 2**64 - 1) if sampled else None
        values |= {
            "temperature": values["temperature"] if sampled else 0,
            "seed": self._seed,
            "max_tokens": given.integer("max_new_tokens", None, 1),
            "truncate_prompt_tokens": given.integer("truncate", None, 1),
            "include_stop_str_in_output": True,
            "logprobs": self._top if self._details or self._top else None,
            "prompt_logprobs": 0 if self._prefill else None,
            "structured_outputs": _structure(given.section("grammar")),
        }
        self._sampling = service.llm.intake.sampling(Fields(values))
        self._pieces, self._decoder = service.llm.tokenizer.pieces(), Utf8Decoder(errors="replace")

    def start(self) -> Reader:
        intake = self._service.llm.intake
        (sequence,) = intake.sequences([intake.prompt_ids(self._inputs)], self._sampling, DEFAULT_TOKENS)
        return Reader(sequence, 0)

    def whole(self, reader: Reader, result: Completion) -> dict[str, Any]:
        answer: dict[str, Any] = {"generated_text": self._text + result.text}
        if self._details:
            logprobs = [None, *(scored.logprob for scored in result.prompt_logprobs)] if self._prefill else []
            prefill = [self._token(token, logprob) for token, logprob in zip(reader.prompt, logprobs)]
            answer["details"] = {**self._summary(reader, result), "prefill": prefill, "tokens": self._tokens(result)}
            if self._top:
                answer["details"]["top_tokens"] = list(map(self._top_tokens, result.logprobs))
        return answer

    async def events(self, reader: Reader) -> AsyncGenerator[str, None]:
        with self._service.worker.running([reader], streaming=True) as job:
            async for parts in job.parts():
                yield "".join(event(body) for part in parts for body in self._token_events(reader, part))

    def _token_events(self, reader: Reader, part: Completion) -> list[dict[str, Any]]:
        self._text += part.text
        tokens, first = self._tokens(part), reader.position - len(part.token_ids) + 1
        events: list[dict[str, Any]] = [
            {"index": index, "token": token, "generated_text": None, "details": None}
            for index, token in enumerate(tokens, first)
        ]
        for body, scored in zip(events, part.logprobs if self._top else ()):
            body["top_tokens"] = self._top_tokens(scored)
        if part.finish_reason:
            summary = {**self._summary(reader, part), "input_length": len(reader.prompt)}
            events[-1] |= {"generated_text": self._text, "details": summary if self._details else None}
        return events

    def _summary(self, reader: Reader, last: Completion) -> dict[str, Any]:
        reason = "length" if last.finish_reason == "length" else "stop_sequence" if last.stop_reason else "eos_token"
        return {"finish_reason": reason, "generated_tokens": reader.position, "seed": self._seed}

    def _token(self, token: int, logprob: float | None, text: str | None = None) -> dict[str, Any]:
        text = self._pieces[token].decode(errors="replace") if text is None else text
        special = token in self._service.llm.tokenizer.special_ids
        return {"id": token, "text": text, "logprob": logprob, "special": special}

    def _tokens(self, part: Completion) -> list[dict[str, Any]]:
        logprobs = (scored.logprob for scored in part.logprobs)
        return [
            self._token(token, logprob, self._decoder.decode(self._pieces[token]))
            for token, logprob in itertools.zip_longest(part.token_ids, logprobs)
        ]

    def _top_tokens(self, scored: Logprobs) -> list[dict[str, Any]]:
        return [self._token(*pair) for pair in scored.top]


def _structure(grammar: Fields) -> dict[str, Any] | None:
    if not grammar.values:
        return None
    kind, value = grammar.required("type", str), grammar.any("value")
    if kind not in ("json", "json_schema", "regex") or value is None:
        raise grammar.error("type", "must be json, json_schema or regex, with a value")
    if kind == "json_schema":
        value = grammar.section("value").required("schema", dict)
    return {"regex" if kind == "regex" else "json": value}
