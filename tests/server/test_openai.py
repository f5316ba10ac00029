"""OpenAI's routes, through the official client and against its types."""

import json
import re

import openai
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from qserve import LLM
from scripted import BYTE_LEVEL, noise, say, scripted_llm, tokenizer_folder
from serving import served
from zoo_cases import expected, model_path

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of raw completions
CASE = "exl2-llama-4.0bpw-h6"
GREEDY = expected(CASE)["greedy"]
HELLO = [{"role": "user", "content": "Hello"}]
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"


@pytest.fixture(scope="module")
def real():
    with served(LLM(model_path(CASE), device="cpu", max_model_len=256)) as server:
        yield server


@pytest.fixture(scope="module")
def scripted():
    with served(scripted_llm(case=BYTE_LEVEL, context=1024)) as server:
        yield server


@pytest.mark.parametrize("case", [CASE, "exl2-qwen2-tied-6.5bpw-h8", "gptq-llama-4bit-g128-actorder"])
def test_the_client_gets_the_golden_text(case):
    greedy = expected(case)["greedy"]
    with served(LLM(model_path(case), device="cpu")) as server, server.client() as client:
        request = {"model": client.models.list().data[0].id, "prompt": greedy["prompt"], "temperature": 0}
        answer = client.completions.create(**request)
        assert (answer.choices[0].text, answer.choices[0].finish_reason) == (greedy["text"], "length")
        assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (len(greedy["prompt_ids"]), 16)
        assert (
            "".join(chunk.choices[0].text for chunk in client.completions.create(**request, stream=True))
            == greedy["text"]
        )


def test_a_real_model_from_the_hub_streams_a_sensible_answer():
    import huggingface_hub

    repo = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        huggingface_hub.hf_hub_download(repo, "config.json", etag_timeout=5)
    except Exception as error:
        pytest.skip(f"the Hub cannot be reached: {type(error).__name__}")
    with served(LLM(repo, device="cpu")) as server, server.client() as client:
        question = [{"role": "user", "content": "What is the capital of France?"}]
        chunks = list(client.chat.completions.create(model=repo, messages=question, temperature=0, stream=True))
    assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert chunks[-1].choices[0].finish_reason == "stop"


def test_batched_prompts_with_several_choices_whole_and_streamed(real):
    request = {"prompt": [GREEDY["prompt_ids"], [1, 300]], "n": 2, "seed": 5, "temperature": 3, "ignore_eos": True}
    answer = Completion.model_validate(real.json(TEXT, request))
    assert [choice.index for choice in answer.choices] == [0, 1, 2, 3]
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (10, 64)
    texts = [""] * 4
    for chunk in real.events(TEXT, request | {"stream": True})[:-1]:
        texts[chunk["choices"][0]["index"]] += chunk["choices"][0]["text"]
    assert texts == [choice.text for choice in answer.choices]
    assert len(set(texts)) == 4


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_echo_scores_the_prompt(real, max_tokens):
    request = {"prompt": GREEDY["prompt"], "echo": True, "logprobs": 2, "max_tokens": max_tokens, "temperature": 0}
    (choice,) = real.json(TEXT, request)["choices"]
    ids, logprobs = GREEDY["prompt_ids"] + GREEDY["ids"][:max_tokens], choice["logprobs"]
    want = real.llm.logits(ids).log_softmax(1)
    assert choice["text"] == real.llm.tokenizer.decode(ids[1:])
    assert logprobs["token_logprobs"][0] is logprobs["top_logprobs"][0] is None
    assert logprobs["token_logprobs"][1:] == pytest.approx(want[range(len(ids) - 1), ids[1:]].tolist(), abs=1e-4)
    assert [max(top.values()) for top in logprobs["top_logprobs"][1:]] == pytest.approx(
        want.amax(1)[:-1].tolist(), abs=1e-4
    )
    assert all(
        choice["text"].startswith(token, at) for token, at in zip(logprobs["tokens"][2:], logprobs["text_offset"][2:])
    )


def test_vllms_additions(real):
    request = {"prompt": GREEDY["prompt"], "temperature": 0, "return_token_ids": True, "prompt_logprobs": 1}
    (choice,) = real.json(TEXT, request | {"truncate_prompt_tokens": 8, "stop": "odes"})["choices"]
    assert choice["prompt_token_ids"] == GREEDY["prompt_ids"]
    assert choice["token_ids"] == GREEDY["ids"][: len(choice["token_ids"])]
    assert (choice["text"], choice["stop_reason"]) == (" holds small integer c", "odes")
    assert all(str(token) in scored for token, scored in zip(GREEDY["prompt_ids"][1:], choice["prompt_logprobs"][1:]))
    assert real.json(TEXT, request | {"truncate_prompt_tokens": 3})["usage"]["prompt_tokens"] == 3


