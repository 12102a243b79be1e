"""Prometheus metrics: TGI's names, labels and buckets under `tgi_`, and our own under `lockstep_`.

Nothing here is called for each token: the engine reports steps, the reporter requests, and gauges are read at a scrape.
"""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from lockstep.proto.runtime import logs
from lockstep.router.observability.load import GatewayGauges, Load, ReplicaStats
from lockstep.router.observability.tokens import TokenCounters

Method = Literal["prefill", "decode"]
Failure = Literal["validation", "overloaded", "template", "incomplete", "generation", "dropped"]

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_METHODS = get_args(Method)
_SECONDS = [0.0001 * 1.5**power for power in range(1, 36)]
_TGI_COUNTER_SUFFIX = re.compile(rb"^((?:# HELP |# TYPE )?tgi_\w+)_total\b", re.MULTILINE)


@dataclass(frozen=True, kw_only=True, slots=True)
class Summary:
    """How one generation went. Its three durations follow one another."""

    prompt_tokens: int
    max_new_tokens: int
    generated_tokens: int
    cached_tokens: int
    replica: int | None
    validation_s: float
    queue_s: float
    inference_s: float
    first_token_s: float | None  # from the request's arrival
    finish_reason: str | None  # None: it failed, or its client left
    input_tokens: Sequence[int] = ()  # of each input, if this is a whole request that embeds, reranks or classifies

    def input_counts(self) -> dict[str, int]:
        return {
            "inputs": len(self.input_tokens),
            "prompt_tokens": self.prompt_tokens,
            "cached_tokens": self.cached_tokens,
        }

    @property
    def total_s(self) -> float:
        return self.validation_s + self.queue_s + self.inference_s


