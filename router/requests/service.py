"""The one door behind every API: admits a request or refuses it, submits it, and hands out what the engine sends."""

import asyncio
import itertools
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from lockstep.proto.settings import RouterSettings
from lockstep.router import limits
from lockstep.router.engine.fleet import Fleet
from lockstep.router.engine.messages import Constraint, Job, JobEvent, Moved, NewTokens, PromptScores, Started, Weights
from lockstep.router.engine.replica import FleetInfo
from lockstep.router.errors import InvalidRequest, Overloaded, RequestError, Unavailable, as_request_error
from lockstep.router.observability.reporter import Origin, Reporter
from lockstep.router.requests import validation
from lockstep.router.requests.caller import Caller
from lockstep.router.requests.catalog import Catalog
from lockstep.router.requests.format_check import FormatCheck
from lockstep.router.requests.generation import Generation, token_counts
from lockstep.router.requests.memory_budget import Hold, MemoryBudget
from lockstep.router.requests.prompts import Prompts
from lockstep.router.requests.request import Request
from lockstep.router.requests.seeds import choice_seed, draw_seed
from lockstep.router.requests.ticket import Ticket
from lockstep.router.requests.token_filter import TokenFilter
from lockstep.router.requests.transcript import Transcript, token_bytes
from lockstep.router.requests.turns import Turns
from lockstep.router.text.detokenizer import Detokenizer
from lockstep.router.text.grammar import JsonValue
from lockstep.router.text.grammar.compiler import GRAMMAR_BYTES_PER_CHAR, GrammarCompiler
from lockstep.router.text.loading import ModelText

_SEQUENCE_BYTES = 8 << 10
_TOKENS_AHEAD = 64  # of a generation's output are put in the budget at once
_PROMPT_TOKEN_BYTES = 8  # its id, here and in the scheduler


