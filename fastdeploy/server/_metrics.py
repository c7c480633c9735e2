"""What /metrics reports, in Prometheus's format."""

from __future__ import annotations

from collections.abc import Iterator, Sized

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ..engine import Engine, StreamOutput

_SECONDS = [digit * 10**power / 1000 for power in range(5) for digit in (1, 2.5, 5)]


class Metrics(Collector):
    def __init__(self, engine: Engine, jobs: Sized) -> None:
        self._engine, self._jobs = engine, jobs
        self.registry = registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, labels, "fastdeploy", registry=registry)

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(name, meaning, (), "fastdeploy", registry=registry, buckets=_SECONDS)

        self.responses = counter("responses", "Requests for text, by how they ended", "status")
        self._read = counter("prompt_tokens", "Tokens of the prompts that were answered")
        self._cached = counter("cached_prompt_tokens", "Those of them that the cache held")
        self._written = counter("generation_tokens", "New tokens")
        self.first_token = histogram("time_to_first_token_seconds", "From a request's arrival")
        self.between_tokens = histogram("inter_token_latency_seconds", "Within one choice")

    def count_tokens(self, item: StreamOutput) -> None:
        self._written.inc(len(item.token_ids))
        if item.result and item.finish_reason != "abort":
            self._read.inc(len(item.result.prompt_token_ids))
            self._cached.inc(item.result.num_cached_tokens)

    def collect(self) -> Iterator[Metric]:
        stats = self._engine.stats()
        for name, meaning, value in [
            ("requests_open", "Requests that hold a place in the queue", len(self._jobs)),
            ("requests_running", "Prompts that take part in steps", stats.running),
            ("requests_waiting", "Prompts that wait for their turn", stats.waiting),
            ("cache_blocks_used", "Blocks that running prompts hold", stats.used_blocks),
            ("cache_blocks", "Blocks that the cache has", stats.total_blocks),
        ]:
            yield GaugeMetricFamily(f"fastdeploy_{name}", meaning, value)
        yield CounterMetricFamily("fastdeploy_steps", "Runs of the model", stats.steps)
