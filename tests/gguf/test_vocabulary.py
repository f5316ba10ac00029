"""Tokenizers, stop tokens and templates."""

import itertools

import pytest
import sentencepiece
from hypothesis import given, settings
from hypothesis import strategies as st

from gguf_files import byte_vocabulary, write_gguf
from qserve.source import open_source
from qserve_core import CheckpointError
from qserve_gguf.pretokenizers import SPLITTINGS
from zoo_cases import CASES, expected, golden, model_path

TEXT = "He's got 12345 camelCase/\n  (a+b)"


@pytest.fixture
def read(tmp_path):
    paths = (tmp_path / f"{number}.gguf" for number in itertools.count())
    return lambda metadata: open_source(write_gguf(next(paths), metadata)).loader.vocabulary()


def pieces_vocabulary(typed, **keys):
    tokens, types = map(list, zip(*[("<unk>", 2), ("<s>", 3), ("</s>", 3), *typed]))
    keys = {"model": "llama", "tokens": tokens, "token_type": types} | keys
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def split(tokenizer, text):
    return [text[start:stop] for _, (start, stop) in tokenizer.pre_tokenizer.pre_tokenize_str(text)]


@pytest.mark.parametrize("case", [case for case in CASES if case.startswith("gguf")])
def test_the_zoo_text_gets_the_original_tokenizer_s_ids(case):
    tokenizer = open_source(model_path(case)).loader.vocabulary().tokenizer
    ids = tokenizer.encode(expected(case)["text"]).ids
    assert ids == golden(case)["input_ids"].tolist()
    assert tokenizer.decode(ids) == expected(case)["text"]


def test_pieces_and_scores_tokenize_as_sentencepiece_does(read):
    model = sentencepiece.SentencePieceProcessor(str(model_path("fp16-llama-bf16") / "tokenizer.model"))
    ids = range(model.get_piece_size())
    typed = [(model.id_to_piece(index), 6 if model.is_byte(index) else 1) for index in ids[3:]]
    tokenizer = read(pieces_vocabulary(typed, scores=[model.get_score(index) for index in ids])).tokenizer
    words = st.sampled_from(expected("fp16-llama-bf16")["text"].split()) | st.text(" \n\té漢🙂aet", max_size=3)

    @settings(derandomize=True, deadline=None)
    @given(st.lists(words).map("".join))
    def check(text):
        assert tokenizer.encode(text).ids == [1, *model.encode(text)]
        assert tokenizer.decode(model.encode(text)) == text

    check()


@pytest.mark.parametrize(
    ("pre", "pieces"),
    [
        ("llama-bpe", "He|'s| got| |123|45| camelCase|/\n| | (|a|+b|)"),
        ("glm4", "He|'s| got| |123|45| camelCase|/\n| | (|a|+b|)"),
        ("qwen2", "He|'s| got| |1|2|3|4|5| camelCase|/\n| | (|a|+b|)"),
        ("tekken", "He|'s| got| |1|2|3|4|5| camel|Case|/\n| | (|a|+b|)"),
        ("gpt-4o", "He's| got| |123|45| camel|Case|/\n| | (|a|+b|)"),
        ("gpt-2", "He|'s| got| 12345| camelCase|/|\n | (|a|+|b|)"),
        ("smollm", "He|'s| got| |1|2|3|4|5| camelCase|/|\n | (|a|+|b|)"),
        ("falcon", "He|'|s| got| |123|45| camelCase|/|\n  |(|a|+|b|)"),
        ("deepseek-coder", "He|'|s| got| |1|2|3|4|5| camelCase|/|\n| | (|a|+|b|)"),
    ],
)
def test_each_pre_tokenizer_splits_in_its_own_way(read, pre, pieces):
    assert split(read(byte_vocabulary(pre=pre)).tokenizer, TEXT) == pieces.split("|")


@pytest.mark.parametrize("pre", SPLITTINGS)
def test_no_pre_tokenizer_loses_text(read, pre):
    tokenizer, text = read(byte_vocabulary(pre=pre)).tokenizer, f"{TEXT}\r\n\t漢字 é🙂 `x`  "
    assert tokenizer.decode(tokenizer.encode(text).ids) == text


def test_merges_alone_build_a_byte_level_tokenizer(read):
    tokenizer = read(byte_vocabulary(merges=["b c", "a b", "a bc"])).tokenizer
    assert tokenizer.encode("abcab").tokens == ["abc", "ab"]


def test_llama_3_takes_a_whole_word_that_no_merge_makes(read):
    assert read(byte_vocabulary([("abc", 1)], pre="llama-bpe")).tokenizer.encode("abc").ids == [256]
    assert len(read(byte_vocabulary([("abc", 1)], pre="dbrx")).tokenizer.encode("abc").ids) == 3


