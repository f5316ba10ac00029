"""The application: its routes, and what stands before them."""

from __future__ import annotations

import hashlib
import hmac

from aiohttp import web
from aiohttp.typedefs import Handler

from . import openai, tgi, utility
from .service import SERVICE, Service
from .settings import ServerSettings
from .wire import HttpError, json_response


def create_app(service: Service) -> web.Application:
    app = web.Application(middlewares=[_guard], client_max_size=service.settings.max_body_bytes)
    app[SERVICE] = service
    app.add_routes([*openai.routes, *tgi.routes, *utility.routes])
    if service.settings.allowed_origins:
        app.on_response_prepare.append(_allow_origin)
    return app


@web.middleware
async def _guard(request: web.Request, handler: Handler) -> web.StreamResponse:
    settings = request.app[SERVICE].settings
    try:
        if request.method == "OPTIONS" and _is_allowed_origin(request):  # a browser sends no key with a preflight
            return web.Response(status=204)
        if settings.api_keys and request.path != "/health" and not _has_key(request, settings):
            raise HttpError(401, "this server needs a valid API key, as a bearer token", code="invalid_api_key")
        return await handler(request)
    except Exception as raised:
        error = HttpError.of(raised)
    if request.path in tgi.PATHS and error.status in (400, 413, 429, 500, 503):
        response = json_response(error.tgi(), 422 if error.status == 400 else error.status)
    else:
        response = json_response(error.openai(), error.status)
    response.headers.update({401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(error.status, {}))
    return response


def _digest(key: str) -> bytes:
    """Keys are compared by digest, so that the time taken does not depend on their length either."""
    return hashlib.sha256(key.encode(errors="surrogateescape")).digest()


def _has_key(request: web.Request, settings: ServerSettings) -> bool:
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    given = _digest(token.strip() if scheme.lower() == "bearer" else request.headers.get("X-API-Key", ""))
    return sum(hmac.compare_digest(given, _digest(key)) for key in settings.api_keys) > 0


def _is_allowed_origin(request: web.Request) -> bool:
    allowed, origin = request.app[SERVICE].settings.allowed_origins, request.headers.get("Origin")
    return origin is not None and (origin in allowed or "*" in allowed)


async def _allow_origin(request: web.Request, response: web.StreamResponse) -> None:
    response.headers["Vary"] = "Origin"
    if _is_allowed_origin(request):
        listed = request.headers["Origin"] in request.app[SERVICE].settings.allowed_origins
        response.headers["Access-Control-Allow-Origin"] = request.headers["Origin"] if listed else "*"
        response.headers["Access-Control-Allow-Methods"] = "GET, POST"
        response.headers["Access-Control-Allow-Headers"] = "Authorization, *"
