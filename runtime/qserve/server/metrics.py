"""Prometheus series, under vLLM's names so that its dashboards work."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterable, Iterator

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from ..engine.engine import Engine
from ..engine.sequence import Sequence

_SECONDS = (*(float(f"{lead}e{power}") for power in range(-3, 3) for lead in (1, 2.5, 5)), math.inf)
_TOKENS = (*(lead * 10**power for power in range(6) for lead in (1, 2, 5)), math.inf)
_HISTOGRAMS = {
    "e2e_request_latency_seconds": "From arrival to the end.",
    "time_to_first_token_seconds": "From arrival to the first token.",
    "request_queue_time_seconds": "From arrival to the first step.",
    "request_prefill_time_seconds": "From the first step to the first token.",
    "request_decode_time_seconds": "From the first token to the end.",
    "request_time_per_output_token_seconds": "A sequence's mean time for each token after its first.",
    "inter_token_latency_seconds": "The length of the step that made each token after a sequence's first.",
    "request_prompt_tokens": "Tokens in the prompt.",
    "request_generation_tokens": "Tokens generated.",
}


class _Histogram:
    """Cheaper than the library's, and able to count all of a step's tokens at once."""

    def __init__(self, bounds: tuple[float, ...]) -> None:
        self.bounds, self.counts, self.total = bounds, [0] * len(bounds), 0.0

    def observe(self, value: float, times: int = 1) -> None:
        self.counts[bisect.bisect_left(self.bounds, value)] += times
        self.total += value * times


class Metrics(Collector):
    def __init__(self, engine: Engine, model_name: str) -> None:
        self._engine = engine
        self._labels = {"engine": "0", "model_name": model_name}
        self._ends = dict.fromkeys(("stop", "length", "abort", "error"), 0)
        self._histograms = {name: _Histogram(_SECONDS if name.endswith("seconds") else _TOKENS) for name in _HISTOGRAMS}
        self.record_step = self._histograms["inter_token_latency_seconds"].observe
        self._registry = prometheus.CollectorRegistry()
        self._registry.register(self)
        prometheus.ProcessCollector(registry=self._registry)

    def exposition(self) -> bytes:
        return prometheus.generate_latest(self._registry)

    def record(self, sequences: Iterable[Sequence]) -> None:
        """Count the sequences of a request that has ended."""
        for sequence in sequences:
            reason, generated = sequence.finish_reason or "abort", len(sequence.pieces)
            self._ends[reason] += 1
            if reason not in ("stop", "length") or not generated:
                continue
            decoding = sequence.finished - sequence.first_token
            values = {
                "e2e_request_latency_seconds": sequence.finished - sequence.arrived,
                "time_to_first_token_seconds": sequence.first_token - sequence.arrived,
                "request_queue_time_seconds": sequence.started - sequence.arrived,
                "request_prefill_time_seconds": sequence.first_token - sequence.started,
                "request_decode_time_seconds": decoding,
                "request_prompt_tokens": sequence.prompt_length,
                "request_generation_tokens": generated,
            }
            if generated > 1:
                values["request_time_per_output_token_seconds"] = decoding / (generated - 1)
            for name, value in values.items():
                self._histograms[name].observe(value)

    def collect(self) -> Iterator[Metric]:
        stats, scheduler = self._engine.stats, self._engine.scheduler
        names, values = list(self._labels), list(self._labels.values())
        usage = 1 - scheduler.pool.free / scheduler.pool.count
        gauge, counter = GaugeMetricFamily, CounterMetricFamily
        for kind, name, meaning, value in (
            (gauge, "num_requests_running", "Sequences in the batch.", len(scheduler.running)),
            (gauge, "num_requests_waiting", "Sequences in the queue.", self._engine.queued),
            (gauge, "kv_cache_usage_perc", "The share of KV pages that sequences hold, from 0 to 1.", usage),
            (counter, "prompt_tokens", "Prompt tokens.", stats.prompt_tokens),
            (counter, "generation_tokens", "Generated tokens.", stats.generated_tokens),
            (counter, "num_preemptions", "Times that a sequence gave up its pages.", stats.preemptions),
            (counter, "prefix_cache_queries", "Prompt tokens that could have been cached.", stats.prompt_tokens),
            (counter, "prefix_cache_hits", "Prompt tokens found in the prefix cache.", stats.cached_tokens),
            (counter, "spec_decode_num_draft_tokens", "Guessed tokens.", stats.drafted_tokens),
            (counter, "spec_decode_num_accepted_tokens", "Guessed tokens that were right.", stats.accepted_tokens),
        ):
            series = kind(f"vllm:{name}", meaning, labels=names)
            series.add_metric(values, value)
            yield series
        ends = CounterMetricFamily("vllm:request_success", "Sequences that ended.", labels=[*names, "finished_reason"])
        for reason, count in self._ends.items():
            ends.add_metric([*values, reason], count)
        yield ends
        for name, histogram in self._histograms.items():
            bounds = ("+Inf" if bound == math.inf else str(float(bound)) for bound in histogram.bounds)
            family = HistogramMetricFamily(f"vllm:{name}", _HISTOGRAMS[name], labels=names)
            family.add_metric(values, list(zip(bounds, itertools.accumulate(histogram.counts))), histogram.total)
            yield family
