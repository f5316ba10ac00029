"""Fetching from the Hub, with the real client and a small stand-in for the Hub on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants, hf_api

from qserve import QServeError, load_tokenizer
from qserve.hub import fetch
from qserve.source import open_source
from zoo_cases import model_path


def files_of(case, prefix=""):
    return {prefix + file.name: file.read_bytes() for file in model_path(case).iterdir()}


def placeholders(*names):
    return {name: name.encode() for name in names}


CLUTTER = placeholders("README.md", "consolidated.safetensors", "pytorch_model.bin", "onnx/config.json", "train.py")
GGUFS = placeholders("m-Q4_K_M.gguf", "m-Q4_K_S.gguf", "m-F16.gguf", "m-BF16.gguf", "m[1].gguf", "mmproj-F16.gguf")
REPOS = {
    "a/plain": {"main": files_of("fp16-gemma2-sharded") | CLUTTER | placeholders("extra.gguf")},
    "a/many": {"main": GGUFS | files_of("gguf-llama-split-q4_0", "Q4_0/") | {"config.json": b"{}"}},
    "a/one": {"main": placeholders("m-Q8_0.gguf", "mmproj-F16.gguf"), "old": placeholders("m-Q2_K.gguf")},
    "a/branches": {"main": placeholders("README.md"), "4.0bpw": files_of("exl2-llama-4.0bpw-h6"), "6.5": {}},
    "a/escape": {
        "main": placeholders("model.safetensors")
        | {"config.json": b"{}", "model.safetensors.index.json": b'{"weight_map": {"w": "../x.safetensors"}}'}
    },
}


def digest(content):
    return hashlib.sha1(content).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        parts = unquote(urlsplit(self.path).path).removeprefix("/api/models").split("/")[1:]
        repo, (action, revision, *rest) = "/".join(parts[:2]), [*parts[2:], "main", "main"][: max(2, len(parts) - 2)]
        if repo not in REPOS:
            return self.reply(404, {}, {"X-Error-Code": "GatedRepo" if repo == "a/gated" else "RepoNotFound"})
        commits = {digest(name.encode()): name for name in REPOS[repo]}
        branch = commits.get(revision, revision)
        if branch not in REPOS[repo]:
            return self.reply(404, {}, {"X-Error-Code": "RevisionNotFound"})
        files, commit = REPOS[repo][branch], digest(branch.encode())
        if action == "refs":
            refs = [{"name": name, "ref": name, "targetCommit": target} for target, name in commits.items()]
            return self.reply(200, {"branches": refs, "converts": [], "tags": []})
        if action == "tree":
            tree = [{"type": "file", "path": n, "size": len(data), "oid": digest(data)} for n, data in files.items()]
            return self.reply(200, tree)
        if action == "resolve":
            name = "/".join(rest)
            self.server.sent.update([name] if self.command == "GET" else [])
            return self.reply(200, files[name], {"ETag": digest(files[name]), "X-Repo-Commit": commit})
        return self.reply(200, {"id": repo, "sha": commit, "siblings": [{"rfilename": name} for name in files]})

    do_HEAD = do_GET

    def reply(self, status, content, headers=None):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.sent = set()
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    endpoint = f"http://127.0.0.1:{server.server_port}"
    settings = {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(hf_api.api, "endpoint", endpoint)
    monkeypatch.chdir(tmp_path)
    yield server
    server.shutdown()
    server.server_close()


def test_a_folder_s_indexed_weights_and_settings_are_all_that_is_fetched(hub, capfd):
    assert open_source("a/plain").detection.plugin.name == "fp16"
    assert hub.sent == files_of("fp16-gemma2-sharded").keys()
    assert not capfd.readouterr().err


def test_a_tokenizer_needs_no_weights(hub):
    local = load_tokenizer(model_path("fp16-gemma2-sharded"))
    assert load_tokenizer("a/plain").encode("A packed weight") == local.encode("A packed weight")
    assert not any(name.endswith((".safetensors", ".bin", ".gguf")) for name in hub.sent)


@pytest.mark.parametrize(
    ("model", "revision", "file"),
    [
        ("a/many:Q4_K_M", None, "m-Q4_K_M.gguf"),
        ("a/many:q4_k_s", None, "m-Q4_K_S.gguf"),
        ("a/many:F16", None, "m-F16.gguf"),
        ("a/many:m[1].gguf", None, "m[1].gguf"),
        ("a/one", None, "m-Q8_0.gguf"),
        ("a/one", "old", "m-Q2_K.gguf"),
        ("a/one:old", None, "m-Q2_K.gguf"),
        ("a/one:Q2_K", "old", "m-Q2_K.gguf"),
    ],
)
def test_one_file_of_many_is_fetched(hub, model, revision, file):
    assert fetch(model, revision).read_text() == file
    assert hub.sent == {file}


def test_every_part_of_a_split_model_is_fetched(hub):
    assert open_source("a/many:Q4_0").checkpoint.path.name == "llama-Q4_0-00001-of-00003.gguf"
    assert hub.sent == files_of("gguf-llama-split-q4_0", "Q4_0/").keys()


def test_a_name_picks_a_branch():
    assert open_source("a/branches:4.0bpw").detection.plugin.name == "exl2"


@pytest.mark.parametrize(
    ("model", "revision", "message"),
    [
        ("a/many", None, r"several models; choose with a/many:NAME from Q4_0/\S+1-of-00003\.gguf, m-BF16.*\]\.gguf$"),
        ("a/many:Q4_K", None, r"nothing named Q4_K; .*m-Q4_K_M\.gguf, m-Q4_K_S\.gguf"),
        ("a/branches", None, r"has no model; choose with a/branches:NAME from 4\.0bpw, 6\.5$"),
        ("a/branches:5.0", None, r"nothing named 5\.0; .* from 4\.0bpw, 6\.5$"),
        ("a/one", "new", "revision new of a/one: the repo has no such revision"),
        ("a/absent", None, "a/absent: no such file or folder, .* the Hub has no such repo"),
        ("a/absent:Q4_0", None, "the Hub has no such repo"),
        ("a/gated", None, "gated"),
        ("a/escape", None, "points outside"),
    ],
)
def test_what_cannot_be_fetched_is_explained_before_any_weights_are(hub, model, revision, message):
    with pytest.raises(QServeError, match=message):
        fetch(model, revision)
    assert all(name.endswith(".json") for name in hub.sent)


@pytest.mark.parametrize("model", ["a/plain", "a/many:Q4_0", "a/branches:4.0bpw", "a/one"])
def test_a_cached_model_needs_no_network(monkeypatch, model):
    path = fetch(model)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fetch(model) == path
    with pytest.raises(QServeError, match="OfflineModeIsEnabled"):
        fetch("a/many:F16")


def test_a_cached_model_outlives_the_hub(hub):
    path = fetch("a/one")
    hub.shutdown()
    hub.server_close()
    assert fetch("a/one") == path


@pytest.mark.parametrize("model", ["models/lama.gguf", "./models/lama.gguf", Path("models/lama.gguf")])
def test_a_mistyped_path_gets_the_name_that_was_meant(model):
    Path("models").mkdir()
    Path("models/llama.gguf").touch()
    with pytest.raises(QServeError, match=r"lama\.gguf: no such file or folder; did you mean models.llama\.gguf\?"):
        fetch(model)


def test_a_local_path_wins_and_has_no_revisions():
    Path("a/one").mkdir(parents=True)
    assert fetch("a/one") == Path("a/one")
    with pytest.raises(QServeError, match="a revision applies to Hub repos only"):
        fetch("a/one", "old")
