"""One pool request's inputs on their way through the engine, and the vectors that have come back."""

import asyncio
import time
from collections.abc import Iterator, Sequence

from lockstep.router.engine.fleet import Fleet
from lockstep.router.engine.messages import Job, JobEvent, JobFailure, Moved, Started, Vector, Weights
from lockstep.router.engine.replica import FleetInfo
from lockstep.router.observability.metrics import Summary

_STEPS_AHEAD = 3  # two are in flight, and one is ready to be planned


class Gathering:
    """Only a few steps' worth of its jobs are in the engine at once.

    So the next go to whichever replica is the least busy by then, and other requests wait behind no more than those.
    """

    def __init__(
        self,
        fleet: Fleet,
        info: FleetInfo,
        number: int,
        jobs: Iterator[Job],
        token_counts: Sequence[int],
        width: int,
        weights: Weights,
    ) -> None:
        """`number` is the request of each job's `Pooling`, and the first `width` floats of each vector are kept."""
        self.number, self.weights = number, weights
        self._row_bytes = 4 * width
        self.floats = bytearray(len(token_counts) * self._row_bytes)
        self.replicas: set[int] = set()
        self.missing = len(token_counts)
        self.ended = asyncio.Event()
        self._fleet, self._jobs, self._token_counts = fleet, enumerate(jobs), token_counts
        self._running: dict[Job, int] = {}  # with its input's index
        replicas = fleet.num_replicas
        self._spare_tokens = _STEPS_AHEAD * info.max_batch_prefill_tokens * replicas
        # A decoder admits sequences in order of arrival, so half of its places are left to others.
        places = _STEPS_AHEAD * info.max_batch_size if info.task.encoder else (info.max_batch_size + 1) // 2
        self._most_running = places * replicas
        self._cached_tokens = 0
        self._submitted_at = self._ended_at = time.monotonic()
        self._started_at: float | None = None

    def submit(self) -> None:
        """As many more jobs as it may."""
        while self._spare_tokens > 0 and len(self._running) < self._most_running and (found := next(self._jobs, None)):
            index, job = found
            self._running[job] = index
            self._spare_tokens -= len(job.prompt)
            if (replica := self._fleet.submit(job)) is not None:
                self.replicas.add(replica)

    def receive(self, event: JobEvent) -> None:
        """Runs twice for every input served. Raises the error of a job that failed."""
        if isinstance(event, Vector):
            size = self._row_bytes
            start = self._running.pop(event.job) * size
            self.floats[start : start + size] = event.floats[:size]
            self._spare_tokens += len(event.job.prompt)
            self.missing -= 1
            self.submit()
        elif isinstance(event, Started):
            self._started_at = self._started_at or event.at
            self._cached_tokens += event.cached_tokens
        elif isinstance(event, Moved):
            self.replicas.add(event.replica)
        else:
            assert isinstance(event, JobFailure)
            raise event.error

    def end(self) -> None:
        """Takes what is left out of the engine."""
        for job in self._running:
            self._fleet.abort(job)
        self._running.clear()
        self._ended_at = time.monotonic()
        self.ended.set()

    def summary(self, arrived_at: float) -> Summary:
        started_at = self._started_at or self._ended_at
        return Summary(
            prompt_tokens=sum(self._token_counts),
            max_new_tokens=0,
            generated_tokens=0,
            cached_tokens=self._cached_tokens,
            replica=min(self.replicas) if len(self.replicas) == 1 else None,
            validation_s=self._submitted_at - arrived_at,
            queue_s=started_at - self._submitted_at,
            inference_s=self._ended_at - started_at,
            first_token_s=None,
            finish_reason=None if self.missing else "pooled",
            input_tokens=self._token_counts,
        )
