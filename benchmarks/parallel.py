"""Two ranks of one thread against one process with two: `python benchmarks/parallel.py MODEL` prints JSON."""

import json
import statistics
import sys
import time

import psutil

from qserve import LLM

ROUNDS, TOKENS = 9, 32
OPTIONS = {"device": "cpu", "max_model_len": 1024, "speculation": False}


def decode_speed(llm):
    """Tokens per second after the first."""
    pieces = llm.stream([1, 2, 3], max_tokens=TOKENS + 1, temperature=0, ignore_eos=True)
    next(pieces)
    start, before = time.perf_counter(), llm.engine.stats.generated_tokens
    for _ in pieces:
        pass
    return (llm.engine.stats.generated_tokens - before) / (time.perf_counter() - start)


def private_bytes(process):
    """Resident memory, less mapped files such as the checkpoint. This needs Linux."""
    memory = process.memory_info()
    return memory.rss - memory.shared


def measure(model):
    """A rank's memory is what its process holds beyond one that has only imported what a rank does."""
    import qserve.parallel.leader
    import qserve_kernels.llvm  # noqa: F401

    own = psutil.Process()
    imported = private_bytes(own)
    with LLM(model, threads=1, tensor_parallel_size=2, **OPTIONS) as split:
        decode_speed(split)
        ranks = [private_bytes(process) - imported for process in (own, *own.children())]
        with LLM(model, threads=2, **OPTIONS) as whole:
            decode_speed(whole)
            alone = private_bytes(own) - imported - ranks[0]
            turns = [(decode_speed(whole), decode_speed(split)) for _ in range(ROUNDS)]  # bandwidth drifts
    return {
        "one_process_tokens_per_second": statistics.median(one for one, _ in turns),
        "two_ranks_tokens_per_second": statistics.median(two for _, two in turns),
        "speed_share": statistics.median(two / one for one, two in turns),
        "weight_share": split.model.weight_bytes / whole.model.weight_bytes,
        "one_process_bytes": alone,
        "rank_bytes": ranks,
        "memory_share": max(ranks) / alone,
    }


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1]), indent=2))
