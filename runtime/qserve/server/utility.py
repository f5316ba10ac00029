"""The routes that generate nothing."""

from __future__ import annotations

from typing import Any

from aiohttp import web

import qserve

from ..engine.chat import chat_prompt
from ..fields import Fields
from .service import SERVICE, Service
from .wire import json_response, read_fields

routes = web.RouteTableDef()


@routes.get("/health")
async def health(request: web.Request) -> web.Response:
    request.app[SERVICE].worker.check()
    return json_response({"status": "ok"})


@routes.get("/version")
async def version(request: web.Request) -> web.Response:
    return json_response({"version": qserve.__version__})


@routes.get("/metrics")
async def metrics(request: web.Request) -> web.Response:
    headers = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
    return web.Response(body=request.app[SERVICE].metrics.exposition(), headers=headers)


@routes.post("/tokenize")
async def tokenize(request: web.Request) -> web.Response:
    service, fields = request.app[SERVICE], await read_fields(request)
    service.check_model(fields.get("model", str, None))
    return json_response(await service.prepare(lambda: _tokenized(service, fields)))


def _tokenized(service: Service, fields: Fields) -> dict[str, Any]:
    intake = service.llm.intake
    if "messages" in fields.values:
        _, ids = chat_prompt(intake, fields)
    elif "content" in fields.values:  # llama-server's spelling and default
        ids = intake.prompt_ids(fields.required("content", str), fields.get("add_special", bool, False))
    else:
        ids = intake.prompt_ids(fields.required("prompt", str), fields.get("add_special_tokens", bool, True))
    named = fields.get("return_token_strs", bool, False)
    names = list(map(intake.tokenizer.backend.id_to_token, ids)) if named else None
    return {"count": len(ids), "max_model_len": intake.context, "tokens": ids, "token_strs": names}


@routes.post("/detokenize")
async def detokenize(request: web.Request) -> web.Response:
    service, fields = request.app[SERVICE], await read_fields(request)
    service.check_model(fields.get("model", str, None))
    intake, tokens = service.llm.intake, fields.required("tokens", list)
    text = await service.prepare(lambda: intake.tokenizer.decode(intake.prompt_ids(tokens)))
    return json_response({"prompt": text, "content": text})
