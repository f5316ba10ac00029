"""The report of `qserve bench` on one model, or on a server."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from qserve_core import QServeError

from ..hub import fetch
from ..llm import LLM
from .accuracy import WINDOW, divergence
from .endpoint import Endpoint, Load
from .figures import Figure, Row, percentiles
from .peers import PeerProcess, running_peers
from .speed import OURS, Comparison, Work, compare, random_prompts
from .startup import first_token_seconds, peak_anonymous_bytes
from .subjects import Ours

DECODE_PROMPT = 16  # tokens before those that are timed
LAUNCH_PROMPT = 64  # bytes
KL_WINDOWS = 8
COMMON_IDS = 256  # every vocabulary has these


@dataclass(frozen=True)
class Plan:
    prompt_tokens: int
    new_tokens: int
    batch: int
    rounds: int
    startup: bool = False
    peers: Mapping[str, str] | None = None  # if they are wanted: the Python of each that has its own
    reference: LLM | None = None
    text: str = ""


@dataclass
class Survey:
    model: str
    summary: Row = field(default_factory=dict)
    speeds: list[Row] = field(default_factory=list)
    peers: list[Row] = field(default_factory=list)
    host: Row = field(default_factory=dict)


def survey_model(name: str, model: str | Path, options: Mapping[str, Any], plan: Plan) -> Survey:
    survey = Survey(name)
    path, options = fetch(model, options.get("revision")), {**options, "revision": None}  # a download is not timed
    launches = _launches(path, options) if plan.startup else {}
    with Ours(path, **options) as ours, contextlib.ExitStack() as stack:
        llm, context = ours.llm, max(plan.prompt_tokens + 1, DECODE_PROMPT + plan.new_tokens + plan.batch + 1)
        if context > llm.context:
            raise QServeError(f"{name} has a context of {llm.context}; lower --prompt-tokens or --new-tokens")
        peers: dict[str, PeerProcess] = {}
        if plan.peers is not None:
            peers, reasons = stack.enter_context(running_peers(ours, plan.batch, max(context, WINDOW), plan.peers))
            survey.peers = [{"peer": peer, "skipped": reason} for peer, reason in reasons.items()]
        survey.summary = {
            "format": llm.source.detection.plugin.name, "backend": llm.model.runner.name,
            "size, MB": ours.file_bytes / 1e6, "load, s": ours.load_seconds,
        }  # fmt: skip
        batches = dict.fromkeys((1, plan.batch if llm.model.paged else 1))
        works = [Work(1, plan.prompt_tokens), *(Work(batch, DECODE_PROMPT, plan.new_tokens) for batch in batches)]
        results = [compare(ours, peers, work, plan.rounds) for work in works]
        survey.speeds = [result.row(*peers) | _latencies(result) for result in results]
        survey.host = ours.limits.hardware | {"GB/s": Figure.of([result.bandwidth / 1e9 for result in results])}
        survey.summary |= launches | _divergence(llm, plan)
        for peer in peers.values():
            survey.peers.append({"peer": peer.name, "version": peer.version} | _divergence(llm, plan, peer))
    return survey


def _launches(path: Path, options: Mapping[str, Any]) -> Row:
    """The first one also compiles the kernels, for the others and for the load that follows."""
    peak = sum(peak_anonymous_bytes(path, options, LAUNCH_PROMPT))
    return {
        "first token, s": first_token_seconds(path, options),
        "first token, cold, s": first_token_seconds(path, options, cold=True),
        "peak memory, MB": peak / 1e6,
    }


def _latencies(result: Comparison) -> Row:
    """Of the first token for prefill, and of each later one for decode."""
    timings = result.timings[OURS]
    return percentiles("latency", [each for timing in timings for each in timing.steps or [timing.prefill]])


def _divergence(llm: LLM, plan: Plan, peer: PeerProcess | None = None) -> Row:
    if not plan.reference:
        return {}
    estimate = divergence(llm, plan.reference, plan.text, KL_WINDOWS, peer)
    return {"KL divergence": estimate.value, "its standard error": estimate.error}


def survey_server(endpoint: Endpoint, plan: Plan) -> Survey:
    """From outside, prefill cannot be told from decode under load, so the last row holds both."""

    def loads(clients: int, prompt: int, new: int) -> list[Load]:
        return [endpoint.load(random_prompts(COMMON_IDS, clients, prompt), new) for _ in range(plan.rounds)]

    def row(work: object, results: list[Load], rates: list[float]) -> Row:
        answers = [answer for load in results for answer in load.answers]
        first = percentiles("first token", (answer.arrivals[0] for answer in answers))
        later = percentiles("later tokens", (gap for answer in answers for gap in answer.gaps))
        return {"work": str(work), "tok/s": Figure.of(rates) if rates else None} | first | later

    endpoint.load(random_prompts(COMMON_IDS, 1, DECODE_PROMPT), 2)
    prefills, decodes = loads(1, plan.prompt_tokens, 1), loads(1, DECODE_PROMPT, plan.new_tokens + 1)
    busy = loads(plan.batch, plan.prompt_tokens, plan.new_tokens)
    streams = [answer for load in decodes for answer in load.answers if sum(answer.gaps)]
    speeds = [
        row(Work(1, plan.prompt_tokens), prefills, [plan.prompt_tokens / load.seconds for load in prefills]),
        row("decode", decodes, [(answer.tokens - 1) / sum(answer.gaps) for answer in streams]),
        row(
            f"{plan.batch} clients, new tokens",
            busy,
            [sum(a.tokens for a in load.answers) / load.seconds for load in busy],
        ),
    ]
    return Survey(endpoint.model, speeds=speeds, host={"server": endpoint.url})
