"""Tokenizers in each layout of a folder, against transformers and SentencePiece."""

import contextlib
import io
import json
import shutil

import pytest
import sentencepiece
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from qserve import QServeError, load_tokenizer
from scripted import BYTE_LEVEL, SENTENCEPIECE, scripted_llm, tokenizer_folder
from zoo_cases import CASES, expected, golden, model_path

TEXT = expected(SENTENCEPIECE)["text"]
SAMPLES = ["", " ", "  two  spaces ", "line\n\n\tbreak", "3333+777", "naïve 日本語 🦙", "I'LL", TEXT]
MARKED = [*SAMPLES, "<s>a</s> b", "<|im_start|>user\n<new> <late>x"]


def assert_agrees_with_transformers(folder, samples=MARKED):
    ours, theirs = load_tokenizer(folder), AutoTokenizer.from_pretrained(folder)
    for text in samples:
        for special in (False, True):
            assert ours.encode(text, special) == theirs.encode(text, add_special_tokens=special)
    return ours, theirs


@pytest.mark.parametrize("case", CASES)
def test_every_zoo_text_gives_its_ids(case):
    ids = load_tokenizer(model_path(case)).encode(expected(case)["text"], add_special_tokens=True)
    assert ids == golden(case)["input_ids"].tolist()


@pytest.mark.parametrize("case", [SENTENCEPIECE, BYTE_LEVEL])
@pytest.mark.parametrize("add_bos_token", [None, False, True])
def test_tokenizer_json_decides_on_bos(tmp_path, case, add_bos_token):
    assert_agrees_with_transformers(tokenizer_folder(tmp_path, case, add_bos_token=add_bos_token))


NEW = {"content": "<new>", "lstrip": False, "rstrip": True, "normalized": False, "single_word": False, "special": False}


@pytest.mark.parametrize(
    "layout",
    [
        {"added_tokens_decoder": {"512": NEW}, "pad_token": "<late>"},
        {"additional_special_tokens": ["<new>", "<late>"]},
        {"files": {"added_tokens.json": {"<new>": 512}, "special_tokens_map.json": {"eos_token": "<late>"}}},
    ],
)
def test_tokens_that_only_the_settings_have(tmp_path, layout):
    ours, theirs = assert_agrees_with_transformers(tokenizer_folder(tmp_path, **layout))
    assert ours.size == len(theirs) == 514
    assert ours.vocabulary.stop_ids == {theirs.eos_token_id}
    assert ours.decode([512, 513], skip_special_tokens=True) == theirs.decode([512, 513], skip_special_tokens=True)


def test_stored_truncation_and_padding_are_off(tmp_path):
    stored = tokenizers.Tokenizer.from_file(str(tokenizer_folder(tmp_path) / "tokenizer.json"))
    stored.enable_truncation(4)
    stored.enable_padding(length=4)
    stored.save(str(tmp_path / "tokenizer.json"))
    assert_agrees_with_transformers(tmp_path)


@pytest.mark.parametrize("kind", ["GPT2Tokenizer", "Qwen2Tokenizer"])
def test_vocab_json_with_merges(tmp_path, kind):
    tokenizers.Tokenizer.from_file(str(model_path(BYTE_LEVEL) / "tokenizer.json")).model.save(str(tmp_path))
    tokenizer_folder(tmp_path, tokenizer_class=kind, eos_token="<|endoftext|>")
    (tmp_path / "tokenizer.json").unlink()
    assert_agrees_with_transformers(tmp_path, [*SAMPLES, "a<|endoftext|>"])


def train(folder, **options):
    stream = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXT.split(". ")), model_writer=stream, vocab_size=340, byte_fallback=True,
        normalization_rule_name="identity", remove_extra_whitespaces=False, hard_vocab_limit=False, minloglevel=2,
        **options,
    )  # fmt: skip
    (folder / "tokenizer.model").write_bytes(stream.getvalue())


@pytest.mark.parametrize("options", [None, {"user_defined_symbols": ["<new>"], "add_dummy_prefix": False}])
def test_tokenizer_model_alone(tmp_path, options):
    shutil.copy(model_path(SENTENCEPIECE) / "tokenizer.model", tmp_path)
    if options:
        train(tmp_path, model_type="bpe", **options)
    ours, theirs = load_tokenizer(tmp_path), sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model"))
    for text in [*SAMPLES, "a<new>b"]:
        assert ours.encode(text, add_special_tokens=True) == theirs.encode(text, add_bos=True)
    assert ours.vocabulary.stop_ids == {theirs.eos_id()}
    (tmp_path / "tokenizer_config.json").write_text('{"add_bos_token": false}')
    assert load_tokenizer(tmp_path).encode("a", add_special_tokens=True) == theirs.encode("a")


def test_a_unigram_model_is_refused_rather_than_misread(tmp_path):
    train(tmp_path, model_type="unigram")
    with pytest.raises(QServeError, match="only plain BPE"):
        load_tokenizer(tmp_path)


@pytest.mark.parametrize("case", [SENTENCEPIECE, BYTE_LEVEL, "fp16-gemma2-sharded", "gguf-llama-q8_0"])
def test_the_bytes_of_the_tokens_add_up_to_the_text(case):
    tokenizer = load_tokenizer(model_path(case))

    @settings(max_examples=150, deadline=None, derandomize=True)
    @given(st.text(st.characters(codec="utf-8", exclude_characters="▁")))
    def check(text):
        joined = b"".join(tokenizer.pieces()[token] for token in tokenizer.encode("a" + text))
        assert joined.decode() == (" a" if case == SENTENCEPIECE else "a") + text

    check()


def test_exactly_one_bos():
    llm = scripted_llm()
    results = llm.generate(["A", "<s>A"], max_tokens=1)
    for fields in ({}, {"add_special_tokens": True}):
        results += llm.chat([{"role": "user", "content": "A"}], max_tokens=1, **fields)
    assert [(result.prompt_token_ids[0], result.prompt_token_ids.count(1)) for result in results] == [(1, 1)] * 4


def test_an_override_keeps_the_models_own_stop_token():
    llm = scripted_llm(tokenizer=model_path(BYTE_LEVEL) / "tokenizer.json")
    assert llm.tokenizer.encode("A packed weight") == expected(BYTE_LEVEL)["greedy"]["prompt_ids"]
    assert llm.tokenizer.vocabulary.stop_ids == {2, 510}


@pytest.mark.parametrize("content", ["", "{", "[]", "version https://git-lfs.github.com/spec/v1"])
@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json"])
def test_a_damaged_file_is_named(tmp_path, name, content):
    with pytest.raises(QServeError, match=name):
        load_tokenizer(tokenizer_folder(tmp_path, files={name: content}))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_files_as_editors_save_them(tmp_path, encoding):
    for path in tokenizer_folder(tmp_path).iterdir():
        path.write_text(path.read_text(encoding="utf-8"), encoding=encoding, newline="\r\n")
    assert load_tokenizer(tmp_path).encode(TEXT) == load_tokenizer(model_path(BYTE_LEVEL)).encode(TEXT)


KEYS = ["added_tokens_decoder", "eos_token", "chat_template", "extra_special_tokens", "content", "name", "512"]
JUNK = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=3),
)


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.dictionaries(st.sampled_from(KEYS), JUNK))
def test_any_settings_load_or_are_refused(tmp_path_factory, config):
    folder = tokenizer_folder(tmp_path_factory.mktemp("junk"), files={"tokenizer_config.json": json.dumps(config)})
    with contextlib.suppress(QServeError):
        assert load_tokenizer(folder).size >= 512
