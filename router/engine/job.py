"""A request as the engine sees it: token ids in, token ids out. It outlives any one replica."""

from asyncio import Future
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from lockstep.proto.sampling import Sampling
from lockstep.router.engine.scores import Scores, Top
from lockstep.router.errors import RequestError


class Constraint(Protocol):
    """A grammar's state. The job's listener advances it; the engine only looks ahead."""

    def masks(self, drafts: Sequence[int]) -> Future[list[bytes]]:
        """The tokens allowed next, then those allowed after each draft, for as long as the drafts are allowed.

        So between 1 and `len(drafts) + 1` masks, of `ceil(vocab_size / 32)` words each. If the future fails, the
        job fails alone.
        """
        ...


@dataclass(eq=False, slots=True, kw_only=True)
class Job:
    """The caller has checked it against the fleet's `max_total_tokens` and vocabulary. `max_new_tokens` is not 0."""

    prompt: Sequence[int]
    sampling: Sampling  # with its seed and prompt length
    max_new_tokens: int
    # Gets each token's id, logprob and top list, exactly once, and returns whether it was the last. The engine releases
    # the job after a last token, or after `max_new_tokens`. If it raises, the job fails alone.
    on_token: Callable[[int, float, Top], bool]
    on_error: Callable[[RequestError], None]  # at most once, and the job is already released
    prompt_logprobs: bool = False
    constraint: Constraint | None = None
    wanted_replica: int | None = None  # taken if it is alive, in place of the balancer's choice

    # The engine fills in the rest.
    scores: Scores = field(init=False)  # of `prompt[1:]`, complete before the first token
    replica: int | None = None  # set by `submit` if one is alive, and again by a failover
    cached_tokens: int = 0  # of the prompt, when it was first scheduled
    started_at: float | None = None  # `time.monotonic()` when it was first scheduled
    deaths: int = 0  # of replicas that were computing it
    resume_from: Sequence[int] = ()  # the prompt and the output so far, as the last of those left them
    masking: Future[list[bytes]] | None = None  # the call for its next token's masks, which a failover carries along

    def __post_init__(self) -> None:
        self.scores = Scores(self.sampling.top_n)
