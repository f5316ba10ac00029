"""Ranks as real processes: how they start, what they listen on, and how they end."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from torch.distributed import TCPStore

from qserve import LLM, QServeError
from serving import QSERVE, launched, wait_until
from zoo_cases import expected, model_path

CASE = "gguf-llama-q8_0"
MODEL, GREEDY = model_path(CASE), expected(CASE)["greedy"]
REQUEST = {"prompt": GREEDY["prompt"], "max_tokens": len(GREEDY["ids"]), "temperature": 0}
DEADLINE = 30  # seconds within which all ranks are promised to exit
pytestmark = pytest.mark.skipif(os.name != "posix", reason="these tests send signals")


def is_gone(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@contextlib.contextmanager
def two_ranks(tmp_path, flag="-tp"):
    """On leaving, both must exit and leave no file behind."""
    with launched(MODEL, flag, 2, "--device", "cpu", TMPDIR=str(tmp_path)) as server:
        server.ranks = [parent := psutil.Process(server.process.pid), *parent.children()]
        try:
            assert len(server.ranks) == 2
            assert server.json("/v1/completions", REQUEST)["choices"][0]["text"] == GREEDY["text"]
            yield server
            wait_until(lambda: all(map(is_gone, server.ranks)), DEADLINE)
            assert not list(tmp_path.glob("qserve-*"))
        finally:
            for rank in server.ranks:
                if not is_gone(rank):
                    rank.kill()


def test_ranks_listen_on_loopback_and_end_with_ctrl_c(tmp_path):
    with two_ranks(tmp_path, "--num-shard") as server:
        sockets = [each for rank in server.ranks for each in rank.net_connections()]
        assert {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
        for rank in reversed(server.ranks):  # as a terminal does
            rank.send_signal(signal.SIGINT)
        assert "error" not in server.log()
    assert server.process.returncode == 0


def test_a_killed_rank_ends_an_idle_server(tmp_path):
    with two_ranks(tmp_path) as server:
        server.ranks[1].kill()
        log = server.log()
    assert "rank 1 has died" in log and "Traceback" not in log and server.process.returncode == 1


@pytest.mark.parametrize(("killed", "cause"), [(True, "rank 1 has died"), (False, "rank 1 has not answered")])
def test_a_killed_or_stopped_rank_fails_open_requests(killed, cause, tmp_path):
    with two_ranks(tmp_path) as server:
        server.ranks[1].suspend()
        with contextlib.closing(server.send("/v1/completions", REQUEST)) as connection:
            server.json("/health")  # by now the request has been taken
            if killed:
                server.ranks[1].kill()
            connection.sock.settimeout(DEADLINE)
            assert connection.getresponse().status in (500, 503)
        assert cause in server.log()
    assert server.process.returncode == 1


def test_a_killed_parent_leaves_no_orphans(tmp_path):
    with two_ranks(tmp_path) as server:
        server.process.kill()
        assert "rank 0 has died" in server.log()


SCRIPT = """
import os, signal, sys
from qserve import LLM
from qserve_core import installed_plugins

sys.path.append("plugins")
import renamed

installed_plugins().register("renamed", renamed)
llm = LLM(sys.argv[1], "renamed", device="cpu", tensor_parallel_size=2)
backend = llm.model.runner._backend
run = backend.run
backend.run = lambda chunks: (os.kill(os.getpid(), signal.SIGINT), run(chunks))
try:
    llm.generate([1, 2, 3])
except KeyboardInterrupt:
    backend.run = run
    print(llm.generate([PROMPT], max_tokens=16, temperature=0)[0].token_ids)
"""


def test_a_script_needs_no_guard_keeps_its_plugins_and_survives_ctrl_c(tmp_path):
    (tmp_path / "plugins").mkdir()
    (tmp_path / "plugins" / "renamed.py").write_text("from qserve_gguf import *")
    (tmp_path / "script.py").write_text(SCRIPT.replace("PROMPT", ascii(GREEDY["prompt"])))
    done = subprocess.run(
        [sys.executable, "script.py", MODEL], cwd=tmp_path, capture_output=True, text=True, timeout=90
    )
    assert (done.returncode, done.stdout.strip(), done.stderr) == (0, str(GREEDY["ids"]), "")


def test_a_rank_that_cannot_start_is_named(monkeypatch):
    monkeypatch.setattr(sys, "executable", "false")
    with pytest.raises(QServeError, match="rank 1 has died while starting"):
        LLM(MODEL, tensor_parallel_size=2)


def test_torchrun_must_start_as_many_ranks_as_are_asked_for(monkeypatch):
    for name, value in {"RANK": "0", "WORLD_SIZE": "4", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(QServeError, match="tensor_parallel_size is 2, but torchrun started 4 ranks"):
        LLM(MODEL, tensor_parallel_size=2)


def test_ranks_given_torchruns_variables_follow_rank_0():
    with socket.create_server(("127.0.0.1", 0)) as listener:  # in place of torchrun's store, and on loopback
        store = TCPStore(*listener.getsockname(), is_master=True, master_listen_fd=listener.detach())
    told = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port)}
    told["TORCHELASTIC_USE_AGENT_STORE"] = "True"
    flags = [MODEL, "-tp", "2", "--device", "cpu", "--threads", "1"]
    with subprocess.Popen([*QSERVE, *flags], env=os.environ | told | {"RANK": "1"}) as follower:
        try:
            with launched(*flags, RANK="0", **told) as server:
                assert server.json("/v1/completions", REQUEST)["choices"][0]["text"] == GREEDY["text"]
                server.process.terminate()
                assert (server.process.wait(DEADLINE), follower.wait(DEADLINE)) == (0, 0)
        finally:
            follower.kill()


@pytest.mark.namespaces
@pytest.mark.parametrize("victim", [0, 1])
def test_two_torchrun_nodes_serve_together_and_end_together(victim):
    script = Path(__file__).with_name("two_nodes.py")
    private = ["unshare", "--user", "--map-root-user", "--net"]
    environment = os.environ | {"PYTHONPATH": str(script.parents[1])}
    subprocess.run([*private, sys.executable, script, CASE, str(victim)], env=environment, check=True, timeout=120)
