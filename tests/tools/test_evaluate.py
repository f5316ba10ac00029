"""`qserve eval`, against figures worked out from transformers' logits."""

import json

import pytest
import torch

from gguf_files import ALPHABET, VOCAB, byte_vocabulary, convert, tiny_model, transformers_logits, write_gguf
from qserve.cli import main
from zoo_cases import model_path

TEXT = "A-packed-weight<s>holds-small-integer-codes,-with-one-scale-for-each-group."
BOS, WINDOW = 256, 20


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A model and a slightly different one, each as a transformers model and as a file."""
    folder, pairs = tmp_path_factory.mktemp("models"), []
    vocabulary = byte_vocabulary([("<s>", 3)], size=VOCAB, bos_token_id=BOS, add_bos_token=True)
    for noise in (0, 0.05):
        model = tiny_model("llama")
        model.lm_head.weight.data += noise * torch.randn_like(model.lm_head.weight)
        metadata, tensors = convert(model, "llama")
        pairs.append((model, write_gguf(folder / f"{noise}.gguf", metadata | vocabulary, tensors)))
    return pairs


@pytest.fixture
def run(models, tmp_path, capsys):
    def run(content, *flags):
        (tmp_path / "text.txt").write_bytes(content)
        arguments = [models[0][1], "--text", tmp_path / "text.txt", "--backend", "torch", "--dtype", "float32", *flags]
        with pytest.raises(SystemExit) as stopped:
            main(["eval", *map(str, arguments)])
        output = capsys.readouterr()
        return output.err.splitlines()[-1] if stopped.value.code else output.out

    return run


def test_the_figures_are_those_of_the_second_half_of_each_window(models, run):
    ids = [BOS, *map(ALPHABET.index, TEXT)]
    windows = [[BOS, *ids[start + 1 : start + WINDOW]] for start in (0, 20, 40)]
    targets = torch.tensor([window[11:] for window in windows]).flatten()
    ours, theirs = (
        torch.cat([torch.tensor(transformers_logits(model, window))[10:-1] for window in windows]).log_softmax(1)
        for model, _ in models
    )

    def mean(samples):
        return samples.mean().item(), samples.std().item() / len(samples) ** 0.5

    def perplexity(logprobs):
        loss, error = mean(torch.nn.functional.nll_loss(logprobs, targets, reduction="none"))
        return torch.e**loss, torch.e**loss * error

    want = {
        "perplexity": perplexity(ours),
        "reference_perplexity": perplexity(theirs),
        "kl_divergence": mean(torch.nn.functional.kl_div(ours, theirs, reduction="none", log_target=True).sum(1)),
        "top_token_agreement": mean((ours.argmax(1) == theirs.argmax(1)).float()),
    }
    got = json.loads(run(TEXT.encode(), "--window", WINDOW, "--reference", models[1][1], "--json"))
    assert (got["windows"], got["scored_tokens"]) == (3, 27)
    for name, figures in want.items():
        assert (got[name]["value"], got[name]["error"]) == pytest.approx(figures, rel=1e-4)


def test_a_model_agrees_with_itself(models, run):
    output = run(TEXT.encode(), "--reference", models[0][1], "--window", 16, "--max-windows", 2)
    assert "0.000000 +/- 0.000000" in output
    assert "100.00% +/- 0.00%" in output
    assert "14 tokens, in 2 x 16" in output


LINES = "A packed weight\nholds codes — and scales.\n"


@pytest.mark.parametrize(
    "content",
    [LINES.encode("utf-8-sig"), LINES.replace("\n", "\r\n").encode(), LINES.rstrip().encode()],
    ids=["bom", "crlf", "no-last-newline"],
)
def test_text_as_editors_save_it_gives_the_same_figures(run, content):
    assert run(content) == run(LINES.encode())


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (LINES.encode("utf-16"), "UTF-16"),
        (LINES.encode("utf-16-le"), "UTF-16"),
        (LINES.encode("cp1252"), "not UTF-8 at byte 28"),
        (b"", "at least 8"),
    ],
)
def test_text_that_cannot_be_scored_gets_its_cause(run, content, cause):
    assert cause in run(content)


def test_a_reference_with_another_vocabulary_is_refused(run):
    assert "another vocabulary" in run(TEXT.encode(), "--reference", model_path("gguf-llama-q4_k_m"))