class Metrics:
    def __init__(self) -> None:
        prometheus.disable_created_metrics()
        self._registry = prometheus.CollectorRegistry()
        self._served = prometheus.Info("lockstep_model", "What is served", registry=self._registry)
        prometheus.ProcessCollector(registry=self._registry)
        self._held: Callable[[], int] = int
        self._stats: Callable[[], Sequence[ReplicaStats]] = tuple
        self._for_gateways = prometheus.CollectorRegistry()
        self.tokens = TokenCounters()
        self._registry.register(self.tokens)
        self._declare_requests()
        self._declare_steps()
        self._drafted = self._counter("lockstep_draft_tokens", "Draft tokens that were checked")
        self._accepted = self._counter("lockstep_accepted_draft_tokens", "Draft tokens that equalled the sample")
        self._accepted_from = self._counter("lockstep_draft_source_tokens", "Accepted draft tokens", "source")
        self._preemptions = self._counter("lockstep_preemptions", "Sequences that gave up their KV blocks")
        self._encoded = self._counter("lockstep_encoded_image_units", "Tiles or whole images that the tower encoded")
        self._resumed = self._counter("lockstep_resumed_requests", "Requests that outlived their replica")
        self._losses = self._counter("lockstep_replica_losses", "Times a replica died or stuck", "replica")
        self._responses = self._counter("lockstep_http_responses", "HTTP responses", "route", "status")
        self._dropped = self._counter("lockstep_http_dropped_connections", "Connections closed at a limit", "reason")

    def start(self, max_input_tokens: int, max_total_tokens: int, stats: Callable[[], Sequence[ReplicaStats]]) -> None:
        """Once the limits are known, before any request: they set the buckets of the length histograms."""
        inputs, totals = (
            [limit * step / 100 for step in range(1, 101)] for limit in (max_input_tokens, max_total_tokens)
        )
        self._input_length = self._histogram("tgi_request_input_length", "Prompt tokens", inputs)
        self._generated = self._histogram("tgi_request_generated_tokens", "Generated tokens", totals)
        self._max_new_tokens = self._histogram("tgi_request_max_new_tokens", "New tokens allowed", totals)
        self._stats = stats
        self._registry.register(_Gauges(self.load))
        for replica in range(len(stats())):
            self._losses.labels(replica)

    def describe(self, **labels: str) -> None:
        self._served.info(labels)

    def advertise(self, model_name: str, adapters: Collection[str], adapter_slots: int) -> None:
        """`adapters` is read anew at each scrape."""
        self._for_gateways.register(GatewayGauges(self.load, model_name, adapters, adapter_slots))

    def watch_budget(self, held_bytes: Callable[[], int]) -> None:
        gauge = prometheus.Gauge(
            "lockstep_held_bytes", "Bytes that requests hold in the router", registry=self._registry
        )
        gauge.set_function(held_bytes)

    def watch_pause(self, paused: Callable[[], bool], held_sequences: Callable[[], int]) -> None:
        gauge = prometheus.Gauge("lockstep_paused", "1 from POST /pause until POST /resume", registry=self._registry)
        gauge.set_function(paused)
        self._held = held_sequences

    def watch_recording(self, counts: Callable[[], Mapping[str, int]]) -> None:
        self._registry.register(_Recorded(counts))

    def load(self) -> Load:
        return Load(self._stats(), self._held())

    def render_load(self) -> bytes:
        """A gateway asks many times a second, and the histograms would take much of the event loop's time."""
        return prometheus.generate_latest(self._for_gateways)

    def render(self) -> bytes:
        # The library insists on `_total`, which TGI's counters, and so its users' queries, lack.
        return _TGI_COUNTER_SUFFIX.sub(rb"\1", prometheus.generate_latest(self._registry)) + self.render_load()

    # The engine's events.

    def step_finished(self, method: Method, sequences: int, total_s: float, forward_s: float, commit_s: float) -> None:
        """`total_s` is from sending to the reply, `forward_s` the shard's own time, `commit_s` handing out tokens."""
        count, success, total, forward, commit = self._steps[method]
        count.inc()
        success.inc()
        total.observe(total_s)
        forward.observe(forward_s)
        commit.observe(commit_s)
        if method == "prefill":
            self._next_size.observe(sequences)

    def step_planned(self, method: Method, plan_s: float, joined_running: bool = False) -> None:
        """`joined_running`: prompt tokens ride with running sequences, which TGI calls concatenating."""
        self._planning[method].observe(plan_s)
        if joined_running:
            self._concats.inc()
            self._concat_duration.observe(plan_s)

    def step_failed(self, method: Method) -> None:
        self._steps[method][0].inc()
        self._step_failures.labels(method).inc()

    def drafts_checked(self, sources: list[str], accepted: int) -> None:
        """For one sequence in one step, with the source of each draft."""
        self._drafted.inc(len(sources))
        self._accepted.inc(accepted)
        for source in set(sources):
            self._accepted_from.labels(source).inc(sources[:accepted].count(source))
        self._skipped.observe(accepted)

    def units_encoded(self, units: int) -> None:
        self._encoded.inc(units)

    def preempted(self, sequences: int = 1) -> None:
        self._preemptions.inc(sequences)

    def replica_lost(self, replica: int, resumed_requests: int = 0) -> None:
        self._losses.labels(replica).inc()
        self._resumed.inc(resumed_requests)

    # The reporter's events.

    def request_received(self) -> None:
        self._requests.inc()

    def request_failed(self, failure: Failure) -> None:
        self._failures.labels(failure).inc()

    def request_succeeded(self, slowest: Summary) -> None:
        self._successes.inc()
        self._duration.observe(slowest.total_s)
        self._validation.observe(slowest.validation_s)
        self._queue.observe(slowest.queue_s)
        self._inference.observe(slowest.inference_s)
        if not slowest.input_tokens:
            self._per_token.observe(slowest.inference_s / max(slowest.generated_tokens, 1))

    def generation_ended(self, summary: Summary) -> None:
        self._input_length.observe(summary.prompt_tokens)
        self._max_new_tokens.observe(summary.max_new_tokens)
        if summary.finish_reason is not None:
            self._generated.observe(summary.generated_tokens)
        if summary.first_token_s is not None:
            self._first_token.observe(summary.first_token_s)

    def pooling_ended(self, summary: Summary) -> None:
        for tokens in summary.input_tokens:
            self._input_length.observe(tokens)
        if summary.finish_reason is not None:
            self._pooled.inc(len(summary.input_tokens))
            self.tokens.add(summary.prompt_tokens, summary.cached_tokens)

    # The HTTP server's events.

    def responded(self, route: str, status: int) -> None:
        self._responses.labels(route, status).inc()

    def connection_dropped(self, reason: str) -> None:
        self._dropped.labels(reason).inc()

    def _declare_requests(self) -> None:
        self._requests = self._counter("tgi_request_count", "Generation requests received")
        self._successes = self._counter("tgi_request_success", "Requests that were answered in full")
        self._failures = self._counter("tgi_request_failure", "Requests that were refused, failed or were left", "err")
        for failure in get_args(Failure):
            self._failures.labels(failure)
        self._duration = self._histogram("tgi_request_duration", "Seconds from arrival to the last token")
        self._validation = self._histogram("tgi_request_validation_duration", "Seconds checking and tokenizing")
        self._queue = self._histogram("tgi_request_queue_duration", "Seconds waiting for the first step")
        self._inference = self._histogram("tgi_request_inference_duration", "Seconds from first step to last token")
        self._per_token = self._histogram("tgi_request_mean_time_per_token_duration", "Inference seconds per token")
        self._skipped = self._histogram("tgi_request_skipped_tokens", "Drafts accepted at once", range(5))
        self._first_token = self._histogram("lockstep_time_to_first_token_seconds", "From arrival to the first token")
        self._pooled = self._counter("lockstep_pooled_inputs", "Inputs that were embedded, reranked or classified")

    def _declare_steps(self) -> None:
        count = self._counter("tgi_batch_inference_count", "Steps", "method")
        success = self._counter("tgi_batch_inference_success", "Steps that returned", "method")
        self._step_failures = self._counter("tgi_batch_inference_failure", "Steps lost with a replica", "method")
        total, forward, commit, planning, concat = (
            self._histogram(f"tgi_batch_{part}_duration", f"Seconds {meaning}", labels=["method"])
            for part, meaning in [
                ("inference", "from sending a step to its result"),
                ("forward", "that the shard computed a step"),
                ("decode", "handing out a step's tokens"),
                ("filter", "choosing a step's sequences"),
                ("concat", "planning a step in which prompts join running sequences"),
            ]
        )
        series = count, success, total, forward, commit
        self._steps: dict[Method, list[Any]] = {method: [each.labels(method) for each in series] for method in _METHODS}
        self._planning = {method: planning.labels(method) for method in _METHODS}
        for method in _METHODS:
            self._step_failures.labels(method)
        concats = self._counter("tgi_batch_concat", "Steps in which prompts joined running sequences", "reason")
        self._concats = concats.labels("chunking")
        self._concat_duration = concat.labels("decode")
        self._next_size = self._histogram("tgi_batch_next_size", "Sequences in a prefill step", range(1, 1025))

    def _counter(self, name: str, meaning: str, *labels: str) -> prometheus.Counter:
        return prometheus.Counter(name, meaning, labels, registry=self._registry)

    def _histogram(
        self, name: str, meaning: str, buckets: Iterable[float] = _SECONDS, labels: Sequence[str] = ()
    ) -> prometheus.Histogram:
        return prometheus.Histogram(name, meaning, labels, buckets=list(buckets), registry=self._registry)


