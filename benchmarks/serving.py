"""What serving costs and gains: python benchmarks/serving.py MODEL [--only throughput streaming prefix speculation]

The two sides of each comparison run in turns, and each figure is the median of its rounds. The server is a process of
its own, and the clients run here on the same cores. The speculation prompts need a real chat model.
"""

import argparse
import contextlib
import json
import random
import re
import socket
import statistics
import subprocess
import sys
import time
from selectors import EVENT_READ, DefaultSelector

from qserve import LLM

CLIENTS, PROMPT_TOKENS, NEW_TOKENS, PREFIX_TOKENS = 16, 128, 64, 2000
SAMPLING = {"temperature": 1.0, "ignore_eos": True}
CODE = """def load_prices(path):
    prices = {}
    with open(path) as file:
        for line in file:
            name, price = line.strip().split(",")
            prices[name] = float(price)
    return prices


def total_cost(prices, basket):
    total = 0.0
    for name, count in basket.items():
        if name not in prices:
            raise KeyError(f"no price for {name}")
        total += prices[name] * count
    return round(total, 2)
"""
PROSE = (
    "The ferry leaves the north pier at seven each morning and reaches the island before nine. In winter the crossing "
    "is often rough, so the crew ties down the bicycles and serves no hot drinks. Passengers who miss the last boat "
    "can sleep at the old customs house, which has twelve beds and a small kitchen."
)
QUESTIONS = {
    "repeat": f"{PROSE}\n\nCopy the text above.",
    "edit": f"Rename the variable `prices` to `costs` in this code, and print all of it.\n\n```python\n{CODE}```",
    "story": "Write a story about a lighthouse keeper.",
    "explain": "Explain how vaccines work.",
}


@contextlib.contextmanager
def server(model, threads):
    flags = ["--port", "0", "--no-speculation", "--threads", str(threads)]
    command = [sys.executable, "-m", "qserve.cli", "serve", model, *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            ports = (re.search(r"at http://127\.0\.0\.1:(\d+)", line) for line in process.stderr)
            yield int(next(filter(None, ports))[1])
        finally:
            process.terminate()


def over_http(port, prompts, new_tokens, stream=True):
    """Seconds for one client per prompt. They keep the bytes, and parse them only after the clock has stopped."""
    fields = {"max_tokens": new_tokens, "stream": stream, "stream_options": {"include_usage": True} if stream else None}
    head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: {}\r\n\r\n"
    bodies = [json.dumps({"prompt": prompt, **fields, **SAMPLING}) for prompt in prompts]
    answers = [bytearray() for _ in prompts]
    start = time.perf_counter()
    with DefaultSelector() as selector:
        for body, answer in zip(bodies, answers):
            client = socket.create_connection(("127.0.0.1", port))
            client.sendall((head.format(len(body)) + body).encode())
            selector.register(client, EVENT_READ, answer)
        while selector.get_map():
            for key, _ in selector.select():
                key.data.extend(data := key.fileobj.recv(1 << 16))
                if not data:
                    selector.unregister(key.fileobj).fileobj.close()
    seconds = time.perf_counter() - start
    for answer in answers:
        if f'"completion_tokens":{new_tokens},'.encode() not in answer:
            raise SystemExit(f"unexpected answer: {answer[-300:]}")
    return seconds


def timed(function, *args, **fields):
    start = time.perf_counter()
    function(*args, **fields)
    return time.perf_counter() - start


def in_turns(rounds, *sides):
    """The median seconds of each side, after a round to warm up."""
    times = [[side() for side in sides] for _ in range(rounds + 1)]
    return [statistics.median(column) for column in zip(*times[1:])]


def fresh(llm, count, length):
    """Prompts that no cache has seen."""
    return [random.choices(range(100, llm.intake.vocabulary), k=length) for _ in range(count)]


def throughput(llm, port, args):
    sides = [lambda: over_http(port, fresh(llm, CLIENTS, PROMPT_TOKENS), NEW_TOKENS)]
    if args.peer:
        from llama_peer import LlamaPeer

        peer = LlamaPeer(args.model, llm.model.runner.settings.threads)
        sides.append(lambda: peer.batched(fresh(llm, CLIENTS, PROMPT_TOKENS), NEW_TOKENS))
    ours, *theirs = (CLIENTS * (PROMPT_TOKENS + NEW_TOKENS) / seconds for seconds in in_turns(args.rounds, *sides))
    against = f"; llama.cpp {theirs[0]:.0f} ({ours / theirs[0]:.2f}x)" if theirs else ""
    print(f"{CLIENTS} HTTP clients, {PROMPT_TOKENS} in and {NEW_TOKENS} out: {ours:.0f} tokens/s in all{against}")


def streaming(llm, port, args):
    def compare(clients, new_tokens):
        python, http = in_turns(
            args.rounds,
            lambda: timed(llm.generate, fresh(llm, clients, PROMPT_TOKENS), max_tokens=new_tokens, **SAMPLING),
            lambda: over_http(port, fresh(llm, clients, PROMPT_TOKENS), new_tokens),
        )
        print(
            f"streaming to {clients}: {http * 1e3:.0f} ms, Python API {python * 1e3:.0f} ms ({http / python - 1:+.1%})"
        )

    compare(1, 4 * NEW_TOKENS)
    compare(CLIENTS, NEW_TOKENS)


def prefix(llm, port, args):
    shared = []

    def first_token(new_prefix):
        shared[:] = fresh(llm, 1, PREFIX_TOKENS)[0] if new_prefix else shared
        return over_http(port, [shared + fresh(llm, 1, 16)[0]], 1)

    cold, warm = in_turns(args.rounds, lambda: first_token(True), lambda: first_token(False))
    print(f"first token, long prefix: {cold * 1e3:.0f} ms, cached {warm * 1e3:.1f} ms ({cold / warm:.0f}x)")


def speculation(plain, port, args):
    def compare(name, temperature):
        fields = {"messages": [{"role": "user", "content": QUESTIONS[name]}], "temperature": temperature}
        fields |= {"max_tokens": 200, "seed": 0}
        before = guessing.engine.stats.accepted_tokens
        tokens = guessing.chat(**fields)[0].token_ids
        guessed = guessing.engine.stats.accepted_tokens - before
        off, on = in_turns(args.rounds, lambda: timed(plain.chat, **fields), lambda: timed(guessing.chat, **fields))
        same = "the same tokens" if tokens == plain.chat(**fields)[0].token_ids else "DIFFERENT TOKENS"
        print(
            f"speculation, {name}, temperature {temperature}: {off / on:.2f}x, {guessed}/{len(tokens)} guessed, {same}"
        )

    with LLM(args.model, threads=args.threads) as guessing:
        for name in QUESTIONS:
            compare(name, 0)
        compare("story", 1)


def main():
    parts = {part.__name__: part for part in (throughput, streaming, prefix, speculation)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--no-peer", dest="peer", action="store_false", help="leave out llama.cpp, which needs a GGUF")
    args = parser.parse_args()
    llm = LLM(args.model, threads=args.threads, speculation=False)
    with llm, server(args.model, llm.model.runner.settings.threads) as port:
        for name in args.only:
            parts[name](llm, port, args)


if __name__ == "__main__":
    main()