class Service:
    """Call every method on the event loop, with `run` running on it."""

    def __init__(
        self, settings: RouterSettings, text: ModelText, fleet: Fleet, info: FleetInfo, reporter: Reporter
    ) -> None:
        self.settings = settings
        self.info = info
        self.tokenizer = text.tokenizer
        self.templates = text.templates
        self.prompts = Prompts(text.tokenizer, info, settings.validation_workers)
        self.catalog = Catalog(settings, fleet.loaded, info.identity | text.identity)
        self.max_sequences = settings.limits.max_concurrent_requests * settings.num_replicas
        self.draining = False
        kv_tokens = info.max_batch_total_tokens * settings.num_replicas
        base_bytes = max(limits.BUDGET_BYTES[info.device_type], 8 * settings.payload_limit)
        self.budget = MemoryBudget(base_bytes + limits.BUDGET_BYTES_PER_KV_TOKEN * kv_tokens)
        self.turns = Turns()

        self._fleet = fleet
        self._reporter = reporter
        self._grammars = GrammarCompiler(text.tokenizer, info.vocab_size, settings.helper_bytes)
        self._format_check = FormatCheck(self._grammars, text.tokenizer.eos_ids)
        self._verifying: dict[Generation, asyncio.Task[None]] = {}
        self._slots_taken = 0  # by sequences being prepared, queued or running
        self._running: dict[Job, tuple[Ticket, Generation]] = {}
        self._idle = asyncio.Event()

    def open(self, origin: Origin, caller: Caller) -> Ticket:
        """The first thing for every call of a client. The caller must `close` the ticket."""
        self._reporter.arrived(origin)
        return Ticket(origin, caller, Hold(self.budget))

    def admit(self, ticket: Ticket, requests: Sequence[Request]) -> None:
        """Checks all but the prompts, and takes a slot for each choice, or for none.

        `start` does this too. Call it first where making the prompts is work, so that a refused request costs none.
        """
        ticket.checked = True
        for request in requests:
            validation.check_request(request, self.settings, self.info)
            self.catalog.slot_of(request)
        if ticket.slots:
            return
        count, replica = sum(request.choices for request in requests), ticket.wanted_replica
        if self.draining:
            raise Unavailable("the server is shutting down")
        if count > self.max_sequences:  # no retry would help
            raise InvalidRequest(
                f"the request needs {count} sequences at once, and the server runs at most {self.max_sequences}"
            )
        if replica is not None and not self._fleet.stats()[replica].alive:
            raise Unavailable(f"replica {replica} is down; try again, or leave out `x-replica`")
        if self._slots_taken + count > self._fleet.max_jobs:
            raise Overloaded()
        ticket.slots = count
        self._slots_taken += count

    async def start(self, ticket: Ticket, requests: Sequence[Request]) -> list[Generation]:
        """Submits every choice of every request, or none. Their output is read through the ticket."""
        self.admit(ticket, requests)
        # Whatever the number of choices, a prompt is tokenized, checked and scored once, and a grammar compiled once.
        prompts = [await self.prompts.encode(request) for request in requests]
        grammars = Counter(request.grammar for request in requests for _ in range(request.choices))
        ticket.hold.reserve(
            sum(_held_bytes(request, len(ids)) for request, (ids, _) in zip(requests, prompts, strict=True))
            + sum(grammar.chars * GRAMMAR_BYTES_PER_CHAR for grammar in grammars if grammar)
        )
        rules = [await self.prompts.token_rules(ticket, request) for request in requests]
        states = {each: await self._grammars.compile(each, count) for each, count in grammars.items() if each}
        try:
            await self.catalog.wait_for(requests)
            weights = [self.catalog.weights(self.catalog.slot_of(request)) for request in requests]
        except BaseException:
            for state in itertools.chain(*states.values()):
                state.close()
            raise
        for request, (ids, max_new_tokens), allowed, own in zip(requests, prompts, rules, weights, strict=True):
            constraints = [states[request.grammar].pop() if request.grammar else None for _ in range(request.choices)]
            filtered = [TokenFilter(allowed, each) if allowed else each for each in constraints]
            relaxed = any(each and each.relaxed for each in constraints)
            self._submit(ticket, request, own, ids, max_new_tokens, filtered, relaxed)
        return ticket.generations

    async def run(self) -> None:
        """Hands each of the engine's messages to its generation, until it is cancelled."""
        while True:
            for message in await self._fleet.receive():
                found = self._running.get(message.job)
                if found and not found[1].finish_reason:  # else it was aborted meanwhile
                    try:
                        self._receive(*found, message)
                    except Exception as error:
                        self._fail(found[0], as_request_error(error))

    def abort(self, ticket: Ticket, generation: Generation) -> None:
        """Takes a generation out of the engine, if it is still there, and frees its slot. Safe to repeat."""
        if generation.ended_at is None:
            generation.ended_at = time.monotonic()
            del self._running[generation.job]
            self._fleet.abort(generation.job)
            if verifying := self._verifying.pop(generation, None):
                verifying.cancel()
            self.catalog.use(generation.job.weights, -1)
            if generation.job.constraint:
                generation.job.constraint.close()
            self._free_slots(ticket, 1)

    def close(self, ticket: Ticket) -> None:
        """Frees all that the ticket holds, and reports it."""
        ticket.keepers -= 1
        if ticket.keepers:
            return
        for generation in ticket.generations:
            self.abort(ticket, generation)
        self._free_slots(ticket, ticket.slots)
        ticket.hold.release()
        if ticket.checked:
            summaries = [ticket.summary(each) for each in ticket.generations]
            fields = {**token_counts(ticket.generations), "seed": ticket.seed} if summaries else {}
            self._reporter.ended(ticket.origin, ticket.id, ticket.error, summaries, fields)
        else:
            self._reporter.left_early(ticket.origin, ticket.id, ticket.error)
        ticket.error = None  # its traceback leads back here, and the cycle would keep the request's body

    @property
    def fingerprint(self) -> str:
        """Of the model, with its present weights and no adapter."""
        return self.catalog.weights().fingerprint

    @property
    def healthy(self) -> bool:
        return not self.draining and not self.catalog.paused.abandoned and self._fleet.healthy

    async def drain(self) -> None:
        """Refuses new work and waits for the rest. What outlasts the drain timeout ends with an error."""
        self.draining = True
        self.catalog.drain()
        if self._slots_taken:
            self._idle.clear()
            try:
                await asyncio.wait_for(self._idle.wait(), self.settings.drain_timeout_s)
            except TimeoutError:
                for ticket, _ in list(self._running.values()):
                    self._fail(ticket, Unavailable("the server shut down before the request finished"))

    def shut_down(self) -> None:
        """Ends the worker threads and helper processes, once no API calls in any more."""
        self.prompts.close()
        self._grammars.close()
        self.templates.close()

    def _submit(
        self,
        ticket: Ticket,
        request: Request,
        weights: Weights,
        ids: Sequence[int],
        max_new_tokens: int,
        constraints: Sequence[Constraint | None],
        relaxed: bool,
    ) -> None:
        top_n, eos_ids = request.sampling.top_n, self.tokenizer.eos_ids
        scored_prompt = None
        if request.prompt_logprobs:
            scored_prompt = Transcript(Detokenizer(self.tokenizer), top_n)
            scored_prompt.append((ids[0], 0.0, [(-1, 0.0)] * top_n))  # nothing scores the first token
        seed = draw_seed() if request.seed is None else request.seed
        sampling = validation.sampling_record(request, self.settings, self.info.vocab_size, seed, len(ids), eos_ids)
        # A grammar allows an EOS only where nothing need follow, and nothing can after one.
        end_ids = request.stop_ids if request.ignore_eos and not request.grammar else request.stop_ids | eos_ids
        for index, constraint in enumerate(constraints):
            job = Job(
                prompt=ids,
                sampling=replace(sampling, seed=choice_seed(seed, index)),
                max_new_tokens=max_new_tokens,
                weights=weights,
                cache_scope=ticket.caller.cache_scope(request.cache_salt),
                eos_ids=end_ids,
                prompt_logprobs=request.prompt_logprobs and index == 0,
                constraint=constraint,
                wanted_replica=ticket.wanted_replica,
            )
            generation = Generation(request, index, job, scored_prompt, self.tokenizer)
            generation.relaxed = relaxed
            ticket.generations.append(generation)
            self._running[job] = ticket, generation
            self.catalog.use(weights, 1)
            generation.replica = self._fleet.submit(job)

    def _receive(self, ticket: Ticket, generation: Generation, message: JobEvent) -> None:
        if isinstance(message, NewTokens):
            generation.extend(message)
            if generation.finish_reason:
                self._finish(ticket, generation)
            if (unheld := generation.generated_tokens - generation.held_tokens) > 0:
                generation.held_tokens += unheld + _TOKENS_AHEAD
                size = (unheld + _TOKENS_AHEAD) * token_bytes(generation.job.sampling.top_n)
                ticket.hold.grow(size, partial(self._evict, ticket))
        elif isinstance(message, PromptScores):
            assert generation.scored_prompt is not None
            for row in message.rows:
                generation.scored_prompt.append(row)
        elif isinstance(message, Started):
            generation.started_at, generation.cached_tokens = message.at, message.cached_tokens
        elif isinstance(message, Moved):
            generation.replica = message.replica
        else:
            self._fail(ticket, message.error)
        ticket.wake()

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
        for generation in ticket.generations:
            self.abort(ticket, generation)

    def _evict(self, ticket: Ticket, error: RequestError) -> None:
        self._fail(ticket, error)
        for generation in ticket.generations:
            generation.discard(error)

    def _free_slots(self, ticket: Ticket, count: int) -> None:
        ticket.slots -= count
        self._slots_taken -= count
        ticket.wake()
        if not ticket.slots:
            ticket.ended.set()
        if not self._slots_taken:
            self._idle.set()


def _held_bytes(request: Request, prompt_tokens: int) -> int:
    """What a request's generations hold before they have any output."""
    scores = prompt_tokens * token_bytes(request.sampling.top_n) if request.prompt_logprobs else 0
    return scores + request.choices * (_SEQUENCE_BYTES + _PROMPT_TOKEN_BYTES * prompt_tokens)
