"""What each request leaves behind, whichever API brought it: its metrics, one log line and a trace."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from lockstep.router.errors import RequestError, TemplateError
from lockstep.router.observability.metrics import Failure, Metrics, Summary
from lockstep.router.observability.tokens import Running

log = logging.getLogger(__name__)

_FAILURES: dict[int, Failure] = {424: "generation", 429: "overloaded", 500: "incomplete", 503: "overloaded"}
_MAX_REQUEST_ID_CHARS = 200


@dataclass(slots=True)
class Origin:
    """Where a call came in, and the ids that its client sent to find it by."""

    route: str
    generates: bool  # only those calls count as requests in the metrics
    request_id: str | None = None
    traceparent: str | None = None
    tracestate: str | None = None
    statuses: Mapping[int, int] = field(default_factory=dict)  # those that its API has in place of TGI's
    arrived_ns: int = field(default_factory=time.time_ns)

    @classmethod
    def of(cls, route: str, generates: bool, headers: Mapping[str, str]) -> Self:
        """From HTTP's headers or gRPC's metadata."""
        request_id = headers.get("x-request-id", "").encode("ascii", "backslashreplace")[:_MAX_REQUEST_ID_CHARS]
        return cls(route, generates, request_id.decode() or None, headers.get("traceparent"), headers.get("tracestate"))


Tracer = Callable[[Origin, Sequence[Summary], Mapping[str, object]], str]  # gives the trace's id


class Reporter:
    """An error's message can quote the request, so only its kind is recorded."""

    def __init__(self, metrics: Metrics, trace: Tracer | None = None) -> None:
        self._metrics = metrics
        self._trace = trace

    def arrived(self, origin: Origin) -> None:
        if origin.generates:
            self._metrics.request_received()

    def started(self, generation: Running) -> None:
        self._metrics.tokens.follow(generation)

    def stopped(self, generation: Running) -> None:
        self._metrics.tokens.settle(generation)

    def left_early(self, origin: Origin, reply_id: str, error: RequestError | None) -> None:
        """For a call that never came to admission: it generates nothing, was refused before, or lost its client."""
        if origin.generates:
            self._metrics.request_failed(_failure(error))
        if error:
            status = origin.statuses.get(error.status, error.status)
            fields = _line(origin, reply_id, {"status": status, "err": error.error_type})
            # A probe gets a 503 every few seconds for as long as the server drains.
            log.log(logging.DEBUG if error.status == 503 else logging.INFO, "Refused", extra={"fields": fields})

    def ended(
        self,
        origin: Origin,
        reply_id: str,
        error: RequestError | None,
        summaries: Sequence[Summary],
        totals: Mapping[str, object],
    ) -> None:
        """`summaries` has one for each sequence, and `totals` what the reply says of them all."""
        succeeded = not error and summaries and all(summary.finish_reason for summary in summaries)
        failure = None if succeeded else _failure(error)
        for summary in summaries:
            (self._metrics.pooling_ended if summary.input_tokens else self._metrics.generation_ended)(summary)
        if slowest := max(summaries, key=lambda summary: summary.total_s, default=None):
            totals = {
                **totals,
                "finish_reason": slowest.finish_reason,
                "replica": slowest.replica,
                "total_ms": round(1000 * slowest.total_s, 1),
                "queue_ms": round(1000 * slowest.queue_s, 1),
                "first_token_ms": slowest.first_token_s and round(1000 * slowest.first_token_s, 1),
            }
        if failure:
            self._metrics.request_failed(failure)
        elif slowest:
            self._metrics.request_succeeded(slowest)
        fields = _line(origin, reply_id, {**totals, "err": failure})
        if self._trace:
            fields["trace_id"] = self._trace(origin, summaries, fields)
        level = logging.WARNING if failure in ("generation", "incomplete") else logging.INFO
        log.log(level, "Failure" if failure else "Success", extra={"fields": fields})


def _line(origin: Origin, reply_id: str, fields: Mapping[str, object]) -> dict[str, object]:
    fields = {"route": origin.route, "id": reply_id, "request_id": origin.request_id, **fields}
    return {name: value for name, value in fields.items() if value is not None}


def _failure(error: RequestError | None) -> Failure:
    if error is None:
        return "dropped"
    return "template" if isinstance(error, TemplateError) else _FAILURES.get(error.status, "validation")
