"""`qserve bench`, and the suite in benchmarks/."""

import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qserve import LLM, QServeError
from qserve.bench.endpoint import Endpoint
from qserve.bench.startup import first_token_seconds
from qserve.cli import main
from serving import served

ROOT = Path(__file__).parents[2]
SMALL = "--rounds", 2, "--prompt-tokens", 20, "--new-tokens", 3, "--batch", 3
EVENT = b'data: {"choices": [{"text": "a"}], "usage": {"completion_tokens": 2}}\r\n\r\n'


@pytest.fixture
def bench(capsys):
    def bench(*args):
        with mock.patch("qserve.cli.start_logging"), pytest.raises(SystemExit) as ended:
            main(["bench", *map(str, args)])
        out, error = capsys.readouterr()
        assert bool(ended.value.code) == (error.startswith("qserve: error: ") and error.count("\n") == 1), error
        return error if ended.value.code else out

    return bench


def test_checkpoints_and_shapes_with_a_reference_and_a_plot(bench, tiny, tmp_path):
    (tmp_path / "text").write_text("A packed weight holds small integer codes.")
    plain, outputs = tiny("gguf:F16"), ("--json", tmp_path / "out.json", "--plot", tmp_path / "out.png")
    reference = "--reference", plain, "--text", tmp_path / "text"
    out = bench(plain, "--shape", "tiny", "--format", "awq", "--no-startup", *reference, *outputs, *SMALL)
    first, second = json.loads((tmp_path / "out.json").read_text())["models"]
    assert (first["model"], second["model"]) == (plain.name, "tiny awq:4bit-g128")
    assert first["summary"]["KL divergence"] == 0 < second["summary"]["KL divergence"]
    assert [row["work"] for row in second["speeds"]] == ["prefill 20", "decode", "decode, batch 3"]
    assert all(word in out for word in ("of bandwidth", "GB/s", "latency p99", "load, s"))
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


def test_start_up_and_a_skipped_peer(bench, tiny):
    out = bench(tiny("exl2:4.0bpw-h6"), "--peers", "--device", "cpu", *SMALL)
    assert all(word in out for word in ("first token, cold", "peak memory", "| exllamav2 |", "skipped"))


def test_a_failed_launch_is_not_a_time(tiny):
    with pytest.raises(QServeError, match="--quant gptq was given"):
        first_token_seconds(tiny("gguf:F16"), {"quant": "gptq"})


def test_a_server(bench, tiny, tmp_path):
    with served(LLM(tiny("gguf:Q4_0"), device="cpu"), api_keys=("secret",)) as server:
        assert "answered 401" in bench("--url", server.url, *SMALL)
        out = bench("--url", f"{server.url}/v1/", "--url-key", "secret", "--json", tmp_path / "out.json", *SMALL)
        assert server.llm.engine.stats.generated_tokens == 2 + 2 * (1 + 4 + 3 * 3)
    assert "3 clients" in out and "first token p99" in out and "secret" not in out + (tmp_path / "out.json").read_text()


def parse(parts):
    return Endpoint("http://127.0.0.1", "name")._answer(list(enumerate(parts)))


@given(st.integers(0, len(EVENT)))
@settings(derandomize=True)
def test_an_event_arrives_with_the_end_of_its_line(cut):
    answer = parse([EVENT[:cut], EVENT[cut:], EVENT + b": comment\n\ndata: [DONE]\n\n"])
    assert answer == ([int(cut <= EVENT.index(b"\r")), 2], 2)


KEYS = st.sampled_from(["choices", "usage", "completion_tokens", "error"])
VALUES = st.recursive(
    st.none() | st.floats() | st.integers() | st.text(max_size=3), lambda x: st.lists(x) | st.dictionaries(KEYS, x)
)


@given(st.lists(st.binary(max_size=20) | VALUES.map(lambda value: json.dumps(value).encode()), max_size=3))
@settings(derandomize=True, deadline=None, max_examples=60)
def test_any_stream_is_an_answer_or_one_line(payloads):
    try:
        assert parse(b"data: " + payload + b"\n\n" for payload in payloads).tokens > 0
    except QServeError as error:
        assert str(error).startswith("http://127.0.0.1")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "name a model"),
        ("absent.gguf", "no such file"),
        ("m --format gguf", "--format needs --shape"),
        ("--shape tiny --format gguf:Q9", "no installed plugin writes gguf:Q9; there are"),
        ("--shape tiny --no-startup --prompt-tokens 99999", "has a context of"),
        ("--json first.gguf second.gguf", "takes the name of a .json file"),
        (". --json config.json", "a checkpoint's folder"),
        ("m --plot absent/out.png", "not a folder"),
        ("m --reference other", "go together"),
        ("m --speculation", "always runs without"),
        ("m --batch 65", "--max-num-seqs"),
        ("m --peers --peer-python torch", "PEER=PYTHON"),
        ("--url http://127.0.0.1 --threads 1", "--threads does not apply"),
        ("--url localhost:8000", "must look like"),
        ("--url http://127.0.0.1:port", "must look like"),
    ],
)
def test_mistakes(bench, line, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert message in bench(*line.split())


def test_the_suite_collects_and_runs_a_case(tmp_path):
    folders = (
        f"--model-cache={tmp_path}",
        f"--report-json={tmp_path / 'report.json'}",
        f"--benchmark-storage={tmp_path}",
    )
    choice = "--shape=tiny", "--rounds=2", "-k", "matrix and exl2 and llvm and batch16", "--benchmark-save=baseline"
    command = [sys.executable, "-m", "pytest", "benchmarks", "-p", "no:cacheprovider", *folders, *choice]
    # pytest-benchmark times nothing if it takes itself for a worker of pytest-xdist.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
    (case,) = json.loads(next(tmp_path.glob("*/*baseline.json")).read_text())["benchmarks"]
    assert (case["stats"]["rounds"], case["extra_info"]["tokens"]) == (2, 32) and case["stats"]["min"] > 0
    assert "Host" in json.loads((tmp_path / "report.json").read_text())
