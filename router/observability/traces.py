"""OpenTelemetry traces over OTLP/gRPC. Imported only when --otlp-endpoint is given.

A request's spans are written when it ends, from the times that it kept, so tracing adds nothing to a token's path.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from lockstep.proto.settings import RouterSettings
from lockstep.router.observability.metrics import Summary
from lockstep.router.observability.reporter import Origin

_EXPORT_TIMEOUT_S = 2  # a collector that is down delays the exit by up to twice this
_EXPORT_EVERY_MS = 1000


class Traces:
    def __init__(self, endpoint: str, settings: RouterSettings) -> None:
        resource = {"service.name": settings.otlp_service_name, "service.instance.id": settings.instance_id}
        self._model_name = settings.model_name
        self._provider = TracerProvider(resource=Resource.create(resource), shutdown_on_exit=False)
        exporter = OTLPSpanExporter(endpoint, insecure=not endpoint.startswith("https://"), timeout=_EXPORT_TIMEOUT_S)
        self._provider.add_span_processor(BatchSpanProcessor(exporter, schedule_delay_millis=_EXPORT_EVERY_MS))
        self._tracer = self._provider.get_tracer("lockstep.router")
        self._propagator = TraceContextTextMapPropagator()

    def record(self, origin: Origin, summaries: Sequence[Summary], fields: Mapping[str, Any]) -> str:
        """Returns the trace's id, for the log line."""
        carrier = {"traceparent": origin.traceparent, "tracestate": origin.tracestate}
        parent = self._propagator.extract({name: value for name, value in carrier.items() if value})
        # A seed may not fit OTLP's signed integers.
        attributes = {f"lockstep.{name}": str(value) if name == "seed" else value for name, value in fields.items()}
        attributes["gen_ai.request.model"] = self._model_name
        if summaries:
            attributes["gen_ai.usage.input_tokens"] = fields["prompt_tokens"]
            attributes["gen_ai.usage.output_tokens"] = fields.get("generated_tokens", 0)
        span = self._tracer.start_span(
            origin.route, parent, trace.SpanKind.SERVER, attributes, start_time=origin.arrived_ns
        )
        if "err" in fields:
            span.set_status(trace.StatusCode.ERROR, fields["err"])
        inside = trace.set_span_in_context(span)
        for summary in summaries:
            start_ns = origin.arrived_ns
            for name, seconds in _phases(summary):
                end_ns = start_ns + round(seconds * 1e9)
                self._tracer.start_span(name, inside, start_time=start_ns).end(end_ns)
                start_ns = end_ns
        span.end()
        return trace.format_trace_id(span.get_span_context().trace_id)

    def close(self) -> None:
        self._provider.shutdown()


def _phases(summary: Summary) -> list[tuple[str, float]]:
    phases = [("validate", summary.validation_s), ("queue", summary.queue_s)]
    if summary.input_tokens:
        return [*phases, ("pool", summary.inference_s)]
    if summary.first_token_s is None:
        return phases
    prefill_s = max(summary.first_token_s - summary.validation_s - summary.queue_s, 0.0)
    return [*phases, ("prefill", prefill_s), ("decode", max(summary.inference_s - prefill_s, 0.0))]
