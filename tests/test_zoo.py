"""Every checkpoint of the zoo gives its golden logits, tokens and text."""

import pytest

from qserve import LLM, load_tokenizer
from zoo_cases import CASES, CONTEXT, assert_matches_golden, expected, golden, model_path


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(
    ("backend", "dtype", "arithmetic"),
    [("llvm", "auto", "int8"), ("llvm", "float32", "float32"), ("torch", "float32", "float32")],
)
def test_golden(case, backend, dtype, arithmetic):
    greedy = expected(case)["greedy"]
    with LLM(
        model_path(case), case.partition("-")[0], dtype=dtype, device="cpu", backend=backend, max_model_len=CONTEXT
    ) as llm:
        assert_matches_golden(case, llm.logits(golden(case)["input_ids"].tolist()), arithmetic)
        (result,) = llm.generate([greedy["prompt"]], max_tokens=len(greedy["ids"]), temperature=0)
    assert (result.token_ids, result.text) == (greedy["ids"], greedy["text"])


@pytest.mark.parametrize("case", CASES)
def test_tokenizer(case):
    ids = load_tokenizer(model_path(case)).encode(expected(case)["text"], add_special_tokens=True)
    assert ids == golden(case)["input_ids"].tolist()
