"""Mixed traffic on a small cache. QSERVE_SOAK_REQUESTS sets how much."""

import contextlib
import gc
import os
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil

from qserve import LLM
from qserve.engine.sequence import Sequence
from scripted import assert_idle
from serving import served, wait_until
from zoo_cases import expected, model_path

REQUESTS = int(os.environ.get("QSERVE_SOAK_REQUESTS", "600"))
CASE = "exl2-llama-4.0bpw-h6"
TEXT, GREEDY = expected(CASE)["text"], expected(CASE)["greedy"]
EXTRAS = [
    {}, {}, {"n": 3}, {"stop": ["e c", "the"]}, {"logprobs": True, "top_logprobs": 2}, {"repetition_penalty": 1.2},
    {"guided_regex": "[a-z ]{5,30}"}, {"min_tokens": 1, "top_k": 5}, {"prompt_logprobs": 1}, {"temperature": 0},
    {"top_p": 7}, {"logit_bias": {"99999": 1}}, {"max_tokens": 9999}, {"guided_json": {"type": 3}},
]  # fmt: skip


def one_request(server, seed):
    rng = random.Random(seed)
    text, kind = TEXT[rng.choice([0, 0, 50]) :][: rng.randrange(1, 250)], rng.random()
    body = {"max_tokens": rng.randrange(1, 60), "stream": rng.random() < 0.5, "seed": seed, **rng.choice(EXTRAS)}
    path, body = rng.choice([
        ("/v1/completions", body | {"prompt": text}),
        ("/v1/chat/completions", body | {"messages": [{"role": "user", "content": text}]}),
        ("/generate_stream", {"inputs": text, "parameters": {"max_new_tokens": 20}}),
    ])  # fmt: skip
    if kind < 0.1:
        assert (
            server.json("/v1/completions", {"prompt": GREEDY["prompt"], "temperature": 0})["choices"][0]["text"]
            == GREEDY["text"]
        )
        return 200
    if kind < 0.25:
        with contextlib.closing(server.send(path, body)) as connection:
            if kind < 0.2 and body.get("stream", True):
                with connection.getresponse() as response:
                    response.read(1)
        return "disconnected"
    response = server.fetch(path, rng.randbytes(20) if kind < 0.3 else body)
    assert response.status != 200 or '{"error"' not in response.text
    return response.status


def test_mixed_traffic_ends_with_no_5xx_every_page_free_and_flat_memory(caplog):
    llm = LLM(model_path(CASE), device="cpu", threads=1, max_model_len=256)
    llm.engine.scheduler.pool.count = 14
    outcomes, memory = Counter(), []
    with served(llm) as server, ThreadPoolExecutor(16) as clients:
        for seeds in (range(quarter, REQUESTS, 4) for quarter in range(4)):
            outcomes.update(clients.map(lambda seed: one_request(server, seed), seeds))
            wait_until(lambda: not llm.engine.busy)
            gc.collect()
            memory.append(psutil.Process().memory_info().rss)
        wait_until(lambda: not llm.engine.busy and gc.collect() >= 0 and not live_sequences(llm))
        assert_idle(llm)
    print(dict(outcomes), llm.engine.stats, [f"{size / 2**20:.1f} MiB" for size in memory])
    assert outcomes.keys() == {200, 400, 422, "disconnected"}
    assert not server.failures and not [record for record in caplog.records if record.levelname == "ERROR"]
    assert llm.engine.stats.preemptions > 0
    assert memory[-1] - memory[1] < 8 << 20  # the first half warms the allocator and the KV pages


def live_sequences(llm):
    pieces = llm.tokenizer.pieces(llm.tokenizer.special_ids)
    return [held for held in gc.get_referrers(pieces) if isinstance(held, Sequence)]
