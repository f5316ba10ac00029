"""Each sampling field, on a model whose logits are known."""

import json
import re

import numpy as np
import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor

from qserve import QServeError
from qserve_core import RequestError
from scripted import BYTE_LEVEL, SENTENCEPIECE, assert_idle, favouring, noise, say, scripted_llm, tokenizer_folder

STEADY = noise([1])


def test_penalties_and_bias_follow_their_definitions():
    prompt = np.argsort(-STEADY)[[0, 3]].tolist()
    fields = {"presence_penalty": 0.4, "frequency_penalty": 0.7, "repetition_penalty": 1.3, "logit_bias": {"9": 5}}
    llm = scripted_llm(lambda context: STEADY.copy())
    want = []
    for _ in range(60):
        row = torch.tensor(STEADY + 5 * (np.arange(512) == 9))[None]
        row = RepetitionPenaltyLogitsProcessor(1.3)(torch.tensor([prompt + want]), row)[0].numpy()
        counts = np.bincount(np.array(want, int), minlength=512)
        want.append(int((row - 0.7 * counts - 0.4 * (counts > 0)).argmax()))
    assert llm.generate(prompt, max_tokens=60, temperature=0, ignore_eos=True, **fields)[0].token_ids == want


def test_draws_follow_the_distribution_across_positions_and_across_seeds():
    chances = np.array([0.5, 0.25, 0.15, 0.1])
    row = np.full(512, -np.inf, np.float32)
    row[10:14] = np.log(chances)
    llm = scripted_llm(lambda context: row, speculation=False)
    along = [token for result in llm.generate([5], max_tokens=500, n=4, seed=1) for token in result.token_ids]
    across = [r.token_ids[0] for seed in range(0, 2000, 100) for r in llm.generate([5], max_tokens=1, n=100, seed=seed)]
    for tokens in (along, across):
        assert np.bincount(tokens)[10:] / 2000 == pytest.approx(chances, abs=0.035)


def test_requests_vary_without_a_seed_and_repeat_with_one():
    llm = scripted_llm()

    def run(**seed):
        return [result.token_ids for result in llm.generate("A", n=2, ignore_eos=True, **seed)]

    assert run() != run()
    assert run(seed=3) == run(seed=3) != run(seed=5)
    assert run(seed=3)[0] != run(seed=3)[1]


def test_logprobs_are_the_models_own_whatever_shapes_the_sampling():
    llm = scripted_llm()
    (result,) = llm.generate([5, 6], max_tokens=3, temperature=0.5, logprobs=4, logit_bias={77: 100})
    assert result.token_ids == [77] * 3
    for count, scored in enumerate(result.logprobs):
        values, ids = torch.tensor(noise([5, 6] + [77] * count)).log_softmax(0).sort(descending=True)
        assert [token for token, _ in scored.top] == ids[:4].tolist()
        assert [value for _, value in scored.top] == pytest.approx(values[:4].tolist(), abs=1e-5)
        assert (ids[scored.rank - 1], scored.logprob) == (77, pytest.approx(values[scored.rank - 1].item(), abs=1e-5))


def test_stop_tokens_min_tokens_and_ignore_eos():
    llm = scripted_llm(lambda context: favouring(2) + favouring(300) / 2)
    for fields, ids, reason in [
        ({}, [2], "stop"),
        ({"min_tokens": 3}, [300, 300, 300, 2], "stop"),
        ({"ignore_eos": True}, [2] * 5, "length"),
        ({"ignore_eos": True, "stop_token_ids": [2]}, [2], "stop"),
        ({"allowed_token_ids": [300, 301]}, [300] * 5, "length"),
    ]:
        (result,) = llm.generate("A", max_tokens=5, temperature=0, **fields)
        assert (result.token_ids, result.finish_reason) == (ids, reason)


def test_every_listed_stop_token_ends_the_turn_without_its_text(tmp_path):
    folder = tokenizer_folder(tmp_path, files={"generation_config.json": {"eos_token_id": [510, 511]}})
    llm = scripted_llm(case=BYTE_LEVEL, tokenizer=folder)
    for stop in (510, 511):
        say(llm, "Done", then=stop)
        (result,) = llm.generate("A", temperature=0, skip_special_tokens=False)
        assert (result.text, result.finish_reason, result.token_ids[-1]) == ("Done", "stop", stop)


@pytest.mark.parametrize(
    ("fields", "text", "reason"),
    [
        ({"stop": "own fox"}, "The quick br", "own fox"),
        ({"stop": ["own fox"], "include_stop_str_in_output": True}, "The quick brown fox", "own fox"),
        ({"stop": ["own cat", "jumps!"]}, "The quick brown fox jumps", None),
        ({"stop": ["T", "j"], "min_tokens": 4}, "The quick brown fox ", "j"),
    ],
)
def test_stop_strings_are_held_back_and_released_if_no_match_follows(fields, text, reason):
    llm = scripted_llm(case=BYTE_LEVEL)
    say(llm, "The quick brown fox jumps")
    pieces = list(llm.stream("A", max_tokens=50, temperature=0, **fields))
    assert ("".join(pieces), pieces[-1].completion.stop_reason) == (text, reason)


