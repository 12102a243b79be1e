"""What each request leaves behind, whichever API brought it: its metrics, one log line and a trace."""

import logging
import time
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING

from lockstep.router.errors import GenerationError, InvalidRequest, Overloaded, TemplateError, ToolError, Unavailable
from lockstep.router.observability.metrics import Failure, Metrics, Summary

if TYPE_CHECKING:
    from lockstep.router.observability.traces import Traces

log = logging.getLogger(__name__)

_FAILURES: tuple[tuple[type[Exception], Failure], ...] = (
    (InvalidRequest, "validation"),
    (ToolError, "validation"),
    (TemplateError, "template"),
    (Overloaded, "overloaded"),
    (Unavailable, "overloaded"),
    (GenerationError, "generation"),
)


@dataclass(slots=True)
class Origin:
    route: str
    traceparent: str | None = None
    tracestate: str | None = None
    observed: bool = False  # the call got as far as the observer, which will log it


# Each API sets this in the task that serves a call, so the service need not know who calls it.
origin: ContextVar[Origin | None] = ContextVar("origin", default=None)


class Observer:
    def __init__(self, metrics: Metrics, traces: "Traces | None" = None) -> None:
        self.metrics = metrics
        self.traces = traces

    def begin(self, generations: int = 1) -> "Observation":
        """Once for each call of a client, however many generations it asks for."""
        self.metrics.request_received()
        return Observation(self, generations)


class Observation:
    """Ends with one `refused`, or with one `ended` for each generation."""

    def __init__(self, observer: Observer, generations: int) -> None:
        self._observer = observer
        self._generations = generations
        self._origin = origin.get() or Origin("generate")
        self._origin.observed = True
        self._arrived_ns = time.time_ns()
        self._summaries: list[Summary] = []

    def refused(self, error: BaseException) -> None:
        """`error` may be the CancelledError of a client that left while its request was being checked."""
        self._report(_failure(error) if isinstance(error, Exception) else "dropped", {})

    def ended(self, summary: Summary) -> None:
        self._observer.metrics.generation_ended(summary)
        self._summaries.append(summary)
        if len(self._summaries) < self._generations:
            return
        summaries = self._summaries
        slowest = max(summaries, key=lambda each: each.queue_s + each.inference_s)
        failure = _first_failure(summaries)
        if failure is None:
            self._observer.metrics.request_succeeded(slowest)
        fields: dict[str, object] = {
            "prompt_tokens": sum(each.prompt_tokens for each in summaries),
            "cached_tokens": sum(each.cached_tokens for each in summaries),
            "generated_tokens": sum(each.generated_tokens for each in summaries),
            "finish_reason": slowest.finish_reason,
            "replica": slowest.replica,
            "seed": slowest.seed,
            "total_ms": round(1000 * (slowest.validation_s + slowest.queue_s + slowest.inference_s), 1),
            "queue_ms": round(1000 * slowest.queue_s, 1),
            "first_token_ms": None if slowest.first_token_s is None else round(1000 * slowest.first_token_s, 1),
        }
        self._report(failure, {name: value for name, value in fields.items() if value is not None})

    def _report(self, failure: Failure | None, fields: dict[str, object]) -> None:
        # An error's message can quote the request, so only its kind is recorded.
        fields = {"route": self._origin.route, **fields}
        if failure is not None:
            self._observer.metrics.request_failed(failure)
            fields["err"] = failure
        if self._observer.traces is not None:
            fields["trace_id"] = self._observer.traces.record(self._origin, self._arrived_ns, self._summaries, fields)
        level = logging.WARNING if failure in ("generation", "incomplete") else logging.INFO
        log.log(level, "Success" if failure is None else "Failure", extra={"fields": fields})


def _failure(error: Exception) -> Failure:
    return next((failure for kind, failure in _FAILURES if isinstance(error, kind)), "incomplete")


def _first_failure(summaries: list[Summary]) -> Failure | None:
    for summary in summaries:
        if summary.error is not None:
            return _failure(summary.error)
    return None if all(summary.finish_reason for summary in summaries) else "dropped"
