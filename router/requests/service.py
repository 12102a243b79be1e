"""The one door behind every API: checks a request, admits or refuses it, and hands it to the engine."""

import asyncio
import hashlib
import itertools
import secrets
import time
from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version
from typing import Any, TypeVar

from lockstep.proto.settings import RouterSettings
from lockstep.router.engine.fleet import Fleet
from lockstep.router.engine.reports import FleetInfo
from lockstep.router.errors import InvalidRequest, Overloaded, RequestError, Unavailable
from lockstep.router.limits import (
    HELD_BYTES_A_KV_TOKEN,
    MAX_HELD_BYTES,
    MAX_TOKENIZE_TOKENS,
    MAX_WAITING_TEXT_CHARS,
    TokenLimits,
)
from lockstep.router.observability.observer import Observation, Observer
from lockstep.router.requests import validation
from lockstep.router.requests.generation import Generation, Prepared
from lockstep.router.requests.ledger import Ledger
from lockstep.router.requests.request import Request
from lockstep.router.text.chat_templates import Message
from lockstep.router.text.grammar.compiler import COMPILED_BYTES_A_CHAR, GrammarCompiler
from lockstep.router.text.loading import ModelText
from lockstep.router.text.tokenizer import WINDOW_CHARS, Pieces

# Up to here, tokenizing takes less of the event loop's time than waking a thread and being woken by it.
_INLINE_CHARS = 512

Result = TypeVar("Result")


