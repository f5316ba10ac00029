"""The scheduler and the page pool, against a loop that has neither."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qserve.engine.pages import PagePool
from qserve_kernels.runner import PAGE
from scripted import assert_idle, assert_pages_add_up, favouring, habitual, noise, pick, scripted_llm, submit


def plainly(sequence, script):
    tokens = sequence.tokens[: sequence.prompt_length]
    while len(tokens) < sequence.end:
        tokens.append(pick(script(tokens), sequence.draw(len(tokens))))
    return tokens


REQUESTS = st.fixed_dictionaries({
    "family": st.integers(0, 1), "shared": st.integers(0, 70), "own": st.integers(1, 20),
    "max_tokens": st.integers(0, 38), "temperature": st.sampled_from([0, 1]), "scored": st.booleans(),
    "pause": st.integers(0, 6), "abort": st.sampled_from([False, False, False, True]),
})  # fmt: skip


@settings(max_examples=120, deadline=None, derandomize=True)
@given(
    st.lists(REQUESTS, min_size=1, max_size=8), st.sampled_from([4, 5, 7, 40]), st.sampled_from([1, 3, 20, 64]),
    st.sampled_from([1, 4, 16]), st.sampled_from([1, 3, 64]), st.booleans(), st.booleans(),
)  # fmt: skip
def test_any_mix_gives_the_tokens_of_a_plain_loop(requests, pages, step, outputs, seats, caching, speculation):
    options = {"max_num_seqs": seats, "enable_prefix_caching": caching, "speculation": speculation}
    llm = scripted_llm(habitual, pages=pages, step=step, outputs=min(outputs, step), **options)
    sequences = []
    for index, request in enumerate(requests):
        prompt = [20 + request["family"]] * request["shared"] + [30 + index] * request["own"]
        fields = {key: request[key] for key in ("max_tokens", "temperature")}
        sequences.append(submit(llm, prompt, prompt_logprobs=0 if request["scored"] else None, seed=index, **fields))
        for _ in range(request["pause"]):
            llm.engine.step()
            assert_pages_add_up(llm)
        if request["abort"]:
            llm.engine.abort([sequences[index // 2]])
    for _ in range(2000):
        llm.engine.step()
        assert_pages_add_up(llm)
        if not llm.engine.busy:
            break
    assert_idle(llm)
    for sequence, request in zip(sequences, requests):
        want = plainly(sequence, habitual)
        assert sequence.tokens == (want[: len(sequence.tokens)] if sequence.finish_reason == "abort" else want)
        if request["scored"] and sequence.finish_reason != "abort":
            rows = [habitual(want[:at]).astype(float) for at in range(1, sequence.prompt_length)]
            scores = [row[token] - np.logaddexp.reduce(row) for row, token in zip(rows, want[1:])]
            assert [entry.logprob for entry in sequence.prompt_logprobs] == pytest.approx(scores, abs=1e-4)


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.sampled_from(["take", "publish", "share", "release"]), st.integers(0, 7)), max_size=60))
def test_the_pool_never_hands_out_a_held_page_or_finds_an_overwritten_one(actions):
    pool, held, contents = PagePool(5), [], {}
    for action, number in actions:
        key = bytes([number])
        if action == "take" and pool.free:
            page = pool.take()
            assert page not in held and 0 <= page < 5
            held.append(page)
            contents.pop(page, None)
        elif action == "publish" and held and held[-1] not in contents:
            pool.publish(held[-1], key)
            contents[held[-1]] = key
        elif action == "share" and (page := pool.find(key)) is not None:
            assert contents[page] == key
            pool.share(page)
            held.append(page)
        elif action == "release" and held:
            pool.release([held.pop(number % len(held))])
        assert pool.free == 5 - len(Counter(held))


def test_a_repeated_prefix_is_not_computed_again():
    llm, prefix = scripted_llm(), list(range(3, 3 + 5 * PAGE))
    assert llm.generate([*prefix, 7], max_tokens=1)[0].cached_tokens == 0
    llm.model.runner.steps.clear()
    assert llm.generate([*prefix, 8, 9], max_tokens=1)[0].cached_tokens == len(prefix)
    assert llm.model.runner.steps == [[(len(prefix), 2)]]
    assert llm.generate([*prefix, 8, 9], max_tokens=1, cache_salt="another tenant")[0].cached_tokens == 0


def test_preemption_keeps_the_order_of_arrival():
    llm = scripted_llm(pages=6)
    sequences = [submit(llm, [index + 3] * 20, max_tokens=120) for index in range(6)]
    while llm.engine.busy:
        llm.engine.step()
    assert llm.engine.stats.preemptions > 0
    assert sorted(sequences, key=lambda sequence: sequence.finished) == sequences
    assert all(sequence.tokens == plainly(sequence, noise) for sequence in sequences)


def test_a_long_prompt_stalls_neither_a_stream_nor_a_short_prompt_behind_it():
    llm = scripted_llm(speculation=False)
    stream = submit(llm, [5, 6], max_tokens=100)
    llm.engine.step()
    long, short = submit(llm, list(range(3, 480))), submit(llm, [7] * 10)
    while not long.pieces:
        before = len(stream.pieces)
        llm.engine.step()
        assert len(stream.pieces) == before + 1
        assert short.pieces


def test_a_model_without_pages_sees_one_sequence_at_a_time_from_its_start():
    llm = scripted_llm(habitual, paged=False)
    results = llm.generate([[9] * 70] * 3, max_tokens=20, temperature=0, ignore_eos=True)
    assert len({tuple(result.token_ids) for result in results}) == 1
    position = 0
    for ((start, count),) in llm.model.runner.steps:
        assert start in (0, position)
        position = start + count
    assert llm.engine.stats.cached_tokens == llm.engine.stats.drafted_tokens == 0


def test_speculation_saves_steps_on_a_repeat():
    llm, passage = scripted_llm(lambda context: favouring(context[-100] if len(context) >= 100 else 3)), range(50, 150)
    assert llm.generate([*passage], max_tokens=100, temperature=0)[0].token_ids == [*passage]
    assert llm.engine.stats.steps < 30


def test_speculation_backs_off_when_its_guesses_are_wrong():
    llm = scripted_llm(lambda context: favouring(10 + int(noise(context, 8).argmax())))
    llm.generate([5], max_tokens=500, temperature=0)
    assert 0 < llm.engine.stats.drafted_tokens < 125
