"""The server as a process."""

import contextlib
import signal
import sys

import pytest

from serving import launched
from zoo_cases import expected, model_path

CASE = "exl2-llama-4.0bpw-h6"
GREEDY = expected(CASE)["greedy"]


@pytest.mark.filterwarnings("ignore:deprecated")
@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM")
def test_aphrodites_launch_line_serves_exl2_and_sigterm_drains():
    line = "-tp 1 --api-keys sk-example --trust-remote-code --dtype float32 --kv-cache-dtype fp8_e5m2"
    with launched("--model", model_path(CASE), *line.split()) as server, server.client("sk-example") as client:
        request = {"model": str(model_path(CASE)), "prompt": GREEDY["prompt"], "temperature": 0}
        assert client.completions.create(**request).choices[0].text == GREEDY["text"]
        assert server.fetch("/v1/models").status == 401
        stream = client.completions.create(**request, max_tokens=1000, stream=True, extra_body={"ignore_eos": True})
        next(stream)
        server.process.send_signal(signal.SIGTERM)
        assert list(stream)[-1].choices[0].finish_reason == "length"
        log = server.log()
        assert server.process.returncode == 0
        assert "fp8_e5m2" in log and "sk-example" not in log and GREEDY["prompt"] not in log


def test_the_process_exits_with_an_error_when_the_engine_dies():
    code = (
        "from qserve.cli import main; from qserve.engine.engine import Engine; Engine._step = lambda _: 1 / 0; main()"
    )
    with launched(model_path(CASE), program=[sys.executable, "-c", code]) as server:
        assert server.fetch("/v1/completions", {"prompt": "A"}).status == 500
        with contextlib.suppress(ConnectionError):
            assert server.fetch("/health").status == 503
        assert server.log().splitlines()[-1] == "qserve: error: the engine died: ZeroDivisionError: division by zero"
        assert server.process.returncode == 1
