"""A server's life: from listening to draining."""

from __future__ import annotations

import asyncio
import gc
import ipaddress
import logging
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

from aiohttp import web

from qserve_core import QServeError

from ..llm import LLM
from .app import create_app
from .listen import reuse_address, url
from .service import Service
from .settings import ServerSettings

log = logging.getLogger("qserve")
KEEPALIVE_SECONDS = 120
PREPARING_THREADS = 32  # enough that a few slow grammars do not keep other requests from being read


async def serve(llm: LLM, listener: socket.socket, settings: ServerSettings, stop: asyncio.Event) -> None:
    """Serve until `stop` is set, and then finish the requests in progress. If the engine dies, raise."""
    service = Service(llm, settings)
    silent = logging.Logger("qserve.http", logging.CRITICAL + 1)  # aiohttp quotes malformed requests, keys included
    runner = web.AppRunner(
        create_app(service),
        access_log=None,
        logger=silent,
        handler_cancellation=True,
        auto_decompress=False,
        keepalive_timeout=KEEPALIVE_SECONDS,
        shutdown_timeout=settings.drain_seconds / 2,  # it waits this long twice for a request that has been read
    )
    await runner.setup()
    death = service.worker.death
    death.add_done_callback(lambda _: stop.set())
    try:
        reuse_address(listener, True)
        await web.SockSite(runner, listener, backlog=2048).start()
        log.info("serving %s at %s", service.name, url(listener))
        if not settings.api_keys and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
            log.warning("there is no --api-key, so anyone who can reach this address can use the model")
        await stop.wait()
        if not death.done():
            log.info("finishing the requests in progress")
    finally:
        await runner.cleanup()
        service.worker.stop()
    if death.done():
        raise QServeError(f"the engine died: {type(death.result()).__name__}: {death.result()}") from death.result()


def serve_until_signal(llm: LLM, listener: socket.socket, settings: ServerSettings) -> None:
    """SIGTERM or Ctrl-C drains the server, and a second one ends it at once."""

    async def run() -> None:
        loop, stop = asyncio.get_running_loop(), asyncio.Event()

        def drain(*_: object) -> None:
            handle(signal.SIG_DFL)
            loop.call_soon_threadsafe(stop.set)

        handle(drain)
        loop.set_default_executor(ThreadPoolExecutor(PREPARING_THREADS))
        await serve(llm, listener, settings, stop)

    def handle(handler: signal._HANDLER) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, handler)

    gc.freeze()  # a full collection over the model's objects would stall a step
    asyncio.run(run())
