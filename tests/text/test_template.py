"""Chat templates against transformers, and their limits."""

import sys

import pytest
from transformers import AutoTokenizer

from qserve import load_tokenizer
from qserve.text.template import ChatTemplate
from qserve_core import RequestError
from scripted import tokenizer_folder

TEMPLATE = """{{ bos_token }}
{% set seen = namespace(count=0) %}
{% if tools %}{{ tools | tojson(indent=1) }}{% endif %}
{% for message in messages %}
    {% if message.role == 'skipped' %}{% continue %}{% endif %}
    {% if message.role == 'end' %}{% break %}{% endif %}
    {% set seen.count = seen.count + 1 %}
    [{{ message['role'] | upper }} {{ seen.count }}] {% generation %}{{ message.content.strip() }}{% endgeneration %}
    {{- eos_token + '\\n' }}
{% endfor %}
{% if add_generation_prompt %}{{ mood | default('calm') }} {{ strftime_now('%%') }}{% endif %}
"""
MESSAGES = [
    {"role": "system", "content": " Be <brief> & kind é "},
    {"role": "skipped", "content": "x"},
    {"role": "user", "content": "{{ 1 + 1 }}"},
    {"role": "assistant", "content": "It is "},
]
TOOLS = [{"type": "function", "function": {"name": "f", "description": "<é>"}}]


@pytest.mark.parametrize("source", [TEMPLATE, TEMPLATE.replace(".strip()", "")], ids=["trimming", "keeping"])
def test_rendering_equals_transformers(tmp_path, source):
    ours = load_tokenizer(tokenizer_folder(tmp_path, chat_template=source)).template
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    for messages, opens, continues, variables in [
        (MESSAGES, True, False, {}),
        ([*MESSAGES[:1], {"role": "end", "content": ""}, *MESSAGES], False, False, {}),
        (MESSAGES, True, False, {"tools": TOOLS, "mood": "glad"}),
        (MESSAGES, False, True, {}),
    ]:
        flags = {"add_generation_prompt": opens, "continue_final_message": continues}
        want = theirs.apply_chat_template(messages, tokenize=False, **flags, **variables)
        assert ours.render(messages, opens, continues, variables) == want


@pytest.mark.parametrize(
    ("layout", "plain", "with_tools"),
    [
        ({"chat_template": None, "files": {"chat_template.jinja": "\ufefffile"}}, "file", "file"),
        ({"chat_template": "old", "files": {"chat_template.jinja": "file"}}, "file", "file"),
        ({"chat_template": None, "files": {"chat_template.json": {"chat_template": "json"}}}, "json", "json"),
        ({"chat_template": [{"name": "default", "template": "a"}, {"name": "tool_use", "template": "b"}]}, "a", "b"),
    ],
)
def test_the_template_is_found_wherever_it_is_kept(tmp_path, layout, plain, with_tools):
    template = load_tokenizer(tokenizer_folder(tmp_path, **layout)).template
    assert (template.render(MESSAGES), template.render(MESSAGES, variables={"tools": TOOLS})) == (plain, with_tools)


LOOP = "{% for a in range(99999) %}{% for b in range(99999) %}BODY{% endfor %}{% endfor %}"
LINUX = pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits a process's memory")


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        (LOOP.replace("BODY", ""), "did not finish"),
        (LOOP.replace("BODY", "x" * 1000), "too much text"),
        pytest.param("{{ 'x'.ljust(2000000000) | length }}", "too much memory", marks=LINUX),
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{% include 'other' %}", "no loader"),
        ("{% if %}", "Expected an expression"),
    ],
    ids=lambda value: value[:20],
)
def test_a_runaway_template_is_stopped_and_the_next_one_renders(source, complaint):
    template = ChatTemplate({"default": "fine", "tool_use": source}, {})
    with pytest.raises(RequestError, match=complaint):
        template.render(MESSAGES, variables={"tools": TOOLS})
    assert template.render(MESSAGES) == "fine"
