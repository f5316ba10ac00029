"""The command line, in this process where that shows enough."""

import dataclasses
import io
import socket
import subprocess
import sys
from unittest import mock

import pytest
from safetensors.numpy import load_file, save_file

from qserve import LLM
from qserve.cli import COMMANDS, main
from qserve.cli.terminal import write_output
from qserve.options import Options
from qserve_core import installed_plugins
from serving import QSERVE
from zoo_cases import expected, model_path

CASE = "exl2-llama-4.0bpw-h6"
MODEL, GREEDY = str(model_path(CASE)), expected(CASE)["greedy"]


@pytest.fixture
def run(capsys):
    def run(*args):
        with mock.patch("qserve.cli.start_logging"), pytest.raises(SystemExit) as ended:
            main(list(map(str, args)))
        return ended.value.code or 0, *capsys.readouterr()

    return run


@pytest.fixture
def refusal(run):
    def refusal(*args):
        status, out, error = run(*args)
        assert status and not out and error.startswith("qserve: error: ") and error.count("\n") == 1, error
        return error

    return refusal


@pytest.fixture
def launch(run):
    """What a launch line would load and serve."""

    def launch(line):
        with mock.patch("qserve.llm.LLM") as llm, mock.patch("qserve.server.run.serve_until_signal") as serve:
            serve.side_effect = lambda llm, listener, settings: seen.update(
                vars(settings), host=listener.getsockname()[0]
            )
            seen = {}
            status, _, error = run(*line.split(), "--port", "0")
        assert status == 0, error
        return seen | llm.call_args.kwargs | {"model": llm.call_args.args[0]}

    return launch


def test_generate_prints_the_golden_text(run):
    flags = ["--prompt", GREEDY["prompt"], "--max-tokens", 16, "--temperature", 0, "--quant", "exl2", "--device", "cpu"]
    assert run("generate", MODEL, *flags) == (0, GREEDY["text"] + "\n", "")


def test_chat_remembers_the_conversation_until_it_is_cleared(run, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("One\n\nTwo\n/clear\nOne\n"))
    with LLM(MODEL, device="cpu") as llm:
        messages = [{"role": "user", "content": "One"}]
        first = llm.chat(messages, max_tokens=6, temperature=0)[0].text
        messages += [{"role": "assistant", "content": first}, {"role": "user", "content": "Two"}]
        second = llm.chat(messages, max_tokens=6, temperature=0)[0].text
    assert (
        run("chat", MODEL, "--max-tokens", 6, "--temperature", 0, "--device", "cpu")[1]
        == f"{first}\n{second}\n{first}\n"
    )


def test_plugins_lists_declarations_and_failures(run, monkeypatch):
    monkeypatch.setitem(installed_plugins().failures, "shaky", "ImportError: \x1b[2J")
    _, out, _ = run("plugins")
    for name, plugin in installed_plugins().plugins.items():
        assert f"{name} {plugin.version}" in out and plugin.format.head in out
    assert "bfloat16" in out and "llvm: " in out and "shaky: failed to load: ImportError: \\x1b[2J" in out


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(run, command):
    status, out, _ = run(command, "--help")
    assert status == 0 and f"qserve {command}" in out


def test_every_option_is_a_flag(run):
    for command in ("serve", "generate", "chat"):
        out = run(command, "--help")[1]
        assert all(f"--{option.name.replace('_', '-')}" in out for option in dataclasses.fields(Options))


