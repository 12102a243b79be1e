"""One admitted request: turns the engine's tokens into text, decides when it ends, and hands it to one reader."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from lockstep.proto.sampling import Sampling
from lockstep.router.engine.job import Job, Top
from lockstep.router.errors import GenerationError, RequestError
from lockstep.router.limits import MAX_UNREAD_TOKENS
from lockstep.router.observability.metrics import Summary
from lockstep.router.request import FinishReason, Output, Request, Token
from lockstep.router.text.detokenizer import Detokenizer
from lockstep.router.text.grammar import GrammarState
from lockstep.router.text.stops import StopMatcher
from lockstep.router.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Timings:
    """Seconds. The first three follow one another."""

    validation_s: float
    queue_s: float
    inference_s: float
    first_token_s: float | None  # from the request's arrival

    @property
    def total_s(self) -> float:
        return self.validation_s + self.queue_s + self.inference_s


@dataclass(frozen=True, kw_only=True)
class Prepared:
    """A request that has passed every check."""

    request: Request
    prompt_ids: list[int]
    sampling: Sampling
    max_new_tokens: int
    grammar: GrammarState | None


class Generation:
    """Iterating gives lists of outputs, whatever has piled up, and raises RequestError if the generation fails."""

    def __init__(
        self, prepared: Prepared, tokenizer: Tokenizer, arrived_at: float, on_end: Callable[["Generation"], None]
    ) -> None:
        """`on_end` is called once, however it ends."""
        request = self.request = prepared.request
        self.prompt_ids = prepared.prompt_ids
        self.seed = prepared.sampling.seed if prepared.sampling.temperature else None  # None when greedy
        self.max_new_tokens = prepared.max_new_tokens
        self.generated_tokens = 0
        self.finish_reason: FinishReason | None = None
        self.job = Job(
            prompt=prepared.prompt_ids,
            sampling=prepared.sampling,
            max_new_tokens=prepared.max_new_tokens,
            on_token=self._on_token,
            on_error=self.fail,
            prompt_logprobs=request.prompt_logprobs,
            constraint=prepared.grammar,
        )

        self._tokenizer = tokenizer
        self._detokenizer = Detokenizer(tokenizer, after=prepared.prompt_ids)
        self._stops = StopMatcher(request.stop) if request.stop else None
        self._grammar = prepared.grammar
        # A grammar allows an EOS only where nothing need follow, and nothing can after one.
        self._ending_ids = frozenset() if request.ignore_eos and not prepared.grammar else tokenizer.eos_ids
        self._hidden_ids = tokenizer.eos_ids if request.keep_special_text else tokenizer.special_ids

        self._unread: list[Output] = []
        self._max_unread = prepared.max_new_tokens  # until somebody streams
        self._reader: asyncio.Future[None] | None = None
        self._streaming = False
        self._error: RequestError | None = None
        self._on_end: Callable[[Generation], None] | None = on_end
        self._arrived_at = arrived_at
        self._admitted_at = time.monotonic()
        self._first_token_at: float | None = None
        self._ended_at: float | None = None

    @property
    def cached_tokens(self) -> int:
        return self.job.cached_tokens

    @property
    def replica(self) -> int | None:
        return self.job.replica

    @property
    def timings(self) -> Timings:
        """So far, if it still runs."""
        ended_at = self._ended_at or time.monotonic()
        started_at = self.job.started_at or ended_at
        return Timings(
            validation_s=self._admitted_at - self._arrived_at,
            queue_s=started_at - self._admitted_at,
            inference_s=ended_at - started_at,
            first_token_s=self._first_token_at and self._first_token_at - self._arrived_at,
        )

    @cached_property
    def prompt_tokens(self) -> list[Token]:
        """The prompt with its logprobs, or nothing if they were not asked for. Read it after the first output."""
        if not self.request.prompt_logprobs:
            return []
        detokenizer = Detokenizer(self._tokenizer)
        scores: list[tuple[float | None, Top]] = [(None, ()), *self.job.scores]
        return [
            self._token(detokenizer, token_id, logprob, top)
            for token_id, (logprob, top) in zip(self.prompt_ids, scores, strict=True)
        ]

    def summary(self) -> Summary:
        return Summary(
            prompt_tokens=len(self.prompt_ids),
            max_new_tokens=self.max_new_tokens,
            generated_tokens=self.generated_tokens,
            cached_tokens=self.cached_tokens,
            replica=self.replica,
            seed=self.seed,
            finish_reason=self.finish_reason,
            error=self._error,
            **vars(self.timings),
        )

    def __aiter__(self) -> Self:
        self._max_unread = MAX_UNREAD_TOKENS // (1 + self.job.sampling.top_n)
        return self

    async def __anext__(self) -> list[Output]:
        self._streaming = True
        if not self._unread and self._on_end:
            self._reader = asyncio.get_running_loop().create_future()
            await self._reader
        if self._unread:
            outputs, self._unread = self._unread, []
            return outputs
        raise self._error or StopAsyncIteration

    async def collect(self) -> list[Output]:
        """All outputs not yet read, once it has ended."""
        self._streaming, self._max_unread = False, self.max_new_tokens
        while self._on_end:
            self._reader = asyncio.get_running_loop().create_future()
            await self._reader
        if self._error:
            raise self._error
        outputs, self._unread = self._unread, []
        return outputs

    def fail(self, error: RequestError) -> None:
        if self._on_end:
            self._error = error
            self.close()

    def close(self) -> None:
        """The one way out, for a finish, a failure and a client that left. Safe to repeat."""
        on_end, self._on_end = self._on_end, None
        if on_end:
            self._ended_at = time.monotonic()
            self._wake_reader()
            on_end(self)
            # The job points back here; without that cycle, memory is freed at once and not by the collector.
            self.job.on_token = self.job.on_error = _ignore
            self.job.constraint = self._grammar = None

    def _on_token(self, token_id: int, logprob: float, top: Top) -> bool:
        # This runs for every token of every request.
        token = self._token(self._detokenizer, token_id, logprob, top)
        hidden = token_id in self._hidden_ids
        output = Output(token, "" if hidden else token.text)
        self.generated_tokens = count = self.generated_tokens + 1
        if count == 1:
            self._first_token_at = time.monotonic()

        stops = self._stops
        if stops:
            released = stops.push(token.text, hidden)
        if count == self.max_new_tokens:
            output.finish_reason = "length"
        elif token_id in self._ending_ids:
            output.finish_reason = "eos_token"
        elif stops and stops.matched:
            output.finish_reason = "stop_sequence"
        elif self._grammar:
            self._grammar.advance(token_id)
        if stops and not self.request.keep_stop_text:
            output.text = released + stops.flush() if output.finish_reason else released

        self._unread.append(output)
        if output.finish_reason:
            self.finish_reason = output.finish_reason
            self.close()
            return True
        if len(self._unread) > self._max_unread:
            self._unread = []
            self.fail(GenerationError(f"the client fell more than {self._max_unread} tokens behind the stream"))
            return True
        if self._streaming:
            self._wake_reader()
        return False

    def _token(self, detokenizer: Detokenizer, token_id: int, logprob: float | None, top: Top) -> Token:
        special = self._tokenizer.special_ids
        others = tuple(Token(id, detokenizer.peek(id), value, id in special) for id, value in top) if top else ()
        return Token(token_id, detokenizer.push(token_id), logprob, token_id in special, others)

    def _wake_reader(self) -> None:
        reader, self._reader = self._reader, None
        if reader and not reader.done():
            reader.set_result(None)


def _ignore(*_: object) -> Any:
    return True
