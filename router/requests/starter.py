"""Turns requests into the engine's jobs, one for each choice."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from lockstep.proto.settings import RouterSettings
from lockstep.router.engine.messages import Constraint, Job
from lockstep.router.requests import validation
from lockstep.router.requests.admission import Admission
from lockstep.router.requests.catalog import Catalog
from lockstep.router.requests.generation import Generation
from lockstep.router.requests.prompts import Encoded, Prompts
from lockstep.router.requests.replay import check_counts
from lockstep.router.requests.request import Request
from lockstep.router.requests.seeds import choice_seed, draw_seed
from lockstep.router.requests.streams import Streams
from lockstep.router.requests.ticket import Ticket
from lockstep.router.requests.token_filter import TokenFilter
from lockstep.router.requests.transcript import Transcript, token_bytes
from lockstep.router.text.detokenizer import Detokenizer
from lockstep.router.text.grammar.compiler import GRAMMAR_BYTES_PER_CHAR, GrammarCompiler

_SEQUENCE_BYTES = 8 << 10
_PROMPT_TOKEN_BYTES = 8  # its id, here and in the scheduler


@dataclass
class Starter:
    _settings: RouterSettings
    _admission: Admission
    _prompts: Prompts
    _grammars: GrammarCompiler
    _catalog: Catalog
    _streams: Streams

    async def start(self, ticket: Ticket, requests: Sequence[Request]) -> list[Generation]:
        """Submits every choice of every request, or none. Their output is read through the ticket."""
        self._admission.admit(ticket, requests)
        return await self.start_admitted(ticket, requests)

    async def start_admitted(self, ticket: Ticket, requests: Sequence[Request]) -> list[Generation]:
        """For a caller whose prompts are work to make: it admits first, so that a refused request costs none."""
        if ticket.replay:
            check_counts(ticket.replay, len(requests), sum(request.choices for request in requests))
        # Whatever the number of choices, a prompt is tokenized, checked and scored once, and a grammar compiled once.
        grammars = Counter(request.grammar for request in requests for _ in range(request.choices) if request.grammar)
        for grammar in grammars:  # a chat's is written after admission
            validation.check_grammar(grammar, self._settings)
        prompts = [await self._prompts.encode(ticket, request) for request in requests]
        ticket.hold.reserve(
            sum(_held_bytes(request, len(prompt.ids)) for request, prompt in zip(requests, prompts, strict=True))
            + sum(grammar.chars * GRAMMAR_BYTES_PER_CHAR for grammar in grammars)
        )
        rules = [await self._prompts.token_rules(ticket, request) for request in requests]
        states = {grammar: await self._grammars.compile(grammar, count) for grammar, count in grammars.items()}
        try:
            await self._catalog.wait_for(requests)
            jobs = [self._job(ticket, *each) for each in zip(requests, prompts, _seeds(ticket, requests), strict=True)]
        except BaseException:
            for state in itertools.chain(*states.values()):
                state.close()
            raise
        for request, job, allowed in zip(requests, jobs, rules, strict=True):
            constraints = [states[request.grammar].pop() if request.grammar else None for _ in range(request.choices)]
            filtered = [TokenFilter(allowed, each) if allowed else each for each in constraints]
            self._submit(ticket, request, job, filtered, any(each and each.relaxed for each in constraints))
        return ticket.generations

    def _job(self, ticket: Ticket, request: Request, prompt: Encoded, seed: int) -> Job:
        """What the request's choices have in common."""
        eos_ids, vocab_size = self._prompts.tokenizer.eos_ids, self._prompts.info.vocab_size
        return Job(
            kind=request.kind,
            prompt=prompt.ids,
            pictures=prompt.pictures,
            sampling=validation.sampling_record(request, self._settings, vocab_size, seed, len(prompt.ids), eos_ids),
            max_new_tokens=prompt.max_new_tokens,
            weights=self._catalog.weights(self._catalog.slot_of(request)),
            cache_scope=ticket.caller.cache_scope(request.cache_salt),
            # A grammar allows an EOS only where nothing need follow, and nothing can after one.
            eos_ids=request.stop_ids if request.ignore_eos and not request.grammar else request.stop_ids | eos_ids,
            wanted_replica=ticket.wanted_replica,
        )

    def _submit(
        self, ticket: Ticket, request: Request, job: Job, constraints: Sequence[Constraint | None], relaxed: bool
    ) -> None:
        tokenizer, top_n, scores = self._prompts.tokenizer, request.sampling.top_n, None
        if request.prompt_logprobs:
            scores = Transcript(Detokenizer(tokenizer), top_n)
            scores.append((job.prompt[0], 0.0, [(-1, 0.0)] * top_n))  # nothing scores the first token
        for index, constraint in enumerate(constraints):
            sampling = replace(job.sampling, seed=choice_seed(job.sampling.seed, index))
            own = replace(job, sampling=sampling, prompt_logprobs=bool(scores) and index == 0, constraint=constraint)
            if ticket.replay and (cuts := ticket.replay.max_tokens) and (cut := cuts[len(ticket.generations)]):
                own = replace(own, max_new_tokens=min(cut, own.max_new_tokens))
            self._streams.submit(ticket, Generation(request, index, own, scores, tokenizer, relaxed))


def _seeds(ticket: Ticket, requests: Sequence[Request]) -> list[int]:
    spare = ticket.replay.seeds if ticket.replay and ticket.replay.seeds else [draw_seed() for _ in requests]
    return [seed if request.seed is None else request.seed for request, seed in zip(requests, spare, strict=True)]


def _held_bytes(request: Request, prompt_tokens: int) -> int:
    """What a request's generations hold before they have any output."""
    scores = prompt_tokens * token_bytes(request.sampling.top_n) if request.prompt_logprobs else 0
    return scores + request.choices * (_SEQUENCE_BYTES + _PROMPT_TOKEN_BYTES * prompt_tokens)
