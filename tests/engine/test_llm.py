"""`LLM` on real checkpoints, and under threads and interruptions."""

import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.numpy import load_file, save_file

from qserve import LLM, QServeError
from scripted import assert_idle, noise, scripted_llm
from zoo_cases import expected, model_path

CASE = "gguf-llama-q4_k_m"
TEXT, GREEDY = expected(CASE)["text"], expected(CASE)["greedy"]
SAMPLINGS = [{"temperature": 0}, {"temperature": 1.5, "top_k": 40, "top_p": 0.95, "min_p": 0.001, "seed": 7}]


@pytest.fixture(scope="module")
def plain():
    with LLM(model_path(CASE), device="cpu", speculation=False, enable_prefix_caching=False) as llm:
        yield llm


def ids(llm, prompts, **sampling):
    return [result.token_ids for result in llm.generate(prompts, **{"max_tokens": 48, "ignore_eos": True} | sampling)]


def test_text_and_ids_give_the_golden_continuation(plain):
    for result in plain.generate([GREEDY["prompt"], GREEDY["prompt_ids"]], max_tokens=16, temperature=0):
        assert (result.text, result.token_ids, result.finish_reason) == (GREEDY["text"], GREEDY["ids"], "length")


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_tokens_do_not_depend_on_the_batch_the_cache_or_preemption(plain, sampling):
    prompts = [TEXT[start:end] for start in (0, 40) for end in (45, 120, 200, 201, 300)]
    alone = [ids(plain, prompt, **sampling)[0] for prompt in prompts]
    assert ids(plain, prompts, **sampling) == alone
    with LLM(model_path(CASE), device="cpu", max_model_len=256, max_num_batched_tokens=37) as llm:
        llm.engine.scheduler.pool.count = 10
        assert ids(llm, prompts, **sampling) == alone
        assert llm.engine.stats.preemptions and llm.engine.stats.cached_tokens


@pytest.mark.parametrize("sampling", [SAMPLINGS[0], {"temperature": 0.9, "seed": 1}])
def test_speculation_gives_the_tokens_of_plain_decoding(plain, sampling):
    known = plain.tokenizer.encode(TEXT, add_special_tokens=True)
    prompt = known[:60] + known[1:12]
    with LLM(model_path(CASE), device="cpu") as llm:
        assert ids(llm, prompt, max_tokens=150, **sampling) == ids(plain, prompt, max_tokens=150, **sampling)
        assert llm.engine.stats.accepted_tokens > 0


@pytest.mark.parametrize("fields", [{"temperature": 1e-4}, {"top_p": 1e-4}, {"top_k": 1}, {"min_p": 1}])
def test_extreme_filters_are_greedy(plain, fields):
    assert ids(plain, GREEDY["prompt"], max_tokens=16, **{"temperature": 2} | fields) == [GREEDY["ids"]]


def test_prompt_logprobs_are_those_of_the_logits(plain):
    (result,) = plain.generate(TEXT, max_tokens=0, prompt_logprobs=1)
    prompt = result.prompt_token_ids
    want = plain.logits(prompt).log_softmax(1)[range(len(prompt) - 1), prompt[1:]]
    assert [scored.logprob for scored in result.prompt_logprobs] == pytest.approx(want.tolist(), abs=1e-4)


def test_threads_share_one_model(plain):
    prompts = [TEXT[start : start + 30] for start in range(0, 160, 10)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda prompt: ids(plain, prompt, seed=1)[0], prompts))
    assert results == ids(plain, prompts, seed=1)
    assert_idle(plain)


def test_an_abandoned_stream_frees_its_pages():
    llm = scripted_llm()
    stream = llm.stream("A", max_tokens=400, ignore_eos=True)
    next(stream)
    del stream
    assert_idle(llm)


@pytest.mark.parametrize("overlap", [False, True])
def test_ctrl_c_on_any_line_of_a_step_leaves_nothing_behind(overlap):
    prompt = list(range(3, 40))
    llm = scripted_llm(overlap=overlap)
    want = ids(llm, prompt, max_tokens=3, temperature=0)

    def interrupt(frame, event, argument):
        nonlocal lines, stepping
        stepping = stepping or frame.f_code.co_name == "_step"
        if not frame.f_code.co_filename.endswith(("engine.py", "scheduler.py", "pages.py", "sequence.py")):
            return None
        lines -= stepping and event == "line" and llm.engine.busy
        if lines == 0:
            raise KeyboardInterrupt
        return interrupt

    for line in range(1, 10_000):
        lines, stepping, tracer = line, False, sys.gettrace()
        sys.settrace(interrupt)
        try:
            ids(llm, prompt, max_tokens=3, cache_salt=str(line))
            break
        except KeyboardInterrupt:
            assert_idle(llm)
        finally:
            sys.settrace(tracer)
        with ThreadPoolExecutor(1) as another_thread:
            assert another_thread.submit(ids, llm, prompt, max_tokens=3, temperature=0).result(30) == want
    assert line > 100


def test_a_failed_step_does_not_spoil_another_stream():
    llm = scripted_llm(lambda context: 1 / 0 if context[0] == 66 else noise(context))
    stream = llm.stream([3], temperature=0, ignore_eos=True)
    first = next(stream)
    with pytest.raises(ZeroDivisionError):
        llm.generate([66])
    assert first + "".join(stream) == llm.generate([3], temperature=0, ignore_eos=True)[0].text


def test_misuse_is_a_qserve_error():
    with pytest.raises(QServeError, match="no option dtpye"):
        LLM(model_path(CASE), dtpye="float32")
    with scripted_llm() as llm:
        pass
    with pytest.raises(QServeError, match="closed"):
        llm.generate("A")
    assert_idle(llm)


def test_generating_on_a_cpu_imports_nothing_heavy():
    code = (
        "import sys, qserve; assert 'numpy' not in sys.modules\n"
        f"qserve.LLM({str(model_path(CASE))!r}, device='cpu').chat([dict(role='user', content='A')], max_tokens=2)\n"
        "print(*{'torch', 'transformers', 'aiohttp', 'llguidance', 'jinja2', 'huggingface_hub'} & set(sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "\n"


@pytest.mark.parametrize("backend", ["llvm", "torch"])
def test_pages_that_held_infinities_do_not_spoil_the_next_request(tmp_path, backend):
    case, poison = "gptq-llama-4bit-g128-actorder", 3
    shutil.copytree(model_path(case), tmp_path, dirs_exist_ok=True)
    (file,) = tmp_path.glob("*.safetensors")
    tensors = load_file(file)
    tensors["model.embed_tokens.weight"][poison] = float("inf")
    save_file(tensors, file)
    with LLM(tmp_path, device="cpu", backend=backend, enable_prefix_caching=False) as llm:
        with pytest.raises(QServeError, match="not finite"):
            llm.generate([poison] * 31)
        greedy = expected(case)["greedy"]
        assert ids(llm, greedy["prompt"], max_tokens=16, temperature=0) == [greedy["ids"]]
