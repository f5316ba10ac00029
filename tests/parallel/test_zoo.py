"""The zoo on ranks that qserve starts. `pytest -m sweep` runs every case."""

import psutil
import pytest

from folder_edits import copy_case, edit_json
from qserve import LLM
from zoo_cases import CASES, CONTEXT, assert_matches_golden, expected, golden, model_path

EACH_FORMAT = (
    "awq-llama-4bit-g128", "exl2-llama-4.0bpw-h6", "fp16-llama-bf16", "gguf-llama-q4_k_m",
    "gptq-llama-4bit-g128-actorder",
)  # fmt: skip
ARITHMETIC = {"auto": "int8", "float32": "float32"}


def check(case, folder, ranks, dtype):
    greedy, before = expected(case)["greedy"], psutil.Process().children()
    with LLM(folder, dtype=dtype, device="cpu", max_model_len=CONTEXT, tensor_parallel_size=ranks) as llm:
        assert_matches_golden(case, llm.logits(golden(case)["input_ids"].tolist()), ARITHMETIC[dtype])
        results = llm.generate([greedy["prompt"]] * 2, max_tokens=len(greedy["ids"]), temperature=0)
    assert [(result.token_ids, result.text) for result in results] == [(greedy["ids"], greedy["text"])] * 2
    assert set(psutil.Process().children()) <= set(before)


@pytest.mark.parametrize("case", EACH_FORMAT)
def test_each_format_on_two_ranks(case):
    check(case, model_path(case), 2, "auto")


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", ARITHMETIC)
@pytest.mark.parametrize("case", CASES)
def test_every_case_on_two_ranks(case, dtype):
    check(case, model_path(case), 2, dtype)


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", ARITHMETIC)
@pytest.mark.parametrize("settings", ["with settings", "without"])
@pytest.mark.parametrize("case", [case for case in CASES if "exl2" in case or "actorder" in case])
def test_permuted_cases_on_four_ranks(case, settings, dtype, tmp_path):
    folder = copy_case(case, tmp_path)
    if settings == "without":
        (folder / "quantize_config.json").unlink(missing_ok=True)
        with edit_json(folder / "config.json") as config:
            config.pop("quantization_config", None)
    check(case, folder, 4, dtype)