@pytest.mark.parametrize("fields", [{"temperature": 0.0001}, {"top_p": 0.0001}, {"top_k": 1}])
def test_near_greedy_sampling_has_finite_logprobs(real, fields):
    (choice,) = real.json(TEXT, {"prompt": GREEDY["prompt"], "logprobs": 5} | fields)["choices"]
    assert choice["text"] == GREEDY["text"]
    assert all(-100 < value <= 0 for top in choice["logprobs"]["top_logprobs"] for value in top.values())


def test_chat_logprobs_carry_each_tokens_bytes(scripted):
    say(scripted.llm, "a 🦙")
    answer = scripted.json(CHAT, {"messages": HELLO, "logprobs": True, "top_logprobs": 3, "temperature": 0})
    content = ChatCompletion.model_validate(answer).choices[0].logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in content).decode() == "a 🦙<|im_end|>"
    assert all(len(entry.top_logprobs) == 3 and entry.top_logprobs[0].token == entry.token for entry in content)


@pytest.mark.parametrize(
    ("fields", "total"), [({"max_completion_tokens": 5}, None), ({}, 256), ({"max_tokens": None}, 256)]
)
def test_chat_has_no_hidden_limit(real, fields, total):
    answer = real.json(CHAT, {"messages": HELLO, "ignore_eos": True} | fields)
    assert answer["choices"][0]["finish_reason"] == "length"
    assert answer["usage"]["total_tokens"] == (total or answer["usage"]["prompt_tokens"] + 5)


def test_a_stream_opens_with_the_role_and_ends_with_the_usage(real):
    request = {"messages": HELLO, "max_tokens": 9, "stream": True, "stream_options": {"include_usage": True}}
    *chunks, last, done = real.events(CHAT, request | {"ignore_eos": True})
    chunks, last = (
        [ChatCompletionChunk.model_validate(chunk) for chunk in chunks],
        ChatCompletionChunk.model_validate(last),
    )
    assert [chunk.choices[0].delta.role for chunk in chunks] == ["assistant"] + [None] * (len(chunks) - 1)
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert (last.choices, last.usage.completion_tokens, done) == ([], 9, "[DONE]")
    assert not any(chunk.usage for chunk in chunks)
    request["stream_options"]["continuous_usage_stats"] = True
    assert all(chunk["usage"] for chunk in real.events(CHAT, request)[:-1])


def rendered(server, **request):
    return server.json("/detokenize", {"tokens": server.json("/tokenize", request)["tokens"]})["prompt"]


def test_text_parts_all_reach_the_template_and_other_parts_are_refused(scripted):
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    assert "user\none\ntwo<|im_end|>" in rendered(scripted, messages=[{"role": "user", "content": parts}])
    image = {"type": "image_url", "image_url": {"url": "data:,"}}
    error = scripted.json(CHAT, {"messages": [{"role": "user", "content": [*parts, image]}]}, status=400)["error"]
    assert "only text parts" in error["message"]


def test_continuing_the_final_message(scripted):
    messages = [*HELLO, {"role": "assistant", "content": "Well,"}]
    assert rendered(scripted, messages=messages, continue_final_message=True).endswith("assistant\nWell,")


def test_a_templates_refusal_is_a_400_with_its_message(tmp_path):
    source = "{{ raise_exception('No system role!') if messages[0].role == 'system' else word }}"
    with served(scripted_llm(tokenizer=tokenizer_folder(tmp_path, chat_template=source))) as server:
        with server.client() as client, pytest.raises(openai.BadRequestError, match="No system role!"):
            client.chat.completions.create(model="tiny", messages=[{"role": "system", "content": "x"}])
        assert rendered(server, messages=HELLO, chat_template_kwargs={"word": "given"}) == "given"


def test_without_a_template_chat_is_refused_and_completions_work(tmp_path):
    with served(scripted_llm(tokenizer=tokenizer_folder(tmp_path, chat_template=None))) as server:
        assert "no chat template" in server.json(CHAT, {"messages": HELLO}, status=400)["error"]["message"]
        assert server.json(TEXT, {"prompt": "A"})["choices"]


def tool(name, strict=False):
    city = {"type": "object", "properties": {"city": {"$ref": "#/$defs/city"}}, "required": ["city"]}
    parameters = city | {"additionalProperties": False, "$defs": {"city": {"enum": ["Oslo", "Rome"]}}}
    return {"type": "function", "function": {"name": name, "parameters": parameters, "strict": strict}}


TOOLS = [tool("weather"), tool("time")]
CALL = '{"name": "weather", "arguments": {"city": "Oslo"}}'
# The markers by which each family's template is known, and how its models write a call
FAMILIES = {
    "hermes": (["<tool_call>", "</tool_call>"], f"<tool_call>\n{CALL}\n</tool_call>"),
    "llama": (["<|python_tag|>"], "<|python_tag|>" + CALL.replace("arguments", "parameters")),
    "mistral": (["[TOOL_CALLS]"], f"[TOOL_CALLS][{CALL}]"),
    "later mistral": (["[TOOL_CALLS]", "[ARGS]"], '[TOOL_CALLS]weather[ARGS]{"city": "Oslo"}'),
}


