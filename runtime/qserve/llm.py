"""`LLM`: a loaded model, for use from Python."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Generator, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from qserve_core import Floats, QServeError

from .engine.chat import chat_readers
from .engine.engine import Engine
from .engine.intake import Intake, split_prompts
from .engine.output import Completion, Piece, Reader
from .engine.sequence import Sequence
from .fields import Fields
from .model.load import load_model
from .options import Options
from .source import open_source
from .text.load import source_tokenizer

if TYPE_CHECKING:
    import torch


class LLM:
    """`options` are the fields of `Options`. Its methods may be called from several threads, and share each step."""

    def __init__(self, model: str | os.PathLike[str], quant: str | None = None, **options: Any) -> None:
        if unknown := options.keys() - {option.name for option in dataclasses.fields(Options)}:
            raise QServeError(f"LLM has no option {min(unknown)}")
        if isinstance(options.get("tokenizer"), os.PathLike):
            options["tokenizer"] = os.fspath(options["tokenizer"])
        self.options = Options(quant=quant, **options)
        with ThreadPoolExecutor(1) as pool:
            if self.options.tensor_parallel_size == 1:
                self.source = open_source(model, quant, self.options.revision)
                tokenizer = pool.submit(source_tokenizer, self.source, self.options.tokenizer)
                self.model = load_model(self.source, self.options)
            else:
                from .parallel.start import load_on_ranks

                self.source, self.model = load_on_ranks(model, self.options)
                tokenizer = pool.submit(source_tokenizer, self.source, self.options.tokenizer)
        try:
            self.tokenizer = tokenizer.result()
        except BaseException:
            self.model.runner.close()
            raise
        self.context = self.model.runner.settings.context
        self.intake = Intake(self.tokenizer, self.model.vocab_size, self.context)
        self.engine = Engine(self.model, self.intake.vocabulary, self.options)

    def generate(self, prompts: Any, **sampling: Any) -> list[Completion]:
        """Continue a text, a list of ids, or a list of either. There are `n` results for each prompt, in order."""
        return self._complete(self._completions(split_prompts(prompts), sampling))

    def chat(self, messages: Any, **sampling: Any) -> list[Completion]:
        """Answer a conversation, `n` times. It also takes `tools` and the HTTP API's other chat fields."""
        return self._complete(self._chat(messages, sampling))

    def stream(self, prompt: Any, **sampling: Any) -> Generator[Piece, None, None]:
        """The text of `generate`, or for a list of messages that of `chat`, as it comes. Closing it ends the work."""
        if isinstance(prompt, list) and prompt and isinstance(prompt[0], Mapping):
            return self._pieces(self._chat(prompt, sampling))
        return self._pieces(self._completions(split_prompts(prompt), sampling))

    def logits(self, token_ids: Any) -> torch.Tensor:
        """Float32 logits [len(token_ids), vocabulary], from the same kernels that serve."""
        import torch

        (reader,) = self._completions([token_ids], {"max_tokens": 0, "temperature": 0})
        rows = np.empty((len(reader.prompt), self.model.vocab_size), np.float32)

        def keep(_: Sequence, position: int, row: Floats) -> None:
            rows[position] = row

        reader.sequence.observer = keep
        self._complete([reader])
        return torch.from_numpy(rows)

    def close(self) -> None:
        self.engine.close()
        self.intake.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _completions(self, prompts: list[Any], values: dict[str, Any]) -> list[Reader]:
        fields = Fields(values)
        readers = self.intake.completions(prompts, fields, self.intake.sampling(fields))
        fields.refuse_unread()
        return readers

    def _chat(self, messages: Any, values: dict[str, Any]) -> list[Reader]:
        fields = Fields({**values, "messages": messages})
        readers = chat_readers(self.intake, fields)
        fields.refuse_unread()
        return readers

    def _pieces(self, readers: list[Reader]) -> Generator[Piece, None, None]:
        with self._running(readers):
            while unread := [reader for reader in readers if not reader.done]:
                if not any(reader.ready for reader in unread):
                    self.engine.step()
                yield from (Piece(reader.read()) for reader in unread if reader.ready)

    @contextlib.contextmanager
    def _running(self, readers: list[Reader]) -> Iterator[None]:
        sequences = [reader.sequence for reader in readers]
        try:
            self.engine.add(sequences)
            yield
        finally:
            self.engine.abort(sequences)
            self.engine.settle()

    def _complete(self, readers: list[Reader]) -> list[Completion]:
        results, step = [], self.engine.step
        with self._running(readers):
            for reader in readers:
                while not reader.sequence.finish_reason:
                    step()
                results.append(reader.read())
        return results