class _Recorded(Collector):
    def __init__(self, counts: Callable[[], Mapping[str, int]]) -> None:
        self._counts = counts

    def collect(self) -> Iterator[prometheus.Metric]:
        counter = CounterMetricFamily(
            "lockstep_recorded", "Calls that --record wrote, or lost and why", labels=["outcome"]
        )
        for outcome, count in self._counts().items():
            counter.add_metric([outcome], count)
        yield counter


class _Gauges(Collector):
    _SUMMED = (
        ("tgi_batch_current_size", "Sequences running", "running"),
        ("tgi_batch_current_max_tokens", "Tokens that the running sequences may reach", "running_max_tokens"),
    )
    _BY_REPLICA = (
        ("lockstep_replica_up", "1 while the replica can serve", "alive"),
        ("lockstep_waiting_sequences", "Sequences waiting", "waiting"),
        ("lockstep_running_sequences", "Sequences running", "running"),
        ("lockstep_kv_blocks", "Blocks in the KV pool", "total_blocks"),
        ("lockstep_kv_used_blocks", "Blocks that sequences hold", "used_blocks"),
        ("lockstep_kv_cached_blocks", "Blocks that only the prefix cache holds", "cached_blocks"),
        ("lockstep_image_rows", "Rows in the store of encoded images", "total_image_rows"),
        ("lockstep_image_cached_rows", "Rows of it that are kept for later prompts", "cached_image_rows"),
    )

    def __init__(self, load: Callable[[], Load]) -> None:
        self._load = load

    def collect(self) -> Iterator[prometheus.Metric]:
        yield CounterMetricFamily("lockstep_dropped_log_lines", "Lines that nobody read", logs.dropped_lines())
        load = self._load()
        yield GaugeMetricFamily("lockstep_held_sequences", "Sequences that are on no replica yet", value=load.held)
        yield GaugeMetricFamily("tgi_queue_size", "Sequences waiting", value=load.waiting)
        for name, meaning, field in self._SUMMED:
            yield GaugeMetricFamily(name, meaning, value=load.total(field))
        for name, meaning, field in self._BY_REPLICA:
            gauge = GaugeMetricFamily(name, meaning, labels=["replica"])
            for index, replica in enumerate(load.replicas):
                gauge.add_metric([str(index)], getattr(replica, field))
            yield gauge
