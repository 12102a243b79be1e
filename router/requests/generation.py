"""One choice of a request: turns the engine's tokens into text, and keeps both until they are read."""

import time
from array import array
from collections.abc import Iterator, Sequence

from lockstep.router.engine.messages import Job, NewTokens
from lockstep.router.errors import RequestError
from lockstep.router.requests.loops import LoopWatch
from lockstep.router.requests.request import DecodedToken, FinishReason, Request
from lockstep.router.requests.transcript import Transcript
from lockstep.router.text.detokenizer import Detokenizer
from lockstep.router.text.tokenizer import Tokenizer

_TOKENS_PER_READ = 64


class Generation:
    def __init__(
        self, request: Request, index: int, job: Job, scores: Transcript | None, tokenizer: Tokenizer, relaxed: bool
    ) -> None:
        """The choices of one request share the prompt's `scores`, which the first of them fills."""
        self.request = request
        self.index = index  # among the request's choices
        self.job = job
        self.scored_prompt = scores
        self.seed = job.sampling.seed if job.sampling.temperature else None  # None when greedy
        self.generated_tokens = 0
        self.read_tokens = 0
        self.held_tokens = 0  # that the memory budget has room for
        self.finish_reason: FinishReason | None = None
        self.relaxed = relaxed  # its grammar allows more than its schemas do
        self.unverified = False  # while so, its last token, which tells of the finish, cannot be read
        self.discarded = False
        self.submitted_at = time.monotonic()
        self.replica: int | None = None
        self.started_at: float | None = None
        self.cached_tokens = 0  # of the prompt
        self.first_token_at: float | None = None
        self.ended_at: float | None = None

        detokenizer = Detokenizer(tokenizer, after=job.prompt if request.continues_prompt else ())
        self._output = Transcript(detokenizer, job.sampling.top_n)
        self._released: list[str] = []
        self._stops = request.find_stops(request.stop) if request.stop else None
        self._loops = LoopWatch(request.stop_loop) if request.stop_loop else None
        self._hidden_ids = tokenizer.eos_ids if request.keep_special_text else tokenizer.special_ids
        self._marker_ids = request.marker_ids - tokenizer.eos_ids
        self._hidden_stop_ids = () if request.show_stop else request.stop_ids

    @property
    def stop_string(self) -> str | None:
        """The one that the text was cut at."""
        return self._stops.match if self._stops else None

    @property
    def last_id(self) -> int:
        return self._output.ids[-1]

    def usage(self) -> tuple[int, int, int]:
        """Its prompt, cached and generated tokens so far. The prompt counts once it has been computed."""
        return (len(self.job.prompt), self.cached_tokens, self.generated_tokens) if self.first_token_at else (0, 0, 0)

    def hides(self, token_id: int) -> bool:
        """Whether that token is left out of the text."""
        return (token_id in self._hidden_ids and token_id not in self._marker_ids) or token_id in self._hidden_stop_ids

    def extend(self, event: NewTokens) -> None:
        """Runs for every token served. A stop string finishes the generation, and drops the tokens after it."""
        if not self.generated_tokens:
            self.first_token_at = time.monotonic()
        stops = self._stops
        for row in event.rows:
            text = self._output.append(row)
            self.generated_tokens += 1
            hidden = self.hides(row[0])
            released = "" if hidden else text
            reason: FinishReason | None = event.finish_reason if row is event.rows[-1] else None
            if self._loops and self._loops.found(self._output.ids):
                reason = reason or "stop_sequence"
            if stops:
                counts = self.generated_tokens > self.job.sampling.min_tokens
                before_stop = stops.push(text, hidden) if counts else stops.let_through(released)
                reason = reason or ("stop_sequence" if stops.match else None)
                if not self.request.keep_stop_text:
                    released = before_stop + stops.flush() if reason else before_stop
                    if stops.match and self.request.show_stop:
                        released += stops.match
            self._released.append(released)
            if reason:
                self.finish_reason = reason
                return
        self.finish_reason = event.finish_reason  # of a score job, which has no rows

    def read(self, most: int = _TOKENS_PER_READ) -> list[DecodedToken]:
        """The next tokens that no earlier call gave, if there are any. None come before the prompt is scored."""
        if self.scored_prompt and len(self.scored_prompt.ids) < len(self.job.prompt):
            return []
        start = self.read_tokens
        self.read_tokens = min(self.generated_tokens - self.unverified, start + most)
        if self.read_tokens == start + 1:  # as nearly always
            return [self.token(start, True)]
        return [self.token(index, True) for index in range(start, self.read_tokens)]

    def tokens(self, with_top: bool = False) -> Iterator[DecodedToken]:
        return (self.token(index, with_top) for index in range(self.generated_tokens))

    def text(self) -> str:
        self._output.check_kept()
        return "".join(self._released)

    def first(self, count: int) -> "tuple[array[int], array[float], str]":
        """The ids, logprobs and text of that many tokens."""
        return self._output.ids[:count], self._output.logprobs[:count], "".join(self._released[:count])

    def mean_logprob(self) -> float:
        self._output.check_kept()
        return sum(self._output.logprobs) / max(self.generated_tokens, 1)

    def prompt_tokens(self, with_top: bool = False) -> Iterator[DecodedToken]:
        """The prompt with its logprobs, or nothing if they were not asked for. Read it after the first token."""
        if self.scored_prompt:
            first = self.scored_prompt.token(0, False)
            first.logprob = None
            yield first
            for index in range(1, len(self.job.prompt)):
                yield self.scored_prompt.token(index, with_top)

    def discard(self, cause: RequestError) -> None:
        self.discarded = True
        self._output.discard(cause)
        self._released.clear()

    def token(self, index: int, with_top: bool) -> DecodedToken:
        token = self._output.token(index, with_top)
        token.released = self._released[index]
        if index + 1 == self.generated_tokens:
            token.finish_reason = self.finish_reason
        return token


def ranked(generations: Sequence[Generation]) -> list[Generation]:
    """The likeliest comes first."""
    return sorted(generations, key=lambda generation: -generation.mean_logprob())


def token_counts(generations: Sequence[Generation]) -> dict[str, int]:
    """As in OpenAI's `usage`, a prompt counts once, however many choices it has."""
    firsts = {id(each.request): each for each in reversed(generations)}.values()
    return {
        "prompt_tokens": sum(len(each.job.prompt) for each in firsts),
        "cached_tokens": sum(each.cached_tokens for each in firsts),
        "generated_tokens": sum(each.generated_tokens for each in generations),
    }