@pytest.mark.parametrize(
    ("args", "absent"), [(["--help"], "numpy"), (["--version"], "numpy"), (["serve", "--help"], "aiohttp")]
)
def test_help_imports_nothing_slow(args, absent):
    done = subprocess.run(
        [QSERVE[0], "-X", "importtime", *QSERVE[1:], *args], capture_output=True, text=True, check=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "qserve" in done.stdout and "click" in imported and not imported & {absent, "torch", "tokenizers"}


@pytest.mark.parametrize(
    ("line", "want"),
    [
        ("M", {"host": "127.0.0.1", "names": ("M",), "api_keys": (), "allowed_origins": (), "speculation": True}),
        ("--quant exl2 --api-key a M", {"quant": "exl2", "api_keys": ("a",)}),
        (
            "serve M --max_model_len=8K --api-key a b --served-model-name x y -q gptq_marlin --dtype half "
            "--no-enable-prefix-caching --tensor-parallel-size 1 --gpu-memory-utilization 0.8 --enforce-eager "
            "--enable-auto-tool-choice --tool-call-parser llama3_json --swap-space 4 --disable-log-requests "
            '--allowed-origins ["*"] --max-num-batched-tokens 1.5k --seed 0',
            {
                "max_model_len": 8192, "api_keys": ("a", "b"), "names": ("x", "y"), "quant": "gptq", "dtype": "half",
                "enable_prefix_caching": False, "tool_call_parser": "llama3_json", "allowed_origins": ("*",),
                "max_num_batched_tokens": 1500,
            },
        ),
        ("--model M -tp 1 --api-keys a,b -gmu 0.5", {"api_keys": ("a", "b"), "gpu_memory_utilization": 0.5}),
        ("--model-id M --quantize exl2 --num-shard 1 --max-total-tokens 99", {"quant": "exl2", "max_model_len": 99}),
        ("-m M -c 0 -ngl 99 -t 3 -np 4 --jinja -a x", {"max_model_len": None, "threads": 3, "max_num_seqs": 4}),
    ],
    ids=lambda value: str(value)[:30],
)  # fmt: skip
def test_launch_lines_of_other_servers(launch, line, want):
    assert launch(line).items() >= (want | {"model": "M"}).items()


@pytest.mark.parametrize("key", ["QSERVE_API_KEY", "QSERVE_API_KEYS", "VLLM_API_KEY"])
def test_flags_come_from_the_environment_unless_typed(launch, monkeypatch, key):
    for name, value in {key: "k", "QSERVE_MODEL": "E", "QSERVE_SPECULATION": "0", "QSERVE_THREADS": "5"}.items():
        monkeypatch.setenv(name, value)
    assert launch("").items() >= {"model": "E", "api_keys": ("k",), "speculation": False, "threads": 5}.items()
    assert launch("M --threads 2").items() >= {"model": "M", "threads": 2}.items()


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ([MODEL, "--max-model-length", 5], "--max-model-len"),
        (["genrate", MODEL], "did you mean generate"),
        (["--quant", "exl2"], "name a model"),
        ([MODEL, "--model", MODEL], "twice"),
        ([MODEL, "--dtype", "int4"], "float16"),
        ([MODEL, "--threads", 0], "positive"),
        ([MODEL, "--api-key", ""], "not empty"),
        ([MODEL, "--pipeline-parallel-size", 2], "not supported"),
        ([MODEL, "--chat-template", "absent.jinja"], "absent.jinja"),
        ([MODEL, "--quant", "gptq", "--port", 0], "exl2"),
        (["generate", "./a\x1b[2J\nb", "--prompt", "A"], "a\\x1b[2J\\nb"),
        (["generate", MODEL, "--prompt", "A", "--top-p", 2], "top_p"),
    ],
)
def test_a_mistake_gets_one_line(refusal, args, words):
    assert words in refusal(*args)


def test_a_stray_argument_is_not_quoted_since_it_may_be_a_key(refusal):
    assert "sk-two" not in refusal("--api-key", "sk-one", MODEL, "sk-two")


NORM = "model.norm.weight"


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda tensors: tensors.pop(NORM), NORM),
        (lambda tensors: tensors.update({NORM: tensors[NORM][1:]}), NORM),
        (lambda tensors: tensors.update({"model.extra.weight": tensors[NORM]}), "model.extra.weight"),
        ("truncated", "truncated"),
        ("architecture", "Mystery"),
    ],
)
def test_a_damaged_checkpoint_gets_one_line_that_names_the_cause(refusal, tmp_path, damage, words):
    for path in model_path(CASE).iterdir():
        content = path.read_bytes()
        if damage == "architecture" and path.name == "config.json":
            content = content.replace(b"Llama", b"Mystery").replace(b"llama", b"mystery")
        (tmp_path / path.name).write_bytes(content[:-9] if (damage, path.stem) == ("truncated", "output") else content)
    if callable(damage):
        tensors = load_file(model_path(CASE) / "output.safetensors")
        damage(tensors)
        save_file(tensors, tmp_path / "output.safetensors")
    assert words in refusal(tmp_path, "--port", 0)


def test_a_port_in_use_is_reported_before_the_model_is_opened(refusal):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "cannot listen on 127.0.0.1" in refusal("./absent", "--port", taken.getsockname()[1])


def test_a_model_cannot_send_commands_to_a_terminal(capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    write_output("é\x1b[2J\x9b\n")
    assert capsys.readouterr().out == "é\\x1b[2J\\x9b\n"
