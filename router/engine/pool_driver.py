"""Drives a replica of a model that embeds or classifies."""

from lockstep.proto import shard_pb2
from lockstep.router.engine.driver import Driver
from lockstep.router.engine.messages import Job, JobEvent, Outbox, Vector
from lockstep.router.engine.pace import Pace
from lockstep.router.engine.shards import ShardError, Shards
from lockstep.router.observability.metrics import Metrics
from lockstep.router.scheduling.scheduler import Scheduler
from lockstep.router.scheduling.sequence import Step


class PoolDriver(Driver):
    """A chunk that would be sampled gives a vector, which ends its job."""

    def __init__(
        self, shards: Shards, scheduler: Scheduler, pace: Pace, outbox: Outbox, metrics: Metrics, vector_width: int
    ) -> None:
        super().__init__(shards, scheduler, pace, outbox, metrics)
        self._row_bytes = 4 * vector_width

    def _max_length(self, job: Job) -> int:
        return len(job.prompt) + 1  # the vector takes the place of a token

    def _take_result(self, step: Step, result: shard_pb2.StepResult) -> None:
        vectors, size = memoryview(result.vectors), self._row_bytes
        pooled = [chunk.sequence for chunk in step.chunks if chunk.sampled]
        if len(vectors) != len(pooled) * size:
            raise ShardError(f"rank 0 gave {len(vectors) / size:g} vectors for step {step.number}, not {len(pooled)}")
        self._scheduler.commit([0] * len(pooled))  # a token that nothing reads takes each to its full length
        events: list[JobEvent] = []
        for row, sequence in enumerate(pooled):
            if progress := self._progress.get(sequence):
                events.append(Vector(progress.job, vectors[row * size : (row + 1) * size]))
                self.release(progress.job)
        self._outbox.put_nowait(events)
