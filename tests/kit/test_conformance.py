"""The kit passes the real plugins, and fails one that is broken for each check."""

import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch

from folder_edits import copy_case
from qserve.cli import main
from qserve.testing import CHECKS, ConformanceError, UncheckedWarning, assert_conforms, run_checks
from qserve_core import (
    Checkpoint,
    CheckpointError,
    Claim,
    DtypePolicy,
    Encoding,
    Format,
    Kernel,
    LinearMethod,
    PackedWeight,
    QServeError,
    Segment,
    Slab,
    WeightLoader,
    hookimpl,
    installed_plugins,
)
from qserve_kernels.synthetic import write_random
from zoo_cases import model_path

CASES = [
    "fp16-gemma2-sharded", "gptq-llama-4bit-g128-actorder", "gptq-qwen2-4bit-g32-asym", "exl2-llama-4.0bpw-h6",
    "gguf-llama-split-q4_0", "gguf-llama-tied-q6_k", "gguf-phi3-iq2_m", "awq-llama-4bit-g128",
]  # fmt: skip
CONFIG = {
    "vocab_size": 260, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2,
}  # fmt: skip


class Weight(LinearMethod):
    encoding = Encoding(8, 32)

    def __init__(self, codes, steps):
        super().__init__(*codes.shape)
        self.codes, self.steps = codes, steps

    def dequantize(self, rows):
        return (self.codes[rows].astype(np.float32) - 128) * self.steps[rows].repeat(32, 1)

    def read(self, rows):
        return Slab(self.codes[rows], self.steps[rows])

    def packed(self):
        return PackedWeight(self.rows, [Segment(self.encoding, self.columns, self.read)])


