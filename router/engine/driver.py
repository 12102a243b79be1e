"""Runs one start of one replica: plans steps, sends them, and puts their tokens in the outbox."""

import asyncio
import time
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from itertools import chain

from lockstep.proto import shard_pb2
from lockstep.router.engine.messages import (
    Job,
    JobEvent,
    JobFailure,
    NewTokens,
    Outbox,
    PromptScores,
    Row,
    Started,
)
from lockstep.router.engine.pace import Pace
from lockstep.router.engine.shards import ShardError, Shards
from lockstep.router.engine.wire import ResultRows, encode_step
from lockstep.router.errors import as_request_error
from lockstep.router.observability.load import ReplicaStats
from lockstep.router.observability.metrics import Method, Metrics
from lockstep.router.scheduling.pictures import NO_PICTURES, Pictures
from lockstep.router.scheduling.scheduler import Scheduler
from lockstep.router.scheduling.sequence import Sequence, Step
from lockstep.router.scheduling.speculator import Report

# How long a step waits for the masks just asked for. A slower grammar joins a later step, and stalls nobody.
_MASK_GRACE_S = 0.005


@dataclass(slots=True)
class Progress:
    """The engine's record of a job, which a failover carries to the next replica."""

    job: Job
    tokens: Iterable[int]  # the prompt, and the output as the last replica left it
    started: bool = False
    scored: int = 0  # the prompt tokens whose logprobs have been sent
    deaths: int = 0  # of replicas that were computing it
    masking: asyncio.Future[list[bytes]] | None = None  # its next token's masks