class Service:
    """Call every method on the event loop."""

    def __init__(
        self, settings: RouterSettings, text: ModelText, fleet: Fleet, info: FleetInfo, observer: Observer
    ) -> None:
        self.settings = settings
        self.info = info
        self.tokenizer = text.tokenizer
        self.templates = text.templates
        self.limits = TokenLimits(
            info.max_input_tokens, info.max_total_tokens, settings.limits.max_concurrent_requests, info.vocab_size
        )
        self.version = version("lockstep-inference")
        deciding = (self.version, info.numerics, text.digest, settings.watermark_gamma, settings.watermark_delta)
        self.fingerprint = f"{self.version}-{hashlib.sha256(repr(deciding).encode()).hexdigest()[:12]}"
        self.draining = False
        kv_tokens = info.max_batch_total_tokens * settings.num_replicas
        base_bytes = max(MAX_HELD_BYTES[info.device_type], 4 * settings.payload_limit)
        self.ledger = Ledger(base_bytes + HELD_BYTES_A_KV_TOKEN * kv_tokens)

        self._fleet = fleet
        self._observer = observer
        self._grammars = GrammarCompiler(text.tokenizer, info.vocab_size, settings.helper_bytes)
        self._workers = ThreadPoolExecutor(settings.validation_workers, "tokenize")
        self._waiting_chars = 0
        self._slots_taken = 0  # by requests being checked, queued or running
        self._running: set[Generation] = set()
        self._idle = asyncio.Event()

    async def start(
        self, requests: Sequence[Request], message_bytes: int = 0, replica: int | None = None
    ) -> list[Generation]:
        """Admits all or none. The caller must close each generation.

        `message_bytes` is what is kept of the client's message meanwhile, unless that is in the ledger already.
        """
        arrived_at = time.monotonic()
        observation = self._observer.begin(len(requests))
        try:
            for request in requests:
                validation.check_request(request, self.settings, self.limits)
            if replica is not None and not self._fleet.stats()[replica].alive:
                raise Unavailable(f"replica {replica} is down; try again, or leave out `x-replica`")
            self._take_slots(len(requests))
            try:
                prepared = await self._prepare(requests)
                hold = self.ledger.take(message_bytes + _held_bytes(prepared))
            except BaseException:
                self._free_slots(len(requests))
                raise
        except BaseException as error:
            observation.refused(error)
            raise
        on_end = partial(self._release, observation)
        generations = [Generation(each, self.tokenizer, hold, arrived_at, on_end) for each in prepared]
        self._running.update(generations)
        for generation in generations:
            generation.job.wanted_replica = replica
            self._fleet.submit(generation.job)
        return generations

    async def tokenize(self, text: str, add_special_tokens: bool = True) -> Pieces:
        limit = max(MAX_TOKENIZE_TOKENS, self.limits.max_input_tokens)
        pieces = await self._with_text(
            text, lambda: Pieces(text, itertools.islice(self.tokenizer.pieces(text, add_special_tokens), limit + 1))
        )
        if len(pieces) > limit:
            raise InvalidRequest(f"`inputs` must have at most {limit} tokens to be tokenized; send it in parts")
        return pieces

    async def render_chat(
        self,
        messages: Sequence[Message],
        tools: Sequence[Any] | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
    ) -> str:
        try:
            with self._waiting(sum(len(text) for each in messages if isinstance(text := each.get("content"), str))):
                return await self.templates.render(messages, tools, template_kwargs)
        except RequestError as error:
            self._observer.begin().refused(error)
            raise

    async def healthy(self) -> bool:
        return not self.draining and await self._fleet.healthy()

    async def drain(self) -> None:
        """Refuses new work and waits for the rest. What outlasts the drain timeout ends with an error."""
        self.draining = True
        if self._slots_taken:
            self._idle.clear()
            try:
                await asyncio.wait_for(self._idle.wait(), self.settings.drain_timeout_s)
            except TimeoutError:
                for generation in list(self._running):
                    generation.fail(Unavailable("the server shut down before the request finished"))

    def close(self) -> None:
        """Ends the worker threads and sandbox processes, once no API calls in any more."""
        self._workers.shutdown(cancel_futures=True)
        self._grammars.close()
        self.templates.close()

    async def _prepare(self, requests: Sequence[Request]) -> list[Prepared]:
        prepared: list[Prepared] = []
        counts = Counter(request.grammar for request in requests)
        states = {each: await self._grammars.compile(each, count) for each, count in counts.items() if each}
        for request in requests:
            # The choices of one call share their prompt.
            repeated = prepared and _prompt_key(prepared[-1].request) == _prompt_key(request)
            ids = prepared[-1].prompt_ids if repeated else await self._prompt_ids(request)
            counted_all = not isinstance(request.prompt, str) or len(request.prompt) <= WINDOW_CHARS
            max_new_tokens = validation.new_token_limit(
                len(ids), request.max_new_tokens, self.limits, counted_all or len(ids) <= self.limits.max_input_tokens
            )
            if not repeated:
                validation.check_ids(ids, self.limits.vocab_size)
                ids = array("i", ids)
            seed = secrets.randbits(64) if request.seed is None else request.seed % 2**64
            sampling = validation.sampling_record(
                request, self.settings, self.limits.vocab_size, seed, len(ids), self.tokenizer.eos_ids
            )
            grammar = states[request.grammar].pop() if request.grammar else None
            prepared.append(
                Prepared(
                    request=request, prompt_ids=ids, sampling=sampling, max_new_tokens=max_new_tokens, grammar=grammar
                )
            )
        return prepared

    async def _prompt_ids(self, request: Request) -> Sequence[int]:
        prompt = request.prompt
        if not isinstance(prompt, str):
            return prompt[-request.truncate :] if request.truncate else prompt
        encode = partial(self.tokenizer.encode, last=request.truncate, limit=self.limits.max_input_tokens)
        return await self._with_text(prompt, lambda: encode(prompt, request.add_special_tokens))

    async def _with_text(self, text: str, work: Callable[[], Result]) -> Result:
        validation.check_text(text)
        if len(text) <= _INLINE_CHARS:
            return work()
        with self._waiting(len(text)):
            return await asyncio.wrap_future(self._workers.submit(work))

    @contextmanager
    def _waiting(self, chars: int) -> Iterator[None]:
        if self._waiting_chars and self._waiting_chars + chars > MAX_WAITING_TEXT_CHARS:
            raise Overloaded()
        self._waiting_chars += chars
        try:
            yield
        finally:
            self._waiting_chars -= chars

    def _take_slots(self, count: int) -> None:
        if self.draining:
            raise Unavailable("the server is shutting down")
        most = self.limits.max_concurrent_requests * self.settings.num_replicas
        if count > most:  # no retry would help
            raise InvalidRequest(f"the request needs {count} sequences at once, and the server runs at most {most}")
        if self._slots_taken + count > self._fleet.max_jobs:
            raise Overloaded()
        self._slots_taken += count

    def _free_slots(self, count: int) -> None:
        self._slots_taken -= count
        if not self._slots_taken:
            self._idle.set()

    def _release(self, observation: Observation, generation: Generation) -> None:
        self._fleet.release(generation.job)
        self._running.remove(generation)
        self._free_slots(1)
        observation.ended(generation.summary())


def _held_bytes(prepared: Sequence[Prepared]) -> int:
    grammars = {each.request.grammar for each in prepared}  # the copies of one share most of it
    grammar_chars = sum(len(grammar.source) for grammar in grammars if grammar)
    return sum(each.held_bytes for each in prepared) + COMPILED_BYTES_A_CHAR * grammar_chars


def _prompt_key(request: Request) -> tuple[object, ...]:
    return request.prompt, request.add_special_tokens, request.truncate
