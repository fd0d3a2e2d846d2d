"""The Prometheus metrics behind `/metrics`, which docs/serving.md lists."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from forerun.engine.engine import Engine
from forerun.engine.request import Request
from forerun.engine.results import Chunk
from forerun.kv.pages import PagePool

_Pools = Callable[[], Mapping[str, PagePool]]
# The histograms' upper bounds, in seconds.
_BUCKETS = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100, 200, 500)


class Metrics:
    """One engine's Prometheus registry."""

    def __init__(self, engine: Engine, pools: _Pools) -> None:
        self.registry = CollectorRegistry()
        self.registry.register(_EngineCollector(engine, pools))
        ProcessCollector(registry=self.registry)
        common: dict[str, Any] = {"namespace": "forerun", "registry": self.registry}
        self._ended = Counter("requests", "Answers that have ended.", ["outcome"], **common)
        self._prompt_tokens = Counter("prompt_tokens", "Tokens of prompts.", **common)
        self._cached_tokens = Counter(
            "cached_prompt_tokens", "Prompt tokens that were found in the prefix cache.", **common
        )
        self._generated_tokens = Counter("generation_tokens", "Tokens of answers.", **common)
        common["buckets"] = _BUCKETS
        self._first_token_time = Histogram(
            "time_to_first_token_seconds", "Queueing included.", **common
        )
        self._token_time = Histogram("time_per_output_token_seconds", "An answer's mean.", **common)
        self._duration = Histogram("request_duration_seconds", "Arrival to last token.", **common)
        self._unfinished: set[Request] = set()

    def record(self, request: Request, chunk: Chunk, first: bool) -> None:
        """Records one generated token. `first` marks the request's first token."""
        stats = request.stats
        self._generated_tokens.inc()
        if first:
            self._prompt_tokens.inc(stats.prompt_tokens)
            self._cached_tokens.inc(stats.cached_tokens)
            self._first_token_time.observe(stats.prefill_seconds)
        if chunk.completion:
            self.finish(request, chunk.completion.finish_reason)

    def finish(self, request: Request, reason: str) -> None:
        if request in self._unfinished:
            stats = request.stats
            self._unfinished.remove(request)
            self._ended.labels(reason).inc()
            self._duration.observe(stats.prefill_seconds + stats.decode_seconds)
            if stats.tokens_per_second:
                self._token_time.observe(1 / stats.tokens_per_second)

    @contextlib.contextmanager
    def tracking(self, requests: list[Request]) -> Iterator[None]:
        """Counts any request that is unfinished on exit as "error" or "cancelled"."""
        self._unfinished.update(requests)
        try:
            yield
        finally:
            for request in self._unfinished.intersection(requests):
                self._unfinished.remove(request)
                self._ended.labels("error" if request.failed else "cancelled").inc()


def labelled(label: str, sources: Iterable[tuple[str, Iterable[Metric]]]) -> list[Metric]:
    """Merges several engines' metrics, each with its own value of `label`."""
    merged: dict[str, Metric] = {}
    for source, families in sources:
        for metric in families:
            empty = Metric(metric.name, metric.documentation, metric.type)
            family = merged.setdefault(metric.name, empty)
            for sample in metric.samples:
                family.add_sample(sample.name, {**sample.labels, label: source}, sample.value)
    return list(merged.values())


def learning_metrics(status: Mapping[str, Any]) -> list[Metric]:
    """The metrics of `--learn`, from its status."""
    gauge, counter, prefix = GaugeMetricFamily, CounterMetricFamily, "forerun_learning"
    return [
        gauge(
            f"{prefix}_speedup",
            "Over the original drafter, on held-out answers.",
            status["speedup"],
        ),
        gauge(f"{prefix}_new_tokens", "Kept, and not yet trained on.", status["new_tokens"]),
        gauge(f"{prefix}_training", "1 while a run computes.", status["state"] == "training"),
        counter(f"{prefix}_runs", "Training runs that have raced.", status["runs"]),
        counter(f"{prefix}_swaps", "Runs whose drafter took over.", status["swaps"]),
    ]


class _EngineCollector(Collector):
    """Collects the engine's own counters, copying them since the engine keeps running."""

    def __init__(self, engine: Engine, pools: _Pools) -> None:
        self._engine, self._pools = engine, pools

    def collect(self) -> Iterable[Metric]:
        state, counts = self._engine.state(), self._engine.counts
        for name, help_text, value in (
            ("requests_running", "Answers in the batch.", state.running),
            ("requests_waiting", "Answers in the queue.", state.waiting),
            ("draft_length", "Guesses for each answer, now.", state.draft_length),
        ):
            yield GaugeMetricFamily(f"forerun_{name}", help_text, value)
        yield CounterMetricFamily(
            "forerun_preemptions", "Answers put aside for want of KV.", state.preemptions
        )
        yield CounterMetricFamily(
            "forerun_drafts", "Rounds of one answer with a guess.", counts.drafts
        )
        for name, label, counter in (
            ("drafted_tokens", "drafter", counts.drafted_by),
            ("accepted_tokens", "drafter", counts.accepted_by),
            ("drafted_by_position", "position", counts.drafted_at),
            ("accepted_by_position", "position", counts.accepted_at),
        ):
            family = CounterMetricFamily(f"forerun_{name}", f"Guesses, by {label}.", labels=[label])
            for key, count in list(counter.items()):
                family.add_metric([str(key)], count)
            yield family
        yield from self._kv_gauges()
        yield from self._acceptance_gauges()

    def _acceptance_gauges(self) -> Iterable[Metric]:
        drafters = self._engine.speculator.monitors()
        for name, help_text, field in (
            ("acceptance_ratio", "Right first guesses, lately.", "recent"),
            ("trained_acceptance_ratio", "A drafter's acceptance when it was trained.", "trained"),
            ("degraded", "1 while acceptance is well below that at training.", "degraded"),
        ):
            family = GaugeMetricFamily(f"forerun_drafter_{name}", help_text, labels=["drafter"])
            for drafter, monitor in drafters.items():
                if (value := getattr(monitor, field)) is not None:
                    family.add_metric([drafter], float(value))
            yield family

    def _kv_gauges(self) -> Iterable[Metric]:
        pages = GaugeMetricFamily("forerun_kv_pages", "Pages of KV.", labels=["model", "state"])
        usage = GaugeMetricFamily("forerun_kv_usage_ratio", "Share in use.", labels=["model"])
        for model, pool in self._pools().items():
            free, idle = pool.free, pool.idle
            pages.add_metric([model, "used"], pool.total - free)
            pages.add_metric([model, "cached"], idle)
            pages.add_metric([model, "free"], free - idle)
            usage.add_metric([model], 1 - free / pool.total)
        return pages, usage