class Loader(WeightLoader):
    def quantized(self, module, rows, columns):
        if f"{module}.weight" in self.checkpoint.tensors:
            return None
        return Weight(self.take(module, "codes", "uint8", (rows, columns)), self.steps(module, rows, columns))

    def steps(self, module, rows, columns):
        return self.take(module, "steps", "float16", (rows, columns // 32))

    def take(self, module, suffix, dtype, shape):
        return self.checkpoint.take(f"{module}.{suffix}", [dtype], shape).read()


class Toy:
    @hookimpl
    def qserve_format(self):
        return Format(1, "A toy", ("codes", "steps"), ("8-bit",), "quantized", {"torch": "its own"})

    @hookimpl
    def qserve_claim(self, checkpoint):
        return Claim("codes") if any("codes" in module for module in checkpoint.modules.values()) else None

    @hookimpl
    def qserve_loader(self, checkpoint):
        return Loader(checkpoint)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    def store(matrix):
        codes = matrix.words(matrix.rows, matrix.columns // 4).view(np.uint8)
        return {"codes": codes, "steps": matrix.scales(8, matrix.rows, matrix.columns // 32)}

    return write_random(CONFIG, tmp_path_factory.mktemp("toy"), store, head=store)


@pytest.fixture
def install(monkeypatch):
    """Registers the toy, with some attributes of one of its classes replaced."""

    def install(owner=Toy, **attributes):
        for name, value in attributes.items():
            monkeypatch.setattr(owner, name, hookimpl(value) if owner is Toy else value, raising=False)
        monkeypatch.setattr(installed_plugins(), "plugins", dict(installed_plugins().plugins))
        monkeypatch.setattr(installed_plugins(), "failures", {})
        installed_plugins().register("toy", Toy())

    return install


def kernel_of(multiply, backend="torch"):
    def kernel(self, target):
        weight = torch.from_numpy(self.dequantize(np.arange(self.rows)))
        return Kernel(lambda x: multiply(x, weight)) if target.backend == backend else None

    return kernel


def ignoring(self, module, suffix, dtype, shape):
    self.checkpoint.ignore(*self.checkpoint.tensors)
    return self.checkpoint.take(f"{module}.{suffix}", [dtype], shape).read()


def with_default_steps(self, module, rows, columns):
    stored = f"{module}.steps" in self.checkpoint.tensors
    return (
        self.take(module, "steps", "float16", (rows, columns // 32)) if stored else np.ones((rows, columns // 32), "e")
    )


def without_head(self, module):
    self.checkpoint.ignore("lm_head.codes", "lm_head.steps")
    return module != "lm_head" and module in self.checkpoint.modules


def embedding_as_head(self, module, rows, columns):
    self.checkpoint.ignore("lm_head.codes", "lm_head.steps")
    return WeightLoader.linear(self, module.replace("lm_head", "model.embed_tokens"), rows, columns)


def unnamed(self, module, suffix, dtype, shape):
    try:
        return self.checkpoint.take(f"{module}.{suffix}", [dtype], shape).read()
    except CheckpointError:
        raise CheckpointError("bad checkpoint") from None


def opens_anything(self, path):
    return Checkpoint(path, {}, {}, "toy") if path.suffix == ".gguf" else None


def peeks(self, path):
    assert all(file.read_bytes()[0] != 255 for file in path.iterdir())


# name: the check, the class and its broken attributes, the hook that is named, and words of the message
BROKEN = {
    "claims nothing": ("claims", Toy, {"qserve_claim": lambda self, checkpoint: None}, "qserve_claim", "no plugin"),
    "claims all": ("claims", Toy, {"qserve_claim": lambda self, checkpoint: Claim("")}, "qserve_claim", "wrote"),
    "claims with True": ("claims", Toy, {"qserve_claim": lambda self, checkpoint: True}, "qserve_claim", "a bool"),
    "opens another's file": ("claims", Toy, {"qserve_open": opens_anything}, "qserve_open", "gguf wrote"),
    "writes another format": (
        "claims", Toy, {"qserve_random_writers": lambda self: {"": write_random}}, "qserve_random_writers", "claim",
    ),
    "has no loader": ("tensors", Toy, {"qserve_loader": lambda self, checkpoint: 0}, "qserve_loader", "WeightLoader"),
    "leaves a tensor": (
        "tensors", Loader, {"steps": lambda self, module, *_: self.checkpoint.tensors[f"{module}.steps"].read()},
        "WeightLoader.quantized", "steps is not part",
    ),
    "is one code off": (
        "packed", Weight, {"read": lambda self, rows: Slab(self.codes[rows] | 1, self.steps[rows])},
        "LinearMethod.packed", "where dequantize gives",
    ),
    "reads rows in order": (
        "packed", Weight, {"read": lambda self, rows: Slab(self.codes[np.sort(rows)], self.steps[np.sort(rows)])},
        "LinearMethod.packed", "where dequantize gives",
    ),
    "understates its width": ("packed", Weight, {"encoding": Encoding(7, 32)}, "LinearMethod.packed", "0 to 127"),
    "understates its scales": (
        "packed", Weight, {"encoding": Encoding(8, 32, scale_dtype="bfloat16")}, "LinearMethod.packed", "scale_dtype",
    ),
    "dequantizes to float64": (
        "packed", Weight, {"dequantize": lambda self, rows: np.zeros((len(rows), self.columns))},
        "LinearMethod.dequantize", "float64",
    ),
    "multiplies in float32 alone": (
        "dtypes", Weight, {"kernel": kernel_of(lambda x, w: x @ w.T)}, "LinearMethod.kernel", "float16.*Run",
    ),
    "multiplies one token alone": (
        "dtypes", Weight, {"kernel": kernel_of(lambda x, weight: (x[:1].float() @ weight.T).expand(len(x), -1))},
        "LinearMethod.kernel", "37 tokens",
    ),
    "hides its kernel": (
        "dtypes", Weight, {"kernel": kernel_of(lambda x, w: x.float() @ w.T, "llvm")}, "qserve_format", "llvm",
    ),
    "declares no such dtype": (
        "dtypes", Toy, {"qserve_dtype_policy": lambda self: DtypePolicy(("half",))}, "qserve_dtype_policy", "half",
    ),
    "drops a tied head": ("head", Loader, {"has": without_head}, "WeightLoader.has", "stored head is not used"),
    "always ties": ("head", Loader, {"linear": embedding_as_head}, "WeightLoader.linear", "lm_head"),
    "takes the first rows": (
        "sharding", Weight, {"take_rows": lambda self, rows: Weight(self.codes[: len(rows)], self.steps[: len(rows)])},
        "LinearMethod.take_rows", "first half.*by rows",
    ),
    "guesses a tensor": ("damage", Loader, {"steps": with_default_steps}, "WeightLoader.quantized", "other values"),
    "ignores the unknown": ("damage", Loader, {"take": ignoring}, "WeightLoader.quantized", "stray.* loads"),
    "does not name the tensor": ("damage", Loader, {"take": unnamed}, "WeightLoader.quantized", "does not name"),
    "crashes on an empty file": ("damage", Toy, {"qserve_open": peeks}, "qserve_open", "empty.*IndexError"),
}  # fmt: skip


@pytest.mark.parametrize("case", CASES)
def test_real_plugins_pass_with_every_weight_compared(case, tmp_path):
    folder = copy_case(case, tmp_path)
    before = {path: path.read_bytes() for path in folder.iterdir()}
    results = list(run_checks(case.partition("-")[0], folder))
    assert [(result.check, result.failure) for result in results] == [(check, None) for check in CHECKS]
    assert not [gap for result in results for gap in result.unchecked if "triton" not in gap]
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_the_toy_passes_until_it_is_broken(model, install):
    install(Weight, kernel=kernel_of(lambda x, weight: (x.float() @ weight.T).to(x.dtype)))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*triton", UncheckedWarning)
        assert_conforms("toy", model)


def test_every_check_has_a_broken_plugin():
    assert {check for check, *_ in BROKEN.values()} == set(CHECKS)


@pytest.mark.parametrize("fault", BROKEN)
def test_a_broken_plugin_fails_with_the_hook_to_fix(fault, model, install):
    check, owner, attributes, hook, words = BROKEN[fault]
    install(owner, **attributes)
    with pytest.raises(ConformanceError, match=f"^fix {hook}.*{words}"):
        assert_conforms("toy", model, check)


@pytest.mark.parametrize(
    ("attributes", "gap"),
    [
        ({"dequantize": LinearMethod.dequantize}, "no LinearMethod.dequantize of its own"),
        ({"dequantize": lambda self, rows: self.packed().dequantize(rows)}, "no LinearMethod.dequantize of its own"),
        ({"packed": LinearMethod.packed}, "no packed form"),
    ],
)
def test_a_comparison_with_nothing_is_reported(attributes, gap, model, install):
    install(Weight, **attributes)
    with pytest.warns(UncheckedWarning, match=f"{gap}.*lm_head and 7 more"):
        assert_conforms("toy", model, "packed")


def test_the_command_runs_every_check_and_fails_if_one_does(model, install, capsys):
    install(Loader, has=without_head)
    with pytest.raises(SystemExit) as ended:
        main(["plugins", "check", "toy", str(model)])
    output, errors = capsys.readouterr()
    statuses = dict(line.split()[1::-1] for line in output.splitlines() if not line.startswith(" "))
    assert statuses == dict.fromkeys(CHECKS, "ok") | {"head": "FAILED"}
    assert (ended.value.code, errors) == (1, "qserve: error: plugin toy failed 1 of the checks\n")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("nope", "."), "no plugin is named nope"),
        (("fp16", ".", "all"), "no check all"),
        (("fp16", "/no/such"), "such"),
    ],
)
def test_a_mistake_is_not_the_plugins_failure(arguments, cause):
    with pytest.raises(QServeError, match=cause):
        assert_conforms(*arguments)


def test_another_formats_checkpoint_fails_the_first_check():
    with pytest.raises(ConformanceError, match="goes to gptq, and should go to exl2"):
        assert_conforms("exl2", model_path("gptq-llama-4bit-v2"))


def test_the_kit_does_not_import_pytest():
    subprocess.run([sys.executable, "-c", "import sys, qserve.testing; assert 'pytest' not in sys.modules"], check=True)
