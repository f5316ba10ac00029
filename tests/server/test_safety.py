"""Bad requests, limits, keys, disconnects and failures."""

import contextlib
import logging
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.chat.completion_create_params import CompletionCreateParamsBase as ChatFields
from openai.types.completion_create_params import CompletionCreateParamsBase as TextFields
from prometheus_client.parser import text_string_to_metric_families

from qserve.server import openai, tgi, utility
from scripted import assert_idle, noise, scripted_llm
from serving import served, wait_until

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
GOOD = {
    CHAT: {"messages": [{"role": "user", "content": "A"}], "max_tokens": 2},
    TEXT: {"prompt": "A", "max_tokens": 2},
    "/generate": {"inputs": "A", "parameters": {"max_new_tokens": 2}},
    "/tokenize": {"prompt": "A"},
    "/detokenize": {"tokens": [5]},
}
LONG = {"prompt": "A", "max_tokens": 100, "ignore_eos": True}


@pytest.fixture(scope="module")
def server():
    with served(scripted_llm(pages=4), max_body_bytes=300_000, max_queued=200) as server:
        yield server


@contextlib.contextmanager
def gated(**options):
    """A server whose steps wait until `gate` is set."""
    gate = threading.Event()
    with served(scripted_llm(lambda context: gate.wait() and noise(context), max_num_seqs=1), **options) as server:
        server.gate = gate
        try:
            yield server
        finally:
            gate.set()


@pytest.mark.parametrize(
    ("path", "change"),
    [
        (TEXT, {"prompt": None}), (TEXT, {"prompt": []}), (TEXT, {"prompt": [512]}), (TEXT, {"prompt": [[1], {}]}),
        (TEXT, {"logit_bias": {"512": 1}}), (TEXT, {"max_tokens": 127}), (TEXT, {"prompt": [5] * 129}),
        (TEXT, {"n": 128, "prompt": ["a", "b"]}), (TEXT, {"stream_options": {"include_usage": True}}),
        (TEXT, {"suffix": "x"}), (TEXT, {"best_of": 3}), (TEXT, {"use_beam_search": True}), (TEXT, {"top_a": 0.1}),
        (TEXT, {"stream": "yes"}), (TEXT, {"response_format": {"type": "structural_tag"}}),
        (TEXT, {"structured_outputs": {"regex": "a", "whitespace_pattern": " "}}),
        (TEXT, {"guided_regex": "a", "guided_choice": ["a"]}),
        (TEXT, {"guided_grammar": "start: " + "(" * 20_000 + '"a"' + ")" * 20_000}),
        (TEXT, {"guided_regex": "(" * 20_000 + ")" * 20_000}),
        (TEXT, {"guided_json": {"$ref": "#/$defs/missing"}}),
        (CHAT, {"messages": []}), (CHAT, {"messages": ["A"]}), (CHAT, {"messages": [{"role": "user"}]}),
        (CHAT, {"chat_template": "x"}), (CHAT, {"tool_choice": "required"}), (CHAT, {"tools": [{"type": "custom"}]}),
        (CHAT, {"continue_final_message": True, "add_generation_prompt": True}), (CHAT, {"reasoning_effort": "high"}),
    ],
    ids=lambda value: str(value)[:40],
)  # fmt: skip
def test_a_bad_request_gets_a_400_in_openais_shape_and_the_server_carries_on(server, path, change):
    error = server.json(path, GOOD[path] | change, status=400)["error"]
    assert (set(error), error["type"]) == ({"message", "type", "param", "code"}, "invalid_request_error")
    assert server.json(path, GOOD[path])["choices"]


CHAINS = {
    "rules": {"guided_grammar": "start: r0\n" + "".join(f"r{n}: r{n + 1}\n" for n in range(8000)) + 'r8000: "a"'},
    "terminals": {"guided_grammar": "start: T0\n" + "".join(f"T{n}: T{n + 1}\n" for n in range(8000)) + 'T8000: "a"'},
    "references": {"guided_json": {"$ref": "#/d/0", "d": [{"$ref": f"#/d/{n + 1}"} for n in range(5000)] + [{}]}},
    "options": {"guided_regex": "a?b*" * 30_000},
}


