"""TGI's routes, through huggingface_hub's client."""

import json
import re

import pytest
from huggingface_hub import InferenceClient
from huggingface_hub.errors import ValidationError

from qserve import LLM
from serving import served
from zoo_cases import expected, model_path

CASE = "gptq-llama-4bit-g128-actorder"
GREEDY = expected(CASE)["greedy"]
PROMPT = GREEDY["prompt"]


@pytest.fixture(scope="module")
def server():
    with served(LLM(model_path(CASE), device="cpu"), api_keys=("key",)) as server:
        yield server


@pytest.fixture
def client(server):
    with InferenceClient(server.url, api_key="key") as client:
        yield client


def test_generation_is_greedy_unless_asked_to_sample(client):
    assert client.text_generation(PROMPT, max_new_tokens=16) == GREEDY["text"]
    assert client.text_generation(PROMPT, max_new_tokens=16, return_full_text=True) == PROMPT + GREEDY["text"]
    assert "".join(client.text_generation(PROMPT, max_new_tokens=16, stream=True)) == GREEDY["text"]
    first = client.text_generation(PROMPT, max_new_tokens=16, temperature=9, details=True)
    again = client.text_generation(PROMPT, max_new_tokens=16, temperature=9, seed=first.details.seed)
    assert GREEDY["text"] != first.generated_text == again


def test_details(client):
    details = client.text_generation(
        PROMPT, max_new_tokens=16, details=True, decoder_input_details=True, top_n_tokens=2
    ).details
    assert [token.id for token in details.prefill] == GREEDY["prompt_ids"]
    assert [token.id for token in details.tokens] == GREEDY["ids"]
    assert [top[0]["logprob"] for top in details.top_tokens] == [token.logprob for token in details.tokens]
    assert (details.finish_reason, details.generated_tokens, details.seed) == ("length", 16, None)


def test_a_streams_last_event_has_the_result_with_its_stop_sequence(client):
    *events, last = client.text_generation(PROMPT, stop=[","], details=True, stream=True)
    assert [event.index for event in events] == list(range(1, last.index))
    assert not any(event.details or event.generated_text for event in events)
    assert (last.generated_text, last.details.finish_reason) == (" holds small integer codes,", "stop_sequence")


def test_grammars(client):
    assert re.fullmatch(r"\d\d", client.text_generation(PROMPT, grammar={"type": "regex", "value": "[0-9]{2}"}))
    assert json.loads(client.text_generation(PROMPT, grammar={"type": "json", "value": {"const": [1]}})) == [1]


@pytest.mark.parametrize("fields", [{"typical_p": 0.5}, {"best_of": 2}, {"watermark": True}, {"max_new_tokens": 9999}])
def test_a_refusal_is_tgis_validation_error(client, fields):
    with pytest.raises(ValidationError):
        client.text_generation(PROMPT, **fields)


def test_chat(client):
    request = {"messages": [{"role": "user", "content": PROMPT}], "max_tokens": 8, "temperature": 0}
    streamed = "".join(chunk.choices[0].delta.content or "" for chunk in client.chat_completion(**request, stream=True))
    assert streamed == client.chat_completion(**request).choices[0].message.content != ""


def test_the_named_routes(server):
    key, request = {"Authorization": "Bearer key"}, {"inputs": PROMPT, "parameters": {"max_new_tokens": 16}}
    assert server.json("/generate", request, key) == {"generated_text": GREEDY["text"]}
    assert server.fetch("/generate_stream", request, key).text.count("data:") == 16
    assert server.json("/info", None, key)["max_total_tokens"] == 2048