@pytest.fixture(scope="module", params=[(name, special) for name in FAMILIES for special in (True, False)], ids=str)
def family(request, tmp_path_factory):
    (markers, reply), special = FAMILIES[request.param[0]], request.param[1]
    source = (
        "{# " + " ".join(markers) + " #}{% for m in messages %}{{ m.content }}"
        "{% for call in m.tool_calls %}{{ call.function.arguments.city }}{% endfor %}{% endfor %}"
        "{{ '<think>\\n' if enable_thinking }}"
    )
    added = {512 + index: {"content": text, "special": special} for index, text in enumerate([*markers, "</think>"])}
    folder = tokenizer_folder(tmp_path_factory.mktemp("family"), chat_template=source, added_tokens_decoder=added)
    with served(scripted_llm(tokenizer=folder, width=520)) as server:
        server.reply = reply
        yield server


def both_ways(server, **request):
    """The answer's choice, after checking that a stream adds up to the same."""
    request = {"model": "tiny", "messages": HELLO, "tools": TOOLS, "temperature": 0} | request
    with server.client() as client:
        whole = ChatCompletion.model_validate(client.chat.completions.create(**request).to_dict()).choices[0]
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in client.chat.completions.create(**request, stream=True):
            state.handle_chunk(ChatCompletionChunk.model_validate(chunk.to_dict()))
    (streamed,) = state.current_completion_snapshot.choices
    assert (calls(streamed), streamed.finish_reason) == (calls(whole), whole.finish_reason)
    assert streamed.message.content == (whole.message.content or "")
    assert getattr(streamed.message, "reasoning", None) == getattr(whole.message, "reasoning", None)
    return whole


def calls(choice):
    return [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or ()]


def test_a_call_is_read_in_the_templates_convention_and_can_be_sent_back(family):
    say(family.llm, "<think>Cold?</think>" + family.reply)
    choice = both_ways(family)
    assert (calls(choice), choice.finish_reason) == ([("weather", {"city": "Oslo"})], "tool_calls")
    assert (choice.message.content, choice.message.reasoning, choice.message.reasoning_content) == (
        None,
        "Cold?",
        "Cold?",
    )
    call_id = choice.message.tool_calls[0].id
    assert re.fullmatch(r"[A-Za-z0-9]{9}" if "[TOOL_CALLS]" in family.reply else r"call_\w+", call_id)
    history = [*HELLO, choice.message.to_dict(), {"role": "tool", "tool_call_id": call_id, "content": "-3"}]
    assert rendered(family, messages=history) == "HelloOslo-3"
    assert not calls(both_ways(family, tool_choice="none"))


@pytest.mark.parametrize(
    ("choice", "names"),
    [
        ("required", {"weather", "time"}),
        ({"type": "function", "function": {"name": "time"}}, {"time"}),
        ({"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [tool("time")]}}, {"time"}),
    ],
)
def test_tool_choice_holds_a_random_model_to_a_call(family, choice, names):
    family.llm.model.runner.script = lambda context: noise(context, 520)
    made = calls(both_ways(family, tool_choice=choice, temperature=1, seed=2))
    assert made
    assert all(name in names and arguments["city"] in ("Oslo", "Rome") for name, arguments in made)


def test_a_strict_tool_binds_the_arguments_but_leaves_the_choice(family):
    strict = {"tools": [tool("weather", strict=True)], "parallel_tool_calls": False}
    say(family.llm, "Just text.")
    assert both_ways(family, **strict).message.content == "Just text."
    say(family.llm, family.reply.replace("Oslo", "Bonn").removeprefix("<|python_tag|>"))
    ((_, arguments),) = calls(both_ways(family, **strict))
    assert arguments["city"] in ("Oslo", "Rome")


def test_a_grammar_waits_for_reasoning_that_the_prompt_opened(family):
    say(family.llm, "Hm.</think>No.")
    extra = {"chat_template_kwargs": {"enable_thinking": True}}
    choice = both_ways(family, tool_choice="required", parallel_tool_calls=False, extra_body=extra)
    assert (choice.message.reasoning, len(calls(choice))) == ("Hm.", 1)


def test_a_schema_for_the_answer_leaves_room_for_a_call(family):
    answer = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"const": 42}}}
    say(family.llm, family.reply.removeprefix("<|python_tag|>"))
    assert calls(both_ways(family, response_format=answer))
    say(family.llm, "42")
    assert both_ways(family, response_format=answer).message.content == "42"


def test_a_template_with_no_convention_can_be_forced_but_not_left_to_choose(scripted):
    scripted.llm.model.runner.script = noise
    assert len(calls(both_ways(scripted, tool_choice="required", parallel_tool_calls=False))) == 1
    assert scripted.json(CHAT, {"messages": HELLO, "tools": TOOLS}, status=400)["error"]["param"] == "tool_choice"