@pytest.mark.parametrize(("case", "lead"), [(SENTENCEPIECE, " "), (BYTE_LEVEL, "")])
def test_streamed_characters_and_spaces_arrive_whole(case, lead):
    llm, text = scripted_llm(case=case), "naïve  日本語 🦙 the weight"
    say(llm, text)
    pieces = list(llm.stream("A", max_tokens=60, temperature=0))
    assert len(pieces) > 15
    assert "".join(pieces) == llm.generate("A", max_tokens=60, temperature=0)[0].text == lead + text


@pytest.mark.parametrize("fields", [{"temperature": 0}, {}, {"logprobs": 2}, {"guided_regex": "[a-z]+"}])
def test_spare_rows_of_the_head_are_never_sampled(fields):
    llm = scripted_llm(lambda context: noise(context, 544) + favouring(530, 544), width=544)
    (result,) = llm.generate("A", **fields)
    assert max(result.token_ids + [token for scored in result.logprobs for token, _ in scored.top]) < 512


@pytest.mark.parametrize("fields", [{}, {"logprobs": 1}, {"allowed_token_ids": [8]}, {"prompt_logprobs": 0}])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_logits_that_are_not_finite_fail_that_request_alone(fields, poison):
    llm = scripted_llm(lambda context: np.where(favouring(5), poison, 0) if context[0] == 66 else noise(context))
    good = llm.stream([3], max_tokens=20, ignore_eos=True)
    first = next(good)
    with pytest.raises(QServeError, match="not finite"):
        llm.generate([66, 4], **fields)
    assert sum(len(piece.completion.token_ids) for piece in [first, *good]) == 20
    assert_idle(llm)


SCHEMA = {
    "type": "object", "required": ["size", "kind"], "additionalProperties": False,
    "properties": {"size": {"type": "integer", "minimum": 0, "maximum": 99}, "kind": {"enum": ["é", "b"]}},
}  # fmt: skip


@pytest.mark.parametrize("case", [SENTENCEPIECE, BYTE_LEVEL])
@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}}}, None),
        ({"guided_json": json.dumps(SCHEMA)}, None),
        ({"structured_outputs": {"json": SCHEMA}, "min_tokens": 90, "ignore_eos": True}, None),
        ({"structured_outputs": {"regex": r"[0-9]{3}-[a-c]{2}"}}, r"\d{3}-[a-c]{2}"),
        ({"guided_choice": ['say "yes"', "n\\o", "🦙"]}, r'say "yes"|n\\o|🦙'),
        ({"guided_grammar": 'root ::= "(" [a-b] ")"'}, r"\([ab]\)"),
        ({"structured_outputs": {"grammar": 'start: "x" /[0-9]/'}}, r"x\d"),
    ],
)
def test_structured_output_holds_a_random_model_to_its_grammar(case, fields, pattern):
    for result in scripted_llm(case=case).generate("A", max_tokens=100, n=4, seed=0, **fields):
        assert result.finish_reason == "stop"
        assert re.fullmatch(pattern or r'\{"size": \d\d?, "kind": "[éb]"\}', result.text)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("temperature", -1), ("temperature", float("nan")), ("temperature", "1"), ("temperature", 10**400),
        ("top_p", 0), ("top_p", 1.5), ("top_k", -2), ("top_k", 1.5), ("min_p", 2), ("n", 0), ("n", 129), ("n", True),
        ("max_tokens", -1), ("max_tokens", 512), ("min_tokens", 512), ("seed", 2**64), ("presence_penalty", 3),
        ("repetition_penalty", 0), ("logit_bias", {"512": 1}), ("logit_bias", {"-1": 1}), ("logit_bias", {"a": 1}),
        ("logit_bias", [1]), ("stop", [""]), ("stop", [1]), ("stop", ["a"] * 65), ("stop", "a" * 257),
        ("stop", "\ud800"), ("stop_token_ids", [512]), ("allowed_token_ids", []), ("logprobs", 21),
        ("top_logprobs", 2), ("ignore_eos", "yes"), ("guided_regex", "("), ("guided_regex", "\ud800"),
        ("guided_json", "{"), ("guided_json", {"type": "nothing"}), ("guided_choice", []), ("guided_grammar", "?!"),
        ("guided_json", {"description": "a" * 200_000}), ("temprature", 1),
    ],
    ids=lambda value: ascii(value)[:20],
)  # fmt: skip
def test_a_bad_field_is_refused_by_name(field, value):
    with pytest.raises(RequestError, match=field if field != "max_tokens" else "max") as raised:
        scripted_llm().generate("A", **{field: value})
    assert raised.value.field == field


@pytest.mark.parametrize(
    "prompt",
    [[[]], [512], [-1], [1, 2.0], [[1, True]], [None], "\ud800", "a" * 10**6, [5] * 512],
    ids=lambda value: ascii(value)[:20],
)
def test_a_bad_prompt_is_refused(prompt):
    with pytest.raises(RequestError):
        scripted_llm().generate(prompt)
