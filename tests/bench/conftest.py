import pytest

from qserve.bench.shapes import random_checkpoint


@pytest.fixture(autouse=True)
def small_probes(monkeypatch):
    monkeypatch.setattr("qserve.bench.limits.PROBE_BYTES", 4 << 20)
    monkeypatch.setattr("qserve_kernels.llvm.probes.ITEMS_PER_THREAD", 1)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    cache = tmp_path_factory.mktemp("models")
    return lambda format_name: random_checkpoint("tiny", format_name, cache)
