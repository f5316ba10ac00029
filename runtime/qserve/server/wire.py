"""JSON bodies, event streams and errors, as every route handles them."""

from __future__ import annotations

import contextlib
import json
import logging
import traceback
from collections.abc import AsyncGenerator, Callable
from typing import Any

from aiohttp import web

from qserve_core import QServeError, RequestError

from ..fields import Fields

log = logging.getLogger("qserve")
to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode
_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class HttpError(Exception):
    def __init__(self, status: int, message: str, field: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.field, self.code = status, field, code

    @classmethod
    def of(cls, error: Exception) -> HttpError:
        if isinstance(error, HttpError):
            return error
        if isinstance(error, RequestError):
            return cls(400, str(error), error.field)
        if isinstance(error, web.HTTPException):
            return cls(error.status, error.reason)
        if isinstance(error, QServeError):
            log.error("a request failed: %s", error)
            return cls(500, str(error))
        # The message is left out, since it may quote a prompt.
        places = (f"{frame.filename}:{frame.lineno}" for frame in traceback.extract_tb(error.__traceback__)[-3:])
        log.error("a request failed with %s at %s", type(error).__name__, ", ".join(places))
        return cls(500, "internal error")

    def openai(self) -> dict[str, Any]:
        kind = _ERROR_TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        return {"error": {"message": str(self), "type": kind, "param": self.field, "code": self.code}}

    def tgi(self) -> dict[str, Any]:
        kind = {400: "validation", 413: "validation", 429: "overloaded"}.get(self.status, "generation")
        return {"error": str(self), "error_type": kind}


def json_response(body: object, status: int = 200) -> web.Response:
    return web.Response(body=to_json(body).encode(), status=status, content_type="application/json")


def event(body: object) -> str:
    return f"data: {to_json(body)}\n\n"


async def read_fields(request: web.Request) -> Fields:
    too_large = HttpError(413, f"the request's body is larger than {request.client_max_size} bytes")
    if (request.content_length or 0) > request.client_max_size:
        raise too_large
    try:
        return Fields(json.loads(await request.read()))
    except web.HTTPRequestEntityTooLarge:
        raise too_large from None
    except (ValueError, RecursionError, ConnectionError, web.RequestPayloadError):
        raise HttpError(400, "the request's body is not valid JSON") from None


async def stream_events(
    request: web.Request, events: AsyncGenerator[str, None], shape: Callable[[HttpError], object]
) -> web.StreamResponse:
    """Send server-sent events. The status has gone by the time anything can fail, so a failure is the last event."""
    headers = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    response = web.StreamResponse(headers=headers)
    with contextlib.suppress(ConnectionError):
        await response.prepare(request)
        try:
            async with contextlib.aclosing(events):
                async for text in events:
                    await response.write(text.encode())
        except ConnectionError:
            raise
        except Exception as error:
            await response.write(event(shape(HttpError.of(error))).encode())
    return response
