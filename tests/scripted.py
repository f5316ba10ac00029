"""A model whose logits a test decides, behind the real engine and a zoo tokenizer."""

import json
import shutil
import zlib
from unittest import mock

import numpy as np

from qserve import LLM
from qserve.fields import Fields
from qserve.model.load import Model
from qserve_kernels.runner import NOT_FINITE, PAGE, OverlappingRunner, Runner, Settings
from zoo_cases import model_path

SENTENCEPIECE, BYTE_LEVEL = "exl2-llama-4.0bpw-h6", "exl2-qwen3-3.0bpw-h6"
VOCABULARY = 512


def noise(context, width=VOCABULARY):
    """Logits that change with any token of the context."""
    return np.random.default_rng(zlib.crc32(np.array(context).tobytes())).normal(0, 2, width).astype(np.float32)


def favouring(token, width=VOCABULARY):
    row = np.zeros(width, np.float32)
    row[token] = 40
    return row


def habitual(context):
    """Mostly a short cycle, so that guesses are made, and often right; but it depends on the whole context."""
    row = noise(context)
    return row + favouring(10 + context[-1] % 5) * (row[0] > -2.5)


class ScriptedRunner(Runner):
    """It keeps token ids in the pages and reads each context back from them, so any mistake in paging shows."""

    name, arithmetic = "scripted", "none"

    def __init__(self, settings, script):
        super().__init__(settings)
        self.script, self.steps = script, []
        self.cache = np.full((settings.pages, PAGE), -1)

    def run(self, chunks):
        assert sum(len(chunk.tokens) for chunk in chunks) <= self.settings.max_tokens
        assert sum(chunk.outputs for chunk in chunks) <= self.settings.max_outputs
        self.steps.append([(chunk.start, len(chunk.tokens)) for chunk in chunks])
        for chunk in chunks:
            assert 0 <= chunk.outputs <= len(chunk.tokens) > 0
            for position, token in enumerate(chunk.tokens, chunk.start):
                assert position < self.settings.context
                self.cache[chunk.pages[position // PAGE], position % PAGE] = token
        self.rows = []
        for chunk in chunks:
            context, end = self.cache[list(chunk.pages)].ravel().tolist(), chunk.start + len(chunk.tokens)
            self.rows += [self.script(context[: end - back]) for back in reversed(range(chunk.outputs))]

    def logits(self, row):
        return self.rows[row]

    def set_logits(self, row, values):
        self.rows[row] = values

    def sample(self, draws, vocabulary):
        return [pick(row[:vocabulary], draw) for row, draw in zip(self.rows, draws)]


class OverlappingScriptedRunner(ScriptedRunner, OverlappingRunner):
    """`calls` notes each step that is sent ahead, and each wait."""

    def __init__(self, settings, script):
        super().__init__(settings, script)
        self.calls = []

    def run(self, chunks):
        self.sampled = None
        super().run(chunks)

    def start_sampling(self, draws, vocabulary):
        tokens = self.sampled = self.sample(draws, vocabulary)
        return lambda: self.calls.append("wait") or tokens

    def run_ahead(self, chunks):
        self.calls.append("ahead")
        self.run([chunk._replace(tokens=[max(0, self.sampled[row]) for row in chunk.tokens]) for chunk in chunks])


def pick(row, draw):
    """Temperature alone; the filters are tested on the real backends."""
    if not np.isfinite(row.max()):
        return NOT_FINITE
    if not draw.temperature:
        return int(row.argmax())
    sums = np.exp((row.astype(float) - row.max()) / draw.temperature).cumsum()
    return int(np.searchsorted(sums, draw.uniform * sums[-1], side="right"))


def scripted_llm(
    script=noise,
    case=SENTENCEPIECE,
    width=VOCABULARY,
    pages=64,
    context=512,
    step=48,
    outputs=16,
    paged=True,
    overlap=False,
    **options,
):
    settings = Settings("cpu", "float32", "float32", pages, min(context, pages * PAGE), step, outputs, 1)
    runner = (OverlappingScriptedRunner if overlap else ScriptedRunner)(settings, script)
    with mock.patch("qserve.llm.load_model", return_value=Model(runner, width, 0, paged)):
        return LLM(model_path(case), **options)


def say(llm, text_or_ids, then=None):
    """Make a scripted model answer the next request with these tokens, and then with its stop token."""
    ids = llm.tokenizer.encode(text_or_ids) if isinstance(text_or_ids, str) else list(text_or_ids)
    ids.append(min(llm.tokenizer.vocabulary.stop_ids) if then is None else then)

    def script(context):
        (prompt_length,) = {sequence.prompt_length for sequence in llm.engine.scheduler.running}
        return favouring(ids[min(max(0, len(context) - prompt_length), len(ids) - 1)], llm.model.vocab_size)

    llm.model.runner.script = script


def tokenizer_folder(folder, case=BYTE_LEVEL, files=None, **config):
    """A copy of a case's tokenizer with other settings. A setting of None is removed, and `files` are written."""
    shutil.copy(model_path(case) / "tokenizer.json", folder)
    merged = json.loads((model_path(case) / "tokenizer_config.json").read_text()) | config
    settings = {"tokenizer_config.json": {key: value for key, value in merged.items() if value is not None}}
    for name, content in (settings | (files or {})).items():
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
    return folder


def submit(llm, prompt, **sampling):
    fields = Fields({"ignore_eos": True, **sampling})
    sequences = [reader.sequence for reader in llm.intake.completions([prompt], fields, llm.intake.sampling(fields))]
    llm.engine.add(sequences)
    return sequences[0]


def assert_pages_add_up(llm):
    scheduler = llm.engine.scheduler
    held = {page for sequence in scheduler.running for page in sequence.pages}
    assert len(held) + scheduler.pool.free == scheduler.pool.count
    assert not any(sequence.pages for sequence in scheduler.waiting)


def assert_idle(llm):
    engine = llm.engine
    assert not (engine.busy or engine.scheduler.running or engine.scheduler.waiting)
    assert engine.scheduler.pool.free == engine.scheduler.pool.count
