"""docs/plugins.md, followed as it is written, in a virtual environment that borrows this one's packages."""

import os
import re
import shlex
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from serving import launched
from triton_interpreter import HAS_TRITON
from zoo_cases import expected, model_path

PAGE = Path(__file__).parents[2] / "docs" / "plugins.md"
CASE = "fp16-llama-bf16"
# The one stand-in is for the download, which gives a model of the zoo.
PRELUDE = f"""
hf() {{ cp -R {shlex.quote(str(model_path(CASE)))} plain && chmod -R u+w plain; }}
qserve() {{ python -m qserve.cli "$@"; }}
pip() {{ python -m pip "$@"; }}
pytest() {{ python -m pytest "$@"; }}
"""
OFFLINE = {"PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0", "PIP_NO_DEPS": "1"}  # pip reads 0 as "no isolation"


def borrowing_environment(folder):
    venv.create(folder)
    (packages,) = folder.glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text(f"import site; list(map(site.addsitedir, {site.getsitepackages()!r}))\n")
    return os.environ | OFFLINE | {"PATH": f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}"}


def save(block, folder):
    adding, name = re.match(r" *# (Add to the end of )?(\S+)\n", block).groups()
    with (folder / name).open("a" if adding else "x", encoding="utf-8") as file:
        file.write("\n" + block)


def patch(block, path):
    old, new = ("".join(line[1:] for line in block.splitlines(True) if line[0] != sign) for sign in "+-")
    text = path.read_text(encoding="utf-8")
    assert text.count(old) == 1
    path.write_text(text.replace(old, new), encoding="utf-8")


def assert_serves_the_golden_text(python, arguments):
    greedy = expected(CASE)["greedy"]
    with launched(*arguments, program=[python, "-m", "qserve.cli"]) as server:
        body = {"prompt": greedy["prompt"], "max_tokens": 16, "temperature": 0}
        assert server.json("/v1/completions", body)["choices"][0]["text"] == greedy["text"]


@pytest.mark.skipif(sys.platform == "win32" or not HAS_TRITON, reason="it needs bash and Triton")
def test_the_tutorial_works_as_written(tmp_path, monkeypatch):
    environment, folder, outputs = borrowing_environment(tmp_path / "venv"), tmp_path / "empty", {}
    folder.mkdir()
    monkeypatch.chdir(folder)
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", PAGE.read_text(encoding="utf-8"), re.DOTALL | re.M):
        if language == "diff":
            patch(block, folder / "qserve_octet" / "__init__.py")
        elif language != "sh":
            save(block, folder)
        for line in block.splitlines() if language == "sh" else ():
            if line.startswith("qserve serve"):
                assert_serves_the_golden_text(tmp_path / "venv" / "bin" / "python", line.split()[1:])
                outputs[line] = "served"
                continue
            done = subprocess.run(["bash", "-ec", PRELUDE + line], env=environment, capture_output=True, text=True)
            assert done.returncode == 0, f"{line}\n{done.stdout}{done.stderr}"
            outputs[line] = done.stdout

    assert outputs["qserve serve model"] == "served"
    assert "equal to dequantize in 7 of 7" in outputs["qserve plugins check octet model"]
    interpreted = outputs["TRITON_INTERPRET=1 qserve plugins check octet model"]
    assert "on llvm, torch, triton" in interpreted and "not checked" not in interpreted
    assert "7 passed" in outputs["pytest test_octet.py"]
