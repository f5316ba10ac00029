"""Stop strings and the reply parser give the same result however a text is cut."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qserve.text.reply import ReplyParser
from qserve.text.stops import StopStrings
from qserve.text.tools import CONVENTIONS, choose_convention

FUZZ = settings(max_examples=400, deadline=None, derandomize=True)


@FUZZ
@given(st.lists(st.text("abé", max_size=4)), st.lists(st.text("abé", min_size=1, max_size=5), min_size=1, max_size=3))
def test_text_ends_before_the_first_stop_string_to_be_complete(pieces, strings):
    text, stops, got = "".join(pieces), StopStrings(strings, keep_match=False), b""
    for piece in pieces:
        got += stops.feed(piece.encode()) if stops.match is None else b""
    starts = (
        end - len(s) for end in range(len(text) + 1) for s in sorted(strings, key=len)[::-1] if text[:end].endswith(s)
    )
    assert (got + stops.held).decode() == text[: next(starts, None)]


def parse(pieces, convention, thinking=False, several=True):
    parser, reasoning, content, calls = (
        ReplyParser(thinking, CONVENTIONS.get(convention), {"f", "g"}, several),
        "",
        "",
        [],
    )
    for index, piece in enumerate([*pieces, ""]):
        reply = parser.feed(piece, last=index == len(pieces))
        reasoning, content = reasoning + reply.reasoning, content + reply.content
        for call in reply.calls:
            calls += [[call.name, ""]] if call.id else []
            calls[call.index][1] += call.arguments
    return reasoning, content, calls


ARGUMENTS = json.dumps({"a": '}"\\', "b": {"c": ["</tool_call>"]}})
F, G = f'{{"name": "f", "arguments": {ARGUMENTS}}}', '{"name":"g","arguments":{}}'
BOTH = [["f", ARGUMENTS], ["g", "{}"]]


@pytest.mark.parametrize(
    ("convention", "text", "want"),
    [
        (None, "\n<think>\nhm <b>\n</think>\n\nYes ", ("hm <b>", "Yes ", [])),
        (None, " <thin <think>", ("", " <thin <think>", [])),
        (None, "<think>cut sho", ("cut sho", "", [])),
        (None, f"<tool_call>{F}", ("", f"<tool_call>{F}", [])),
        ("hermes", f"Sure.\n<tool_call>\n{F}\n</tool_call>\n<tool_call>{G}</tool_call>\n", ("", "Sure.", BOTH)),
        ("hermes", f'<think>a</think><tool_call>{{"arguments": {ARGUMENTS}, "name": "f"}}', ("a", "", BOTH[:1])),
        ("hermes", "a <tool_call> no {call} </tool_call>", ("", "a <tool_call> no {call} </tool_call>", [])),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"a', ("", "", [["f", '{"a']])),
        ("llama3_json", f"<|python_tag|>{F}; {G}".replace("arguments", "parameters"), ("", "", BOTH)),
        ("llama3_json", F, ("", "", BOTH[:1])),
        ("llama3_json", '{"name": "Ada", "parameters": {}}', ("", '{"name": "Ada", "parameters": {}}', [])),
        ("mistral", f"[TOOL_CALLS] [{F}, {G}]", ("", "", BOTH)),
        ("mistral_args", f"Hi[TOOL_CALLS]f[ARGS]{ARGUMENTS}[TOOL_CALLS]g[CALL_ID]a1[ARGS]{{}}", ("", "Hi", BOTH)),
    ],
)
def test_replies_whole_and_letter_by_letter(convention, text, want):
    assert parse([text], convention) == parse(list(text), convention) == want


def test_reasoning_that_the_prompt_opened_and_a_single_call():
    assert parse(f"hm</think><tool_call>{F}<tool_call>{G}", "hermes", True, several=False) == ("hm", "", BOTH[:1])


PARTS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", "<|python_tag|>", F, G]


@FUZZ
@given(
    st.lists(st.sampled_from([*PARTS, *'{}[]",;\\ \nf<', '{"name": "f"'])),
    st.sampled_from(list(CONVENTIONS)),
    st.booleans(),
)
def test_any_reply_parses_alike_however_it_is_cut(parts, convention, thinking):
    text = "".join(parts)
    assert (
        parse([text], convention, thinking) == parse(parts, convention, thinking) == parse(text, convention, thinking)
    )


def test_a_named_convention_wins_and_xml_calls_are_not_taken_for_hermes():
    assert choose_convention("<tool_call>\n<function=") is None
    assert choose_convention("[TOOL_CALLS]", "hermes") is CONVENTIONS["hermes"]
    assert choose_convention("[TOOL_CALLS] [ARGS]", "mistral") is CONVENTIONS["mistral_args"]
