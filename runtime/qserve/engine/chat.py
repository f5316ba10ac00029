"""A chat request: its prompt, the grammar for its tools, and the reading of its reply."""

from __future__ import annotations

from dataclasses import replace

from ..fields import Fields
from ..text.messages import ToolChoice, read_messages, read_tool_choice
from ..text.reply import END_THINK, THINK, ReplyParser
from ..text.tools import PLAIN, Convention, call_rules, choose_convention
from .grammar import Grammar, styled_schema
from .intake import Intake
from .output import Completion, Reader
from .sequence import Sequence

_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


class ChatReader(Reader):
    def __init__(self, sequence: Sequence, index: int, parser: ReplyParser, include_reasoning: bool) -> None:
        super().__init__(sequence, index)
        self._parser, self._include_reasoning = parser, include_reasoning

    def read(self) -> Completion:
        part = super().read()
        reply = self._parser.feed(part.text, self.done)
        part.text, part.tool_calls = reply.content, reply.calls
        part.reasoning = reply.reasoning if self._include_reasoning else ""
        if part.finish_reason == "stop" and self._parser.call_count:
            part.finish_reason = "tool_calls"
        return part


def chat_prompt(intake: Intake, fields: Fields) -> tuple[str, list[int]]:
    """The rendered messages, and their ids. The template decides on BOS, as in transformers."""
    template = intake.tokenizer.template
    tools = fields.get("tools", list, None) or None
    source = template.source(bool(tools))
    continues = fields.get("continue_final_message", bool, False)
    opens_turn = fields.get("add_generation_prompt", bool, not continues)
    if continues and opens_turn:
        raise fields.error("continue_final_message", "cannot be true together with add_generation_prompt")
    variables = {"documents": fields.get("documents", list, None)} | fields.get("chat_template_kwargs", dict, {})
    if effort := fields.get("reasoning_effort", str, ""):
        if effort != "none" and "reasoning_effort" not in source and "enable_thinking" not in source:
            raise fields.error("reasoning_effort", "is not supported by this model's chat template")
        variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"} | variables
    if variables["documents"] and "documents" not in source:
        raise fields.error("documents", "is not supported by this model's chat template")
    text = template.render(read_messages(fields, source), opens_turn, continues, variables | {"tools": tools})
    return text, intake.prompt_ids(text, fields.get("add_special_tokens", bool, False))


def chat_readers(intake: Intake, fields: Fields, parser: str | None = None) -> list[Reader]:
    """`parser` names a convention for tool calls, in place of the one that the template shows."""
    sampling, choice = intake.sampling(fields), read_tool_choice(fields)
    if sampling.max_tokens == 0:
        raise fields.error("max_tokens", "must be at least 1 in a chat")
    text, ids = chat_prompt(intake, fields)
    convention = choose_convention(intake.tokenizer.template.source(with_tools=True), parser)
    if choice.mode == "auto" and not convention:
        raise fields.error(
            "tool_choice", "cannot be auto: the chat template shows no Hermes, Qwen, Llama 3 or Mistral tool calls"
        )
    convention = None if choice.mode == "none" else convention or PLAIN
    several = fields.get("parallel_tool_calls", bool, True) and choice.mode != "named"
    token_ids = intake.tokenizer.added_ids

    grammar = sampling.grammar
    if grammar and choice.mode in ("required", "named"):
        raise fields.error("tool_choice", f"forces a call, so {grammar.field} cannot be honoured")
    if convention:
        grammar = _tool_grammar(choice, convention, grammar, token_ids, several)
    thinking = text.rstrip().endswith(THINK)
    if grammar and thinking:
        grammar = grammar._replace(after=(END_THINK, *grammar.after))

    markers = (THINK, END_THINK, *(convention.markers if convention else ()))
    shown = frozenset(token_ids[marker] for marker in markers if marker in token_ids)
    sequences = intake.sequences([ids], replace(sampling, grammar=grammar, shown_tokens=shown), None)
    include_reasoning = fields.get("include_reasoning", bool, True)
    return [
        ChatReader(sequence, index, ReplyParser(thinking, convention, choice.functions, several), include_reasoning)
        for index, sequence in enumerate(sequences)
    ]


def _tool_grammar(
    choice: ToolChoice, convention: Convention, answer: Grammar | None, token_ids: dict[str, int], several: bool
) -> Grammar | None:
    """`answer` is what the request asks of a reply that is not a call."""
    strict = any(function.get("strict") for function in choice.functions.values())
    if choice.mode == "auto" and (answer.kind != "json_schema" if answer else not strict):
        return answer
    schemas = {
        name: styled_schema({"type": "object"} | (function.get("parameters") or _NO_ARGUMENTS), "tools")
        for name, function in choice.functions.items()
    }
    announced = choice.mode == "auto" and not answer and not convention.bare
    if answer:
        start = f"start: calls | answer\nanswer: %json {answer.text}"
    elif choice.mode == "auto" and convention.bare:
        start = "start: calls | /\\s*[^{\\s](.|\\n)*/"
    else:
        start = "start: calls"
    rules = call_rules(convention, schemas, token_ids, several, announced)
    return Grammar("lark", f"{start}\n{rules}", "tools", convention.markers[:1] if announced else ())
