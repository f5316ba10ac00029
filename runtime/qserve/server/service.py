"""`Service`: what the routes share."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from typing import TypeVar

from aiohttp import web

from ..llm import LLM
from .metrics import Metrics
from .settings import ServerSettings
from .wire import HttpError
from .worker import Worker

T = TypeVar("T")


class Service:
    def __init__(self, llm: LLM, settings: ServerSettings) -> None:
        self.llm, self.settings = llm, settings
        self.name = settings.names[0]
        self.started = int(time.time())
        self.metrics = Metrics(llm.engine, self.name)
        self.worker = Worker(llm.engine, self.metrics)
        self._preparing = 0

    def check_model(self, name: str | None) -> None:
        if name and self.settings.check_names and name not in self.settings.names:
            raise HttpError(404, f"that model is not served here; {self.name} is", "model", "model_not_found")

    async def prepare(self, work: Callable[[], T], sequences: int = 1) -> T:
        """Tokenize, render or compile on another thread, holding the request's places in the queue meanwhile."""
        limit = self.settings.max_queued
        if sequences > limit:
            raise HttpError(400, f"the request makes {sequences} sequences, and the queue holds {limit}", "n")
        if self.llm.engine.queued + self._preparing + sequences > limit:
            raise HttpError(429, f"the queue of {limit} sequences is full; try again later", code="queue_full")
        self._preparing += sequences
        try:
            return await asyncio.to_thread(work)
        finally:
            self._preparing -= sequences


SERVICE = web.AppKey("service", Service)