class Driver:
    """One task does it all, since on a CPU every wake-up of the router is taken from the kernels."""

    def __init__(self, shards: Shards, scheduler: Scheduler, pace: Pace, outbox: Outbox, metrics: Metrics) -> None:
        self._shards = shards
        self._scheduler = scheduler
        self._pace = pace
        self._outbox = outbox
        self._metrics = metrics
        self._progress: dict[Sequence, Progress] = {}
        self._sequences: dict[Job, Sequence] = {}
        self._in_flight: deque[tuple[Step, Method, float]] = deque()  # with when each was sent
        self._last_result_at = 0.0
        self._job_ended = False  # during the last step
        self._masks_due: set[Sequence] = set()  # asked for since the last step was planned
        self._wake = asyncio.Event()

    @property
    def load(self) -> int:
        return len(self._progress)

    def awaited_step(self) -> int | None:
        return self._in_flight[0][0].number if self._in_flight else None

    def reads(self, slot: int) -> bool:
        return self._scheduler.reads(slot)

    def stats(self) -> ReplicaStats:
        scheduler, pool = self._scheduler, self._scheduler.pool
        return ReplicaStats(
            alive=True,
            waiting=len(scheduler.waiting),
            running=len(scheduler.running),
            running_max_tokens=sum(sequence.max_length for sequence in scheduler.running),
            total_blocks=pool.total,
            used_blocks=pool.total - pool.available,
            cached_blocks=pool.evictable,
            total_image_rows=scheduler.tower.store.total,
            cached_image_rows=scheduler.tower.store.evictable,
        )

    def add(self, progress: Progress) -> None:
        job = progress.job
        sequence = Sequence(
            progress.tokens,
            self._max_length(job),
            job.sampling,
            unscored=range(progress.scored, len(job.prompt) - 1 if job.prompt_logprobs else 0),
            constrained=job.kind == "generate" and job.constraint is not None,
            adapter=job.weights.adapter,
            root=job.cache_root.encode(),
            pooling=job.pooling,
            pictures=Pictures(job.pictures) if job.pictures else NO_PICTURES,
        )
        if sequence.max_length == 1:  # nothing scores a first token, so no step would name it
            self._outbox.put_nowait([NewTokens(job, [], "length")])
            return
        self._progress[sequence] = progress
        self._sequences[job] = sequence
        self._scheduler.add(sequence, first=progress.deaths > 0)
        if sequence.constrained:
            self._ask_for_masks(progress, sequence)
        self._wake.set()

    def release(self, job: Job) -> None:
        if sequence := self._sequences.pop(job, None):
            del self._progress[sequence]
            self._masks_due.discard(sequence)
            self._scheduler.release(sequence)
            self._job_ended = True
            self._wake.set()

    def evacuate(self) -> list[Progress]:
        """Lets go of the unfinished jobs. Gives them oldest first, each ready to go on elsewhere."""
        for _, method, _ in self._in_flight:
            self._metrics.step_failed(method)
        unfinished = dict(self._progress)
        for sequence, progress in unfinished.items():
            if sequence.served:
                progress.deaths += 1
                progress.tokens = sequence.tokens[:]  # a late result may still lengthen the original
            self.release(progress.job)
        return list(unfinished.values())

    async def run(self) -> None:
        """Until it is cancelled, or raises ShardError."""
        while True:
            if not self._in_flight:
                if self._masks_due:
                    await self._wait_for_masks()
                self._wake.clear()
                self._start_step()
            if not self._in_flight:
                await self._wake.wait()
                continue
            step, method, _ = self._in_flight[0]
            timer = self._look_ahead(step)
            result = await self._shards.receive(method, step.number)
            if timer:
                timer.cancel()
            self._finish_step(result)
            # The caller gets to read the outbox, so that what hit a stop string is not planned again. But if the next
            # result is here already, the router is what limits the rate, and both steps' tokens should share a write.
            if not self._shards.has_result():
                await asyncio.sleep(0)

    def _max_length(self, job: Job) -> int:
        return len(job.prompt) + job.max_new_tokens

    def _look_ahead(self, running: Step) -> asyncio.TimerHandle | None:
        # Requests come in bursts, and a client that has its answer asks again. Planning late lets them in sooner,
        # and the sequences whose masks are on their way.
        delay_s = self._pace.look_ahead_after(running, running.prefills or bool(self._masks_due) or self._job_ended)
        self._job_ended = False
        if delay_s:
            return asyncio.get_running_loop().call_later(delay_s, self._start_step)
        if delay_s is not None:
            self._start_step()
        return None

    def _start_step(self) -> None:
        began = time.monotonic()
        step = self._scheduler.plan(self._pace.budget)
        if step is None:
            return
        method: Method = "prefill" if step.prefills else "decode"
        message = encode_step(step)
        now = time.monotonic()
        self._shards.send(method, message)
        self._in_flight.append((step, method, now))
        if step.prefills:
            self._announce(step, began)
        self._metrics.step_planned(method, now - began, 0 < len(step.prompts) < len(step.chunks))
        if step.preempted:
            self._metrics.preempted(step.preempted)

    def _announce(self, step: Step, at: float) -> None:
        """The jobs that no earlier step has served."""
        cached = {each.sequence: each.sequence.planned for each in step.encodes}
        cached |= {chunk.sequence: chunk.start for chunk in step.prompts}
        started: list[JobEvent] = []
        for sequence, tokens in cached.items():
            if not (progress := self._progress[sequence]).started:
                progress.started = True
                started.append(Started(progress.job, at, tokens))
        if started:
            self._outbox.put_nowait(started)

    def _finish_step(self, result: shard_pb2.StepResult) -> None:
        received_at = time.monotonic()
        step, method, sent_at = self._in_flight[0]
        forward_s = result.forward_ns / 1e9
        self._take_result(step, result)
        self._in_flight.popleft()
        if step.prefills and not step.draft_passes:
            self._pace.observe(step, forward_s)
        if step.encodes:
            self._metrics.units_encoded(sum(bool(each.rows) for each in step.encodes))
        if step.drafts:
            for chunk in step.chunks:
                if chunk.sampled > 1:
                    self._metrics.drafts_checked(step.draft_sources[chunk.sequence], chunk.kept - 1)
        total_s = received_at - max(sent_at, self._last_result_at)
        self._last_result_at = received_at
        self._metrics.step_finished(method, len(step.chunks), total_s, forward_s, time.monotonic() - received_at)

    def _take_result(self, step: Step, result: shard_pb2.StepResult) -> None:
        rows = ResultRows(result)
        if not len(rows.token_ids) == len(rows.logprobs) == step.result_rows:
            raise ShardError(f"rank 0 gave {len(rows.token_ids)} rows for step {step.number}, not {step.result_rows}")
        report = Report(result.can_draft, result.forward_ns / 1e9, rows.chances)
        for source in self._scheduler.speculator.sources:
            source.observe(step, report)
        self._scheduler.commit(rows.token_ids, rows.drafts, rows.take)
        self._deliver(step, rows)

    def _deliver(self, step: Step, rows: ResultRows) -> None:
        for chunk in step.draft_passes[0].chunks if step.only_drafts else ():
            if chunk.sequence.constrained and (drafted := self._progress.get(chunk.sequence)):
                drafted.masking = None
                self._ask_for_masks(drafted, chunk.sequence)
        events: list[JobEvent] = []
        self._outbox.put_nowait(events)
        end = 0
        for chunk in step.chunks:
            sequence = chunk.sequence
            first_sampled = end + len(chunk.scored)
            start, end = end, first_sampled + chunk.sampled
            progress = self._progress.get(sequence)
            if progress is None:
                continue
            top_n = sequence.sampling.top_n
            if chunk.scored or chunk.recalled:
                scores = chain(*chunk.recalled, rows.take(start, first_sampled, top_n))
                progress.scored = sequence.unscored.start
                events.append(PromptScores(progress.job, scores))
            if chunk.kept or chunk.start + chunk.length + 1 == sequence.max_length:  # the latter ends a score job
                kept = rows.take(first_sampled, first_sampled + chunk.kept, top_n)
                events.append(self._advance(progress, sequence, kept))

    def _advance(self, progress: Progress, sequence: Sequence, rows: list[Row]) -> NewTokens:
        job = progress.job
        event = NewTokens(job, rows, "length" if len(sequence.tokens) >= sequence.max_length else None)
        # An EOS that is also the last token allowed finishes with "length", as in TGI.
        for row in rows[:-1] if event.finish_reason else rows:
            if row[0] in job.eos_ids:
                event = NewTokens(job, rows[: rows.index(row) + 1], "eos_token")
                break
        if event.finish_reason:
            self.release(job)
        elif job.constraint:
            for row in rows:
                job.constraint.advance(row[0])
            progress.masking = None
            self._ask_for_masks(progress, sequence)
        return event

    def _ask_for_masks(self, progress: Progress, sequence: Sequence) -> None:
        assert progress.job.constraint is not None
        progress.masking = progress.masking or progress.job.constraint.masks(sequence.draft)
        self._masks_due.add(sequence)
        progress.masking.add_done_callback(partial(self._take_masks, progress.job))

    def _take_masks(self, job: Job, masking: asyncio.Future[list[bytes]]) -> None:
        sequence = self._sequences.get(job)
        if sequence is None:
            return
        try:
            if not self._scheduler.give_masks(sequence, masking.result()):
                self._progress[sequence].masking = None
                self._ask_for_masks(self._progress[sequence], sequence)
                return
        except Exception as error:
            self.release(job)
            self._outbox.put_nowait([JobFailure(job, as_request_error(error))])
        self._masks_due.discard(sequence)
        if not self._masks_due:
            self._wake.set()

    async def _wait_for_masks(self) -> None:
        self._wake.clear()
        timer = asyncio.get_running_loop().call_later(_MASK_GRACE_S, self._wake.set)
        await self._wake.wait()
        timer.cancel()
        self._masks_due.clear()
