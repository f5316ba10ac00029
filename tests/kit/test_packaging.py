"""The wheel is built from the sdist, as `pip` and `build` do it."""

import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def build(project, target, folder):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", target, "-d", folder], cwd=project, check=True)
    (built,) = folder.glob("*.whl" if target == "wheel" else "*.tar.gz")
    return built


@pytest.mark.parametrize(
    ("project", "packages"),
    [(".", ("core/*", "kernels/*", "plugins/*/*", "runtime/*")), ("examples/qserve-awq", ("*",))],
)
def test_a_small_pure_wheel_holds_the_source_its_types_and_the_licence(project, packages, tmp_path):
    sdist = build(ROOT / project, "sdist", tmp_path)
    with tarfile.open(sdist) as archive:
        assert not [name for name in archive.getnames() if "zoo" in name]
        archive.extractall(tmp_path / "source", filter="data")
    wheel = build(next((tmp_path / "source").iterdir()), "wheel", tmp_path)
    assert wheel.name.endswith("-py3-none-any.whl")
    assert max(wheel.stat().st_size, sdist.stat().st_size) < 1_000_000

    folders = [file.parent for pattern in packages for file in (ROOT / project).glob(f"{pattern}/__init__.py")]
    source = {file.relative_to(folder.parent).as_posix() for folder in folders for file in folder.rglob("*.py")}
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    assert {name for name in names if ".dist-info/" not in name} == source | {f"{f.name}/py.typed" for f in folders}
    assert [name for name in names if name.endswith(".dist-info/licenses/LICENSE")]