@pytest.mark.parametrize("name", CHAINS)
def test_a_grammar_that_would_crash_or_hang_the_server_is_refused(server, name):
    assert "cannot be enforced" in server.json(TEXT, GOOD[TEXT] | CHAINS[name], status=400)["error"]["message"]
    assert server.json(TEXT, GOOD[TEXT] | {"guided_choice": [name[0]]})["choices"][0]["text"] == name[0]


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"\xff\xfe\xfd", b"[" * 100_000, b'{"prompt": "A", "top_p": NaN}'], ids=range(6)
)
def test_a_body_that_is_no_json_object(server, body):
    assert server.json(TEXT, body, status=400)["error"]


def test_other_failures_have_the_same_shape(server):
    assert server.json(TEXT, {"prompt": "A" * 300_000}, status=413)["error"]["message"]
    assert server.json("/v1/embeddings", {}, status=404)["error"]["message"]
    assert server.json(TEXT, status=405)["error"]["message"]


@pytest.mark.parametrize(("path", "known"), [(CHAT, ChatFields), (TEXT, TextFields)])
def test_no_field_of_openais_is_ignored_unless_it_cannot_change_the_answer(server, path, known):
    labels = {"user", "metadata", "safety_identifier", "prompt_cache_key"}
    for name in known.__annotations__.keys() - labels:
        assert server.fetch(path, GOOD[path] | {name: [[0.5]]}).status == 400, name