def test_an_early_llama_3_file_is_known_by_its_vocabulary(read):
    tokenizer = read(byte_vocabulary([("<|begin_of_text|>", 3)], size=128256, pre=None, bos_token_id=256)).tokenizer
    assert split(tokenizer, "What is 3333+777?") == ["What", " is", " ", "333", "3", "+", "777", "?"]
    assert tokenizer.encode("").ids == [256]


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"pre": None}, "does not say how to split text.*--tokenizer"),
        ({"pre": "default"}, "does not say how to split text.*--tokenizer"),
        ({"pre": "deepseek-v3"}, "'deepseek-v3'.*--tokenizer"),
        ({"model": "rwkv"}, "'rwkv'.*--tokenizer"),
        ({"tokens": ["a" * 2**23, "b"]}, "tokens hold more than 8388608 characters"),
        ({"token_type": [1, 1]}, "token_type must be an array of 257"),
        ({"tokens": ["a"], "token_type": None}, "merges do not fit the tokens"),
    ],
)
def test_a_tokenizer_that_cannot_be_rebuilt_is_refused(read, keys, cause):
    with pytest.raises(CheckpointError, match=cause):
        read(byte_vocabulary(**keys))


def test_control_and_user_defined_tokens_are_whole_and_only_the_latter_show(read):
    tokenizer = read(byte_vocabulary([("<|im_start|>", 3), ("<think>", 4), ("<é>", 4)])).tokenizer
    assert tokenizer.encode("<|im_start|><think><é>").ids == [256, 257, 258]
    assert tokenizer.decode([256, 257, 258], skip_special_tokens=True) == "<think><é>"


@pytest.mark.parametrize(
    ("keys", "ids"),
    [
        ({}, []),
        ({"add_bos_token": True}, [256]),
        ({"pre": "llama-bpe"}, [256]),
        ({"pre": "llama-bpe", "add_bos_token": False}, []),
        ({"add_bos_token": True, "add_eos_token": True}, [256, 257]),
    ],
)
def test_bos_is_added_only_where_the_file_or_its_family_says(read, keys, ids):
    vocabulary = read(byte_vocabulary([("<b: 1>", 3), ("<e>", 3)], bos_token_id=256, eos_token_id=257, **keys))
    assert vocabulary.tokenizer.encode("").ids == ids
    assert vocabulary.tokenizer.encode("", add_special_tokens=False).ids == []
    assert vocabulary.special_tokens == {"bos_token": "<b: 1>", "eos_token": "<e>"}


@pytest.mark.parametrize(
    ("extra", "keys", "stops"),
    [
        ([("<e>", 3), ("<|eot_id|>", 3), ("<turn>", 3)], {"eos_token_id": 256, "eot_token_id": 258}, {256, 257, 258}),
        ([("<end_of_turn>", 4), ("<|end|>", 1)], {}, {256, 257}),
        ([("<|end|>", 3), ("<|return|>", 3), ("<|call|>", 3)], {}, {257, 258}),
        ([("</s>", 1)], {"eos_token_id": 2**32 - 1}, set()),
        ([("</s>", 3)], {}, {256}),
    ],
)
def test_every_token_that_ends_a_turn_stops_and_is_hidden(read, extra, keys, stops):
    vocabulary = read(byte_vocabulary(extra, **keys))
    assert vocabulary.stop_ids == stops
    assert vocabulary.tokenizer.decode(list(stops), skip_special_tokens=True) == ""


def test_a_repeated_token_keeps_the_ids_after_it_in_place(read):
    tokenizer = read(byte_vocabulary([("a", 1), ("", 1), ("<x>", 3)])).tokenizer
    assert tokenizer.encode("<x>").ids == [258]
    assert tokenizer.get_vocab_size() == 260


def test_the_prefix_space_follows_the_file_and_phi_3_strips_after_special_tokens(read):
    typed = [("▁", 1), ("a", 1), ("▁a", 1), ("<|user|>", 3), ("\n", 1)]

    def tokens(metadata):
        tokenizer = read(metadata).tokenizer
        return [tokenizer.id_to_token(index) for index in tokenizer.encode("a<|user|>\na").ids]

    assert tokens(pieces_vocabulary(typed)) == ["<s>", "▁a", "<|user|>", "▁", "\n", "a"]
    assert tokens(pieces_vocabulary(typed, add_space_prefix=False)) == ["<s>", "a", "<|user|>", "\n", "a"]
    assert tokens(pieces_vocabulary(typed) | {"general.name": "Phi-3 mini"}) == ["<s>", "▁a", "<|user|>", "▁a"]


def test_templates_are_read_by_name(read):
    templates = {
        "tokenizer.chat_template": "é",
        "tokenizer.chat_template.rag": "b",
        "tokenizer.chat_templates": ["rag"],
    }
    assert read(byte_vocabulary() | templates).chat_templates == {"default": "é", "rag": "b"}


def test_pieces_that_make_too_many_merges_are_refused(read, monkeypatch):
    monkeypatch.setattr("qserve_core.vocabulary.MAX_MERGES", 100)
    with pytest.raises(CheckpointError, match="more than 100 merges"):
        read(pieces_vocabulary([("a" * length, 1) for length in range(1, 20)]))
