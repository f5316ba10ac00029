"""Servers on loopback for tests: on a thread, or as the real command."""

import asyncio
import contextlib
import http.client
import json
import os
import re
import subprocess
import sys
import threading
import time

import openai

from qserve.server.listen import claim
from qserve.server.run import serve
from qserve.server.settings import ServerSettings

QSERVE = [sys.executable, "-m", "qserve.cli"]


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


class Server:
    def __init__(self, port):
        self.port, self.url = port, f"http://127.0.0.1:{port}"

    def client(self, key="none"):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0, timeout=120)

    def send(self, path, body=None, headers=None, method=None):
        """An open connection on which the request has been sent."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
        return connection

    def fetch(self, *request, **more):
        """The response, with its body as `text`."""
        with contextlib.closing(self.send(*request, **more)) as connection:
            response = connection.getresponse()
            response.text = response.read().decode()
        return response

    def json(self, *request, status=200, **more):
        response = self.fetch(*request, **more)
        assert response.status == status, response.text
        return json.loads(response.text, parse_constant=lambda name: 1 / 0)

    def events(self, path, body):
        lines = [line.removeprefix("data: ") for line in self.fetch(path, body).text.split("\n\n") if line]
        return [line if line == "[DONE]" else json.loads(line) for line in lines]

    def is_listening(self):
        with contextlib.suppress(ConnectionError):
            return bool(self.fetch("/health"))
        return False


@contextlib.contextmanager
def served(llm, **settings):
    """`failures` holds what the server raised."""
    loop, stop = asyncio.new_event_loop(), asyncio.Event()

    def run():
        try:
            loop.run_until_complete(serve(llm, listener, ServerSettings(**{"names": ("tiny",), **settings}), stop))
        except Exception as error:
            server.failures.append(error)

    with llm, claim("127.0.0.1", 0) as listener, contextlib.closing(loop):
        server = Server(listener.getsockname()[1])
        server.llm, server.failures = llm, []
        thread = threading.Thread(target=run)
        thread.start()
        try:
            wait_until(server.is_listening)
            yield server
        finally:
            loop.call_soon_threadsafe(stop.set)
            thread.join()


@contextlib.contextmanager
def launched(*args, program=QSERVE, **environment):
    """`log()` waits for the process to end, and gives all that it wrote."""
    command = [*program, *map(str, args), "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=os.environ | environment) as process:
        try:
            start = ""
            while not (found := re.search(r"at http://127\.0\.0\.1:(\d+)", start)):
                line = process.stderr.readline()
                assert line, start
                start += line
            server = Server(int(found[1]))
            server.process, server.log = process, lambda: start + process.communicate(timeout=60)[1]
            yield server
        finally:
            process.kill()
