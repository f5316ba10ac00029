"""Sending a step before the last one's tokens have come must change nothing but the time."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qserve_kernels.runner import PAGE
from scripted import assert_idle, assert_pages_add_up, favouring, habitual, noise, scripted_llm, submit

PLAIN = {"temperature": 0, "ignore_eos": True}


def unreliable(context):
    """Cycles after one family of prompts and noise after the other, with now and then a row that is not finite."""
    row = (habitual if context[0] == 20 else noise)(context)
    return row * np.nan if row[1] > 4.5 else row


def outcome(sequence):
    return sequence.tokens, sequence.pieces, sequence.logprobs, sequence.finish_reason, repr(sequence.error)


def drain(llm):
    for _ in range(2000):
        if llm.engine.busy:
            llm.engine.step()
            assert_pages_add_up(llm)
    assert_idle(llm)


REQUESTS = st.fixed_dictionaries({
    "family": st.integers(20, 21), "length": st.sampled_from([1, 20, 29, 31, 32, 60, 88]),
    "pause": st.integers(0, 8), "abort": st.sampled_from([False, False, False, True]),
    "fields": st.fixed_dictionaries({
        "max_tokens": st.sampled_from([3, 4, 12, 40]), "temperature": st.sampled_from([0, 1]),
        "seed": st.integers(0, 3), "stop_token_ids": st.sampled_from([[], [*range(100, 140)]]),
    }),
    "more": st.sampled_from([{}] * 5 + [{"min_tokens": 3}, {"logprobs": 1}, {"prompt_logprobs": 0}, {"stop": "e"}]),
})  # fmt: skip


@settings(max_examples=100, deadline=None, derandomize=True)
@given(
    st.lists(REQUESTS, min_size=1, max_size=6), st.sampled_from([4, 5, 40]), st.sampled_from([2, 20, 64]),
    st.sampled_from([1, 3, 64]), st.booleans(),
)  # fmt: skip
def test_any_mix_gives_what_each_request_gets_alone_without_overlap(requests, pages, step, seats, speculation):
    options = {"pages": pages, "step": step, "outputs": step, "max_num_seqs": seats, "speculation": speculation}
    llm = scripted_llm(unreliable, context=4 * PAGE, overlap=True, **options)
    alone = scripted_llm(unreliable, speculation=False, enable_prefix_caching=False)
    pairs = []
    for index, request in enumerate(requests):
        prompt, fields = [request["family"]] * request["length"], request["fields"] | request["more"]
        pairs.append([submit(each, prompt, **fields) for each in (llm, alone)])
        drain(alone)
        for _ in range(request["pause"]):
            llm.engine.step()
        if request["abort"]:
            llm.engine.abort([pairs[index // 2][0]])
            llm.engine.settle()
    drain(llm)
    for got, want in pairs:
        if got.finish_reason == "abort":
            assert got.tokens == want.tokens[: len(got.tokens)]
        else:
            assert outcome(got) == outcome(want)
    # A second turn reads whatever the first left in the prefix cache.
    turns = [[submit(each, got.tokens[:126], max_tokens=2, **PLAIN) for got, _ in pairs] for each in (llm, alone)]
    drain(llm)
    drain(alone)
    assert [*map(outcome, turns[0])] == [*map(outcome, turns[1])]


def test_each_step_is_sent_before_the_last_is_waited_for_and_none_passes_the_context():
    llm = scripted_llm(context=2 * PAGE, overlap=True)
    assert len(llm.generate([5, 6, 7, 8], max_tokens=None, **PLAIN)[0].token_ids) == 60
    assert llm.model.runner.calls == ["wait", *["ahead", "wait"] * 58, "wait"]
    assert llm.model.runner.steps == [[(0, 4)], *([(at, 1)] for at in range(4, 63))]


def test_a_stop_wastes_one_position_which_nobody_waits_for():
    llm = scripted_llm(lambda context: favouring(context[-1] + 1), overlap=True)
    assert llm.generate([50], stop_token_ids=[55], **PLAIN)[0].token_ids == [51, 52, 53, 54, 55]
    assert (llm.engine.stats.steps, llm.engine.stats.generated_tokens) == (6, 5)
    assert llm.generate([70], max_tokens=1, **PLAIN)[0].token_ids == [71]
    assert llm.model.runner.calls.count("wait") == 6


@pytest.mark.parametrize("limit", [{"max_num_seqs": 1}, {"pages": 3}], ids=str)
def test_a_queue_that_cannot_move_does_not_end_the_overlap(limit):
    llm = scripted_llm(overlap=True, speculation=False, **limit)
    llm.generate([[5] * 40, [6] * 40], max_tokens=20, **PLAIN)
    assert llm.model.runner.calls.count("ahead") == 2 * 18


def test_a_newcomer_waits_only_for_the_step_that_was_sent():
    llm = scripted_llm(overlap=True)
    submit(llm, [5, 6], max_tokens=100, **PLAIN)
    for _ in range(5):
        llm.engine.step()
    newcomer = submit(llm, [7, 8])
    llm.engine.step()
    llm.engine.step()
    assert newcomer.pieces


def test_drafts_take_over_when_the_text_starts_to_repeat():
    def script(context):
        return favouring(context[-40] if len(context) > 40 else 50 + len(context))

    llms = [scripted_llm(script, overlap=overlap) for overlap in (False, True)]
    plain, overlapped = (llm.generate([5], max_tokens=200, **PLAIN)[0].token_ids for llm in llms)
    assert plain == overlapped
    assert llms[1].model.runner.calls.count("ahead") >= 39
    assert llms[1].engine.stats.steps <= llms[0].engine.stats.steps + 2 < 80


@pytest.mark.parametrize("method", ["run_ahead", "start_sampling", "wait"])
def test_ctrl_c_with_a_step_under_way_loses_no_token(method):
    llm, fields = scripted_llm(overlap=True), {"max_tokens": 20, "seed": 1, "ignore_eos": True}
    runner, sequence = llm.model.runner, submit(llm, [5, 6], **fields)
    for _ in range(5):
        llm.engine.step()

    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        if method == "wait":
            patch.setattr(runner, "start_sampling", lambda *_: interrupt)
            patch.setattr(runner, "run_ahead", lambda _: None)
            llm.engine.step()
        else:
            patch.setattr(runner, method, interrupt)
        llm.engine.step()
    drain(llm)
    assert sequence.tokens[2:] == scripted_llm().generate([5, 6], **fields)[0].token_ids
