"""The zoo's cases, and the comparison that its README defines."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

ZOO = Path(__file__).parent / "zoo"
CASES = sorted(path.name for path in ZOO.iterdir() if path.is_dir())
RELATIVE_ERROR = {"float32": 0.004, "float16": 0.02, "bfloat16": 0.02, "int8": 0.03}
ROUTED = ("mixtral", "moe", "sparsetral")
CONTEXT = 2048  # short enough for the rotary factors of the Phi-3 goldens


def model_path(case):
    return ZOO / case / "model"


def expected(case):
    return json.loads((ZOO / case / "expected.json").read_text(encoding="utf-8"))


def golden(case):
    return load_file(ZOO / case / "expected.safetensors")


def divergence(got, want):
    """The mean KL divergence and the median relative error of rows of logits."""
    got, want = (np.asarray(logits, np.float64) for logits in (got, want))
    got, want = got - got.mean(1, keepdims=True), want - want.mean(1, keepdims=True)
    log_got, log_want = (x - np.logaddexp.reduce(x, 1, keepdims=True) for x in (got, want))
    kl = (np.exp(log_want) * (log_want - log_got)).sum(1).mean()
    return kl, np.median(np.linalg.norm(got - want, axis=1) / np.linalg.norm(want, axis=1))


def assert_matches_golden(case, logits, arithmetic):
    kl, error = divergence(logits, golden(case)["logits"])
    assert kl < (5e-3 if any(name in case for name in ROUTED) else 1e-3), (kl, error)
    assert error < RELATIVE_ERROR[arithmetic], (kl, error)
