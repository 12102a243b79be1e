"""The calls under way: hands each of the engine's events to its generation, and is the one way out for them all."""

import asyncio
import time
from dataclasses import dataclass, field
from functools import partial

from lockstep.router.engine.fleet import Fleet
from lockstep.router.engine.messages import Job, JobEvent, JobFailure, Moved, NewTokens, PromptScores, Started
from lockstep.router.errors import RequestError, Unavailable, as_request_error
from lockstep.router.observability.reporter import Origin, Reporter
from lockstep.router.recording.recorder import Recorder, Take
from lockstep.router.requests.admission import Admission
from lockstep.router.requests.caller import Caller
from lockstep.router.requests.catalog import Catalog
from lockstep.router.requests.format_check import FormatCheck
from lockstep.router.requests.gathering import Gathering
from lockstep.router.requests.generation import Generation, token_counts
from lockstep.router.requests.memory_budget import Hold, MemoryBudget
from lockstep.router.requests.record import record
from lockstep.router.requests.ticket import Ticket
from lockstep.router.requests.transcript import token_bytes
from lockstep.router.text.grammar import JsonValue

_TOKENS_AHEAD = 64  # of a generation's output are put in the budget at once


@dataclass
class Streams:
    """Call every method on the event loop, with `run` running on it."""

    _fleet: Fleet
    _admission: Admission
    _catalog: Catalog
    _format_check: FormatCheck
    _budget: MemoryBudget
    _reporter: Reporter
    _recorder: Recorder | None
    _running: dict[Job, tuple[Ticket, Generation]] = field(default_factory=dict)
    _gathering: dict[int, tuple[Ticket, Gathering]] = field(default_factory=dict)  # by its number
    _verifying: dict[Generation, asyncio.Task[None]] = field(default_factory=dict)

    def open(self, origin: Origin, caller: Caller) -> Ticket:
        """The first thing for every call of a client. The caller must `close` the ticket."""
        self._reporter.arrived(origin)
        ticket = Ticket(origin, caller, Hold(self._budget))
        if self._recorder and origin.generates:
            ticket.take = Take(self._recorder)
        return ticket

    def submit(self, ticket: Ticket, generation: Generation) -> None:
        ticket.generations.append(generation)
        self._running[generation.job] = ticket, generation
        self._catalog.use(generation.job.weights, 1)
        self._reporter.started(generation)
        generation.replica = self._fleet.submit(generation.job)

    def gather(self, ticket: Ticket, gathering: Gathering) -> None:
        ticket.gathering = gathering
        self._gathering[gathering.number] = ticket, gathering
        self._catalog.use(gathering.weights, 1)
        gathering.submit()

    async def run(self) -> None:
        while True:
            for event in await self._fleet.receive():
                found = self._running.get(event.job)
                if found and not found[1].finish_reason:  # else it was aborted meanwhile
                    try:
                        self._receive(*found, event)
                    except Exception as error:
                        self._fail(found[0], as_request_error(error))
                elif event.job.pooling and (pooled := self._gathering.get(event.job.pooling.request)):
                    self._receive_pooled(*pooled, event)

    def abort(self, ticket: Ticket, generation: Generation) -> None:
        """Takes a generation out of the engine, if it is still there, and frees its slot. Safe to repeat."""
        if generation.ended_at is None:
            generation.ended_at = time.monotonic()
            del self._running[generation.job]
            self._reporter.stopped(generation)
            self._fleet.abort(generation.job)
            if verifying := self._verifying.pop(generation, None):
                verifying.cancel()
            self._catalog.use(generation.job.weights, -1)
            if generation.job.constraint:
                generation.job.constraint.close()
            self._admission.free(ticket, 1)

    def close(self, ticket: Ticket) -> None:
        """Frees all that the ticket holds, and reports it."""
        ticket.keepers -= 1
        if ticket.keepers:
            return
        self._abort_all(ticket)
        self._admission.free(ticket, ticket.slots)
        ticket.hold.release()
        if ticket.take:
            record(ticket, ticket.take)
        if ticket.gathering:
            # After the reply has been written, since this takes a tenth of a short query's time.
            summary = ticket.gathering.summary(ticket.arrived_at)
            report = ticket.origin, ticket.id, ticket.error, [summary], summary.input_counts()
            asyncio.get_running_loop().call_soon(self._reporter.ended, *report)
        elif ticket.checked:
            summaries = [ticket.summary(each) for each in ticket.generations]
            fields = {**token_counts(ticket.generations), "seed": ticket.seed} if summaries else {}
            self._reporter.ended(ticket.origin, ticket.id, ticket.error, summaries, fields)
        else:
            self._reporter.left_early(ticket.origin, ticket.id, ticket.error)
        ticket.error = None  # its traceback leads back here, and the cycle would keep the request's body

    async def drain(self) -> None:
        """What outlasts the drain timeout ends with an error."""
        try:
            await self._admission.drain()
        except TimeoutError:
            for ticket, _ in [*self._running.values(), *self._gathering.values()]:
                self._fail(ticket, Unavailable("the server shut down before the request finished"))

    def _receive(self, ticket: Ticket, generation: Generation, event: JobEvent) -> None:
        if isinstance(event, NewTokens):
            generation.extend(event)
            if generation.finish_reason:
                self._finish(ticket, generation)
            if (unheld := generation.generated_tokens - generation.held_tokens) > 0:
                generation.held_tokens += unheld + _TOKENS_AHEAD
                size = (unheld + _TOKENS_AHEAD) * token_bytes(generation.job.sampling.top_n)
                ticket.hold.grow(size, partial(self._evict, ticket))
            ticket.wake()
        elif isinstance(event, PromptScores):
            assert generation.scored_prompt is not None
            for row in event.rows:
                generation.scored_prompt.append(row)
            ticket.wake()
        elif isinstance(event, Started):
            generation.started_at, generation.cached_tokens = event.at, event.cached_tokens
        elif isinstance(event, Moved):
            generation.replica = event.replica
        elif isinstance(event, JobFailure):
            self._fail(ticket, event.error)

    def _receive_pooled(self, ticket: Ticket, gathering: Gathering, event: JobEvent) -> None:
        try:
            gathering.receive(event)
        except Exception as error:
            self._fail(ticket, as_request_error(error))
        if not gathering.missing:
            self._abort_all(ticket)

    def _finish(self, ticket: Ticket, generation: Generation) -> None:
        generation.unverified = True
        if values := self._format_check.doubtful(generation):
            self._fleet.abort(generation.job)
            self._verifying[generation] = asyncio.create_task(self._verify(ticket, generation, values))
        else:
            generation.unverified = False
            self.abort(ticket, generation)

    async def _verify(self, ticket: Ticket, generation: Generation, values: list[JsonValue]) -> None:
        try:
            await self._format_check.verify(ticket, generation, values)
        except Exception as error:
            self._fail(ticket, as_request_error(error))
        else:
            generation.unverified = False
            self.abort(ticket, generation)

    def _fail(self, ticket: Ticket, error: RequestError) -> None:
        ticket.error = ticket.error or error
        self._abort_all(ticket)

    def _abort_all(self, ticket: Ticket) -> None:
        for generation in ticket.generations:
            self.abort(ticket, generation)
        if ticket.gathering and self._gathering.pop(ticket.gathering.number, None):
            ticket.gathering.end()
            self._catalog.use(ticket.gathering.weights, -1)
            self._admission.free(ticket, ticket.slots)

    def _evict(self, ticket: Ticket, error: RequestError) -> None:
        self._fail(ticket, error)
        for generation in ticket.generations:
            generation.discard(error)
