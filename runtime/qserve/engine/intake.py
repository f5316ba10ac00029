"""`Intake`: checks prompts against the model, and turns them into sequences. Any thread may use it."""

from __future__ import annotations

from typing import Any

from qserve_core import Floats, RequestError

from ..fields import Fields, checked_ids, is_integer
from ..text.tokenizer import Tokenizer
from .grammar import GrammarCompiler
from .logits import score
from .output import Reader
from .sampling import Sampling, read_sampling
from .sequence import Sequence

COMPLETION_TOKENS = 16  # what a raw completion generates unless it says otherwise, as in OpenAI's API
MAX_CHARACTERS_PER_TOKEN = 64  # a text longer than this for each position of the context is not even tokenized


def split_prompts(prompts: Any) -> list[Any]:
    """The prompts in a text, a list of ids, or a list of either."""
    prompts = prompts.tolist() if hasattr(prompts, "tolist") else prompts
    if isinstance(prompts, list | tuple) and not (prompts and is_integer(prompts[0])):
        return list(prompts)
    return [prompts]


class Intake:
    def __init__(self, tokenizer: Tokenizer, model_vocabulary: int, context: int) -> None:
        self.tokenizer, self.context = tokenizer, context
        self.vocabulary = min(tokenizer.size, model_vocabulary)  # a head's spare rows are never sampled
        self.model_vocabulary = model_vocabulary
        self._eos_ids = frozenset(token for token in tokenizer.vocabulary.stop_ids if 0 <= token < self.vocabulary)
        self._grammars = GrammarCompiler(tokenizer, self._eos_ids)

    def close(self) -> None:
        self.tokenizer.template.sandbox.close()
        self._grammars.sandbox.close()

    def sampling(self, fields: Fields) -> Sampling:
        return read_sampling(fields, self.vocabulary)

    def prompt_ids(self, prompt: Any, add_special_tokens: bool = True) -> list[int]:
        """A text's ids. Ids are used as given."""
        prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        if not isinstance(prompt, str | list | tuple | range):
            raise RequestError("a prompt must be a string or a list of token ids", "prompt")
        if len(prompt) > self.context * MAX_CHARACTERS_PER_TOKEN:
            raise RequestError(f"the prompt is far longer than the maximum context length of {self.context}", "prompt")
        ids = self.tokenizer.encode_prompt(prompt, add_special_tokens) if isinstance(prompt, str) else list(prompt)
        return checked_ids(ids, self.model_vocabulary, "prompt")

    def completions(self, prompts: list[Any], fields: Fields, sampling: Sampling) -> list[Reader]:
        add_special_tokens = fields.get("add_special_tokens", bool, True)
        ids = [self.prompt_ids(prompt, add_special_tokens) for prompt in prompts]
        unlimited = sampling.max_tokens is None and fields.is_null("max_tokens")
        sequences = self.sequences(ids, sampling, None if unlimited else max(COMPLETION_TOKENS, sampling.min_tokens))
        return [Reader(sequence, index) for index, sequence in enumerate(sequences)]

    def sequences(self, prompts: list[list[int]], sampling: Sampling, default_tokens: int | None) -> list[Sequence]:
        """`sampling.n` sequences for each prompt. With no limit on their tokens, they may fill the context."""
        constraint = self._grammars.compile(sampling.grammar) if sampling.grammar else None
        hidden = self.tokenizer.special_ids - sampling.shown_tokens if sampling.skip_special_tokens else frozenset()
        pieces = self.tokenizer.pieces(hidden)
        sequences = []
        for prompt in prompts:
            prompt = self._truncated(prompt, sampling)
            limit = self._max_tokens(len(prompt), sampling, default_tokens)
            for choice in range(sampling.n):
                own = constraint.copy() if constraint else None
                sequences.append(Sequence(prompt, sampling, choice, limit, self._eos_ids, pieces, own))
                if sampling.prompt_logprobs is not None:
                    sequences[-1].observer = self._score_prompt
        return sequences

    def _truncated(self, prompt: list[int], sampling: Sampling) -> list[int]:
        kept = sampling.truncate_prompt_tokens
        if kept is None:
            return prompt
        kept = self.context - (sampling.max_tokens or 1) if kept == -1 else kept
        return prompt[max(0, len(prompt) - kept) :]

    def _max_tokens(self, length: int, sampling: Sampling, default: int | None) -> int:
        if not length:
            raise RequestError("the prompt has no tokens", "prompt")
        room = self.context - length
        limit = max(1, min(room, default or room)) if sampling.max_tokens is None else sampling.max_tokens
        if limit > room:
            raise RequestError(
                f"this model's maximum context length is {self.context} tokens, but the prompt has {length} "
                f"and {limit} more were asked for",
                "max_tokens" if room > 0 else "prompt",
            )
        if sampling.min_tokens > limit:
            raise RequestError(f"min_tokens is more than the {limit} tokens that may be generated", "min_tokens")
        return limit

    def _score_prompt(self, sequence: Sequence, position: int, row: Floats) -> None:
        if position + 1 < sequence.prompt_length:
            top = sequence.sampling.prompt_logprobs or 0
            sequence.prompt_logprobs.append(score(row[: self.vocabulary], sequence.tokens[position + 1], top))
