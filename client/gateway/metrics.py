"""Prometheus metrics: the gateway's own counts, and the daemon's status at each scrape."""

from collections.abc import Iterator
from functools import partial

import msgspec
from prometheus_client import Counter, Histogram, Metric, disable_created_metrics, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from pyrite.shared.events import Done
from pyrite.shared.protocol.status import Status

BUCKETS = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)


class Metrics:
    _status: Status  # of the scrape that is being rendered

    def __init__(self) -> None:
        disable_created_metrics()
        counter = partial(Counter, registry=None)  # `collect` stands in for a registry
        self._requests = counter("pyrite_http_requests", "Generations", ["route", "outcome"])
        self._tokens = counter("pyrite_http_tokens", "Tokens of finished generations", ["kind"])
        name, meaning = "pyrite_http_first_token_seconds", "Time in the queue and in prefill"
        self._first_token = Histogram(name, meaning, buckets=BUCKETS, registry=None)

    def count(self, route: str, outcome: str) -> None:
        self._requests.labels(route, outcome).inc()

    def observe(self, done: Done, seconds: float) -> None:
        self._tokens.labels("prompt").inc(done.prompt_tokens)
        self._tokens.labels("cached").inc(done.cached_tokens)
        self._tokens.labels("completion").inc(done.completion_tokens)
        self._first_token.observe(max(0.0, seconds - done.decode_seconds))

    def render(self, status: Status) -> bytes:
        self._status = status
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        status = self._status
        pool, workers = status.pool, status.workers
        gauges = [
            ("ready", "1 if a request would be served", status.state == "ready"),
            ("uptime_seconds", "Since the daemon started", status.uptime_seconds),
            ("workers_ready", "Workers that take requests", sum(w.ready for w in workers)),
            ("requests_in_flight", "From all clients, queued or running", len(status.requests)),
            ("pool_slots", "Slots in the pool", pool.slots),
            ("pool_resident_slots", "Slots that hold a block", pool.resident),
            ("pool_pinned_slots", "Slots in use now", pool.pinned),
        ]
        for name, meaning, value in gauges:
            yield GaugeMetricFamily(f"pyrite_{name}", meaning, value)
        counters = [
            ("pool_hits", "Wanted blocks that cost no read", pool.hits),
            ("pool_misses", "Wanted blocks that had to be read", pool.misses),
            ("pool_read_bytes", "Read from the model's files", pool.bytes_read),
            ("pool_wasted_bytes", "Read on a guess that proved wrong", pool.wasted_bytes),
        ]
        for name, meaning, value in counters:
            yield CounterMetricFamily(f"pyrite_{name}", meaning, value)
        memory = GaugeMetricFamily("pyrite_memory_bytes", "The budget, by use", labels=["use"])
        for use, size in msgspec.structs.asdict(status.budget).items():
            memory.add_metric([use], size)
        yield memory
        for own in (self._requests, self._tokens, self._first_token):
            yield from own.collect()
