"""Loading an OpenAI-compatible server. Clients may share its cores, so they parse only after the clock has stopped."""

from __future__ import annotations

import contextlib
import http.client
import itertools
import json
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeAlias
from urllib.parse import urlsplit

from qserve_core import QServeError

from .subjects import SAMPLING

TIMEOUT = 600  # seconds of silence
MAX_ANSWER_BYTES = 64 << 20
_Received: TypeAlias = list[tuple[float, bytes]]  # seconds since the request, and what came then


class Answer(NamedTuple):
    arrivals: list[float]  # of each event with tokens, in seconds since the request
    tokens: int

    @property
    def gaps(self) -> list[float]:
        return [later - earlier for earlier, later in itertools.pairwise(self.arrivals)]


class Load(NamedTuple):
    seconds: float
    answers: list[Answer]


class Endpoint:
    """It talks to the named host alone: no proxy is used, and no redirect is followed."""

    def __init__(self, url: str, model: str | None = None, key: str | None = None) -> None:
        try:
            parts = urlsplit(url)
            self._kind = {"http": http.client.HTTPConnection, "https": http.client.HTTPSConnection}[parts.scheme]
            self._host, self._port = parts.hostname or "", parts.port
            if not self._host or "@" in parts.netloc or parts.query:
                raise ValueError
        except (KeyError, ValueError):
            raise QServeError("the URL must look like http://HOST:PORT/v1, with no user and no query") from None
        if key and not (key.isascii() and key.isprintable()):
            raise QServeError("the key must be printable ASCII")
        self.url, self._base = url, parts.path.rstrip("/").removesuffix("/v1") + "/v1"
        self._headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
        self.model = model or self._first_model()

    def load(self, prompts: list[list[int]], new_tokens: int) -> Load:
        """One streaming client for each prompt, all at once."""
        fields = {"model": self.model, "max_tokens": new_tokens, "stream": True, **SAMPLING}
        bodies = [json.dumps({"prompt": ids, "stream_options": {"include_usage": True}, **fields}) for ids in prompts]
        with ThreadPoolExecutor(len(prompts)) as clients:
            start = time.perf_counter()
            received = list(clients.map(lambda body: self._request("/completions", body), bodies))
            seconds = time.perf_counter() - start
        return Load(seconds, [self._answer(each) for each in received])

    def _first_model(self) -> str:
        received = self._request("/models")
        with self._parsing():
            return str(json.loads(b"".join(data for _, data in received))["data"][0]["id"])

    def _request(self, route: str, body: str | None = None) -> _Received:
        received, size, start = [], 0, time.perf_counter()
        try:
            with contextlib.closing(self._kind(self._host, self._port, timeout=TIMEOUT)) as connection:
                connection.request("POST" if body else "GET", self._base + route, body and body.encode(), self._headers)
                response = connection.getresponse()
                if response.status != 200:
                    text = response.read(300).decode(errors="replace")
                    raise QServeError(f"{self.url} answered {response.status}: {text}")
                while data := response.read1(1 << 16):
                    received.append((time.perf_counter() - start, data))
                    if (size := size + len(data)) > MAX_ANSWER_BYTES:
                        raise QServeError(f"{self.url} sent more than {MAX_ANSWER_BYTES:,} bytes in one answer")
        except (OSError, http.client.HTTPException, UnicodeError) as error:
            raise QServeError(f"{self.url}: {error!s:.300}") from None
        return received

    def _answer(self, received: _Received) -> Answer:
        arrivals, tokens = [], None
        with self._parsing():
            for when, event in _events(received):
                if "error" in event:
                    raise QServeError(f"{self.url} failed: {event['error']!s:.300}")
                arrivals += [when] if event["choices"] else []
                tokens = int(event["usage"]["completion_tokens"]) if event.get("usage") else tokens
        if not arrivals or not tokens or not 0 < tokens < MAX_ANSWER_BYTES:
            raise QServeError(f"{self.url} did not stream tokens and their count")
        return Answer(arrivals, tokens)

    @contextlib.contextmanager
    def _parsing(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
            raise QServeError(f"{self.url} does not answer as OpenAI's API does") from None


def _events(received: _Received) -> Iterator[tuple[float, Any]]:
    """Each server-sent event, with the time at which its line was complete."""
    line = bytearray()
    for when, data in received:
        for part in data.splitlines(keepends=True):
            line += part
            if part.endswith((b"\n", b"\r")):
                if line.startswith(b"data:") and (payload := line[5:].strip()) != b"[DONE]":
                    yield when, json.loads(payload)
                line.clear()
