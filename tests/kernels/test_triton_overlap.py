"""Steps that take their tokens from the sampler on the device, in the interpreter and on a card."""

import contextlib
from unittest import mock

import numpy as np
import pytest
import torch

from kernel_cases import NEEDS_GPU, NEEDS_INTERPRETER, Subject, chunk, recorded
from qserve import LLM
from qserve_core import PackedWeight
from qserve_kernels.ops import HostCall
from qserve_kernels.runner import NOT_FINITE, Draw
from qserve_kernels.torch.sampling import sample_on_device
from scripted import submit
from zoo_cases import expected, model_path

CASE = "fp16-llama-bf16"  # the quickest to interpret
on_each_device = pytest.mark.parametrize(
    "subject",
    [
        pytest.param(Subject("triton", "cpu", "float32"), marks=NEEDS_INTERPRETER),
        pytest.param(Subject("triton", "cuda:0", "float32"), marks=NEEDS_GPU),
    ],
    ids=str,
)


@contextlib.contextmanager
def never_waiting(subject):
    """On a card, torch raises if an operation makes the host wait for the stream."""
    with contextlib.ExitStack() as stack:
        if subject.device != "cpu":
            torch.cuda.set_sync_debug_mode("error")
            stack.callback(torch.cuda.set_sync_debug_mode, "default")
        yield


@on_each_device
def test_a_model_gives_the_same_tokens_with_and_without_overlap(subject):
    greedy, count = expected(CASE)["greedy"], 5 if subject.device == "cpu" else 16
    options = {"speculation": False, "enable_prefix_caching": False, "kv_cache_memory_bytes": 1 << 22}
    with subject.environment(), LLM(model_path(CASE), **subject._asdict(), **options) as llm:

        def generate():
            # The first sequence ends early, so the last one's token has to come from another row.
            requests = [(greedy["prompt_ids"], count - 2, 0), ([5, 6], count, 1), (greedy["prompt_ids"], count, 0)]
            sequences = [submit(llm, ids, max_tokens=most, temperature=heat, seed=1) for ids, most, heat in requests]
            while llm.engine.busy:
                llm.engine.step()
            return [sequence.tokens[sequence.prompt_length :] for sequence in sequences]

        with mock.patch.object(llm.model.runner, "run_ahead", wraps=llm.model.runner.run_ahead) as run_ahead:
            overlapped = generate()
            llm.engine._overlapping = None
            assert generate() == overlapped
        assert run_ahead.call_count == count - 2
        assert overlapped[2] == greedy["ids"][:count]


@on_each_device
@pytest.mark.parametrize("capturable", [True, False])
def test_rows_become_their_tokens_and_a_row_that_is_not_finite_becomes_token_0(subject, capturable):
    table = np.roll(np.eye(32, dtype=np.float32), 1, 1) * 40  # each token is followed by the next
    table[9] = np.nan

    def record(ops):
        rows = ops.outputs(ops.embed(PackedWeight.from_values(table)))
        ops.finish(ops.call(HostCall(lambda x: x, 32, capturable), rows))

    draws = [Draw(), Draw(1.0, 5, 0.9, 0.1, 0.5), Draw()]
    with recorded(subject, record) as backend:
        backend.run([chunk([token]) for token in (3, 9, 20)])
        waits = [backend.start_sampling(draws, 32)]
        with never_waiting(subject):
            for rows in (2, 0, 1), (1, 2, 0):
                backend.run_ahead([chunk([row]) for row in rows])
                waits.append(backend.start_sampling(draws, 32))
        assert [wait() for wait in waits] == [[4, NOT_FINITE, 21], [22, 5, 1], [6, 2, 23]]


def test_the_sampler_reads_no_value_on_the_host():
    """A tensor on the meta device has no values, so reading one raises."""
    draws = [Draw(), Draw(1.0, 5, 0.9, 0.1, 0.5)] * 20
    assert sample_on_device(torch.empty(40, 1 << 17, device="meta"), draws).shape == (40,)