NAMES = sorted({*ChatFields.__annotations__, *TextFields.__annotations__} | {
    "stream", "role", "content", "type", "text", "function", "name", "parameters", "tool_calls", "arguments", "tokens",
    "structured_outputs", "json", "regex", "choice", "schema", "json_schema", "grammar", "value", "details", "truncate",
    "truncate_prompt_tokens", "chat_template_kwargs", "continue_final_message", "min_tokens", "request_id",
})  # fmt: skip
JUNK = st.recursive(
    st.sampled_from([None, True, False, 0, 1, -1, 2**70, 0.5, 1e308, "", "\ud800", "user", "function", "json_schema"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(NAMES), inner, max_size=3),
    max_leaves=5,
)


@settings(max_examples=600, deadline=None, derandomize=True)
@given(
    st.sampled_from(list(GOOD)), st.dictionaries(st.sampled_from(NAMES), JUNK, min_size=1, max_size=2), st.booleans()
)
def test_no_request_gets_a_5xx(server, path, change, nested):
    if nested:
        change = {"parameters": change, "messages": [{"role": "user", "content": "A", **change}]}
    response = server.fetch(path, GOOD[path] | change)
    assert response.status < 500 and "internal error" not in response.text


def test_every_route_but_health_needs_a_key(caplog):
    caplog.set_level(logging.DEBUG)
    with served(scripted_llm(), api_keys=("sk-one", "sk-two")) as server:
        for route in [*openai.routes, *tgi.routes, *utility.routes]:
            for key in ("", "Bearer sk-on", "Basic sk-one", "Bearer é"):
                status = server.fetch(
                    route.path.replace("{name:.+}", "tiny"), None, {"Authorization": key}, route.method
                ).status
                assert status == (200 if route.path == "/health" else 401)
        for headers in (
            {"Authorization": "Bearer sk-one"},
            {"Authorization": "bearer sk-two"},
            {"X-API-Key": "sk-one"},
        ):
            assert server.json(TEXT, {"prompt": "my secret"}, headers)["choices"]
        assert server.fetch(TEXT, {}, {"Authorization": "Bearer sk-one" + "x" * 9000}).status == 400
    assert "sk-" not in caplog.text and "secret" not in caplog.text


def test_cors_is_off_unless_an_origin_is_allowed(server):
    def allowed(server, origin, *request, **more):
        return server.fetch(TEXT, *request, headers={"Origin": origin}, **more).getheader("Access-Control-Allow-Origin")

    assert allowed(server, "https://a.example", GOOD[TEXT]) is None
    with served(scripted_llm(), allowed_origins=("https://a.example",), api_keys=("key",)) as opened:
        assert allowed(opened, "https://a.example", method="OPTIONS") == "https://a.example"
        assert allowed(opened, "https://b.example", method="OPTIONS") is None


def test_model_names_are_checked_only_if_they_were_chosen(server):
    assert server.json(TEXT, GOOD[TEXT] | {"model": "anything"})["model"] == "tiny"
    with served(scripted_llm(), names=("a/b", "c"), check_names=True) as named:
        assert named.json(TEXT, GOOD[TEXT] | {"model": "c"})["model"] == named.json("/v1/models/a/b")["id"] == "a/b"
        assert named.json(TEXT, GOOD[TEXT] | {"model": "d"}, status=404)["error"]["code"] == "model_not_found"


def metrics(server):
    families = text_string_to_metric_families(server.fetch("/metrics").text)
    samples = [sample for family in families for sample in family.samples]
    return {sample.name + sample.labels.get("finished_reason", ""): sample.value for sample in samples}


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_aborts_the_request_and_frees_its_pages(stream):
    with gated() as server:
        with contextlib.closing(server.send(TEXT, LONG | {"stream": stream, "n": 2})):
            wait_until(lambda: server.llm.engine.scheduler.running)
        wait_until(lambda: metrics(server)["vllm:request_success_totalabort"] == 2)
        server.gate.set()
        wait_until(lambda: not server.llm.engine.busy)
        assert server.llm.engine.stats.generated_tokens <= 1
        assert_idle(server.llm)


def test_a_full_queue_answers_429_at_once():
    with gated(max_queued=2) as server, contextlib.closing(server.send(TEXT, LONG)) as first:
        wait_until(lambda: server.llm.engine.scheduler.running)
        with contextlib.closing(server.send(TEXT, LONG | {"n": 2})) as second:
            wait_until(lambda: server.llm.engine.queued == 2)
            assert server.json(TEXT, LONG, status=429)["error"]["type"] == "rate_limit_error"
            server.gate.set()
            assert first.getresponse().status == second.getresponse().status == 200


def test_logits_that_are_not_finite_are_an_error_for_that_request_alone():
    with served(scripted_llm(lambda context: noise(context) * (np.nan if context[0] == 66 else 1))) as server:
        assert "not finite" in server.json(TEXT, {"prompt": [66]}, status=500)["error"]["message"]
        assert "not finite" in server.events(TEXT, {"prompt": [66], "stream": True})[-1]["error"]["message"]
        assert server.json(TEXT, {"prompt": [67]})["choices"]


def test_when_the_engine_dies_requests_fail_and_the_server_ends():
    with served(scripted_llm(lambda context: 1 / 0)) as server:
        assert server.json(TEXT, GOOD[TEXT], status=500)["error"]["type"] == "server_error"
        wait_until(lambda: server.failures)
    assert "the engine died: ZeroDivisionError" in str(server.failures[0])


def test_metrics_count_what_was_served():
    with served(scripted_llm()) as server:
        for _ in range(2):
            server.json(TEXT, {"prompt": [5] * 40, "max_tokens": 7, "ignore_eos": True})
        want = {
            "prompt_tokens_total": 80, "generation_tokens_total": 14, "prefix_cache_hits_total": 32,
            "request_success_totallength": 2, "time_to_first_token_seconds_count": 2, "num_requests_running": 0,
            "kv_cache_usage_perc": 0, "request_generation_tokens_sum": 14, "inter_token_latency_seconds_count": 12,
        }  # fmt: skip
        wait_until(
            lambda: metrics(server).items() >= {f"vllm:{name}": value for name, value in want.items()}.items(), 5
        )
        assert server.json("/version")["version"]
