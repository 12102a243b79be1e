"""One admitted request: records the engine's tokens, decides when it ends, and hands them to one reader."""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Self

from lockstep.proto.sampling import Sampling
from lockstep.router.engine.job import Job
from lockstep.router.engine.scores import Top, row_bytes
from lockstep.router.errors import GenerationError, RequestError
from lockstep.router.limits import MAX_UNREAD_TOKENS
from lockstep.router.observability.metrics import Summary
from lockstep.router.requests.ledger import Hold
from lockstep.router.requests.request import FinishReason, Output, Request
from lockstep.router.requests.transcript import Transcript
from lockstep.router.text.detokenizer import Detokenizer
from lockstep.router.text.grammar.lane import GrammarState
from lockstep.router.text.stops import StopMatcher
from lockstep.router.text.tokenizer import Tokenizer

_BATCH_TOKENS = 64  # read at a time, and entered in the ledger at a time

# For the ledger.
_SEQUENCE_BYTES = 8 << 10
_PROMPT_TOKEN_BYTES = 8  # its id, here and in the scheduler
_OUTPUT_TOKEN_BYTES = 16  # the same, and a stream's note of its text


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
    prompt_ids: Sequence[int]
    sampling: Sampling
    max_new_tokens: int
    grammar: GrammarState | None

    @property
    def held_bytes(self) -> int:
        """What its generation holds before it has any output."""
        score_bytes = row_bytes(self.sampling.top_n) if self.request.prompt_logprobs else 0
        return _SEQUENCE_BYTES + len(self.prompt_ids) * (_PROMPT_TOKEN_BYTES + score_bytes)


class Generation:
    """Iterate to get lists of outputs as they come, or await `finished` and read the `transcript`.

    Both raise RequestError if the generation fails. Either way, `close` it afterwards.
    """

    def __init__(
        self,
        prepared: Prepared,
        tokenizer: Tokenizer,
        hold: Hold,
        arrived_at: float,
        on_end: Callable[["Generation"], None],
    ) -> None:
        """`on_end` is called once, however it ends."""
        request = self.request = prepared.request
        self.prompt_ids = prepared.prompt_ids
        self.seed = prepared.sampling.seed if prepared.sampling.temperature else None  # None when greedy
        self.max_new_tokens = prepared.max_new_tokens
        self.generated_tokens = 0
        self.job = Job(
            prompt=prepared.prompt_ids,
            sampling=prepared.sampling,
            max_new_tokens=prepared.max_new_tokens,
            on_token=self._on_token,
            on_error=self.fail,
            prompt_logprobs=request.prompt_logprobs,
            constraint=prepared.grammar,
        )
        self.transcript = Transcript(request, prepared.prompt_ids, self.job.scores, tokenizer)

        self._hold = hold
        hold.users.add(self._evict)
        self._detokenizer = Detokenizer(tokenizer, after=prepared.prompt_ids)
        self._stops = StopMatcher(request.stop) if request.stop else None
        self._grammar = prepared.grammar
        # A grammar allows an EOS only where nothing need follow, and nothing can after one.
        self._ending_ids = frozenset() if request.ignore_eos and not prepared.grammar else tokenizer.eos_ids

        self._reading = self.transcript.outputs()
        self._unread = 0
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
    def finish_reason(self) -> FinishReason | None:
        return self.transcript.finish_reason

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
        if count := min(self._unread, _BATCH_TOKENS):
            self._unread -= count
            return list(islice(self._reading, count))
        raise self._error or StopAsyncIteration

    async def finished(self) -> Self:
        while self._on_end:
            self._reader = asyncio.get_running_loop().create_future()
            await self._reader
        if self._error:
            raise self._error
        return self

    def fail(self, error: RequestError) -> None:
        if self._on_end:
            self._error = error
            self._end()

    def close(self) -> None:
        """The reader is done, or has left. Safe to repeat."""
        self._end()
        self._hold.leave(self._evict)

    def _evict(self, error: RequestError) -> None:
        if self._on_end or self._unread:
            self._error, self._unread = self._error or error, 0
        self.close()
        self.transcript.discard(error)

    def _end(self) -> None:
        """The one way out of the engine, for a finish, a failure and a client that left."""
        on_end, self._on_end = self._on_end, None
        if on_end:
            self._ended_at = time.monotonic()
            self._wake_reader()
            on_end(self)
            # The job points back here; without that cycle, memory is freed at once and not by the collector.
            self.job.on_token = self.job.on_error = _ignore
            if self._grammar:
                self._grammar.close()
            self.job.constraint = self._grammar = None

    def _on_token(self, token_id: int, logprob: float, top: Top) -> bool:
        # This runs for every token of every request.
        transcript = self.transcript
        transcript.ids.append(token_id)
        transcript.scores.append(logprob, top)
        self._unread += 1
        self.generated_tokens = count = self.generated_tokens + 1
        if count == 1:
            self._first_token_at = time.monotonic()

        if stops := self._stops:
            stops.push(self._detokenizer.push(token_id))
        if count == self.max_new_tokens:
            transcript.finish_reason = "length"
        elif token_id in self._ending_ids:
            transcript.finish_reason = "eos_token"
        elif stops and stops.matched:
            transcript.finish_reason = "stop_sequence"
        elif self._grammar:
            self._grammar.advance(token_id)

        if transcript.finish_reason:
            self._end()
        elif self._unread > self._max_unread:
            self._unread = 0
            self.fail(GenerationError(f"the client fell more than {self._max_unread} tokens behind the stream"))
        elif count % _BATCH_TOKENS == 0:
            self._hold.grow(_BATCH_TOKENS * (_OUTPUT_TOKEN_BYTES + row_bytes(self.job.sampling.top_n)))
        if self._streaming:
            self._wake_reader()
        return self._on_end is None

    def _wake_reader(self) -> None:
        reader, self._reader = self._reader, None
        if reader and not reader.done():
            reader.set_result(None)


async def ranked(generations: Sequence[Generation]) -> list[Generation]:
    """Waits for them all. The likeliest comes first."""
    finished = [await generation.finished() for generation in generations]
    return sorted(finished, key=lambda generation: -generation.transcript.mean_logprob())


def _ignore(*_: object) -> Any:
    return True
