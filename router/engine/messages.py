"""What passes between the engine and its caller: a frozen `Job` goes in, and events about it come out."""

import asyncio
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

from lockstep.proto.identity import Identity
from lockstep.proto.sampling import Sampling
from lockstep.router.errors import RequestError
from lockstep.router.scheduling.sequence import Pooling
from lockstep.router.scheduling.sequence import Row as Row
from lockstep.router.scheduling.units import Placement

# A score job computes its prompt and samples nothing. So does a pool job, which ends in a vector.
Kind = Literal["generate", "score", "pool"]
_NO_SAMPLING = Sampling()


class Constraint(Protocol):
    """A grammar's state, and the one object of its caller's that the engine calls. The caller closes it."""

    def advance(self, token_id: int) -> None: ...

    def masks(self, drafts: Sequence[int]) -> asyncio.Future[list[bytes]]:
        """The tokens allowed next, then those allowed after each draft, for as long as the drafts are allowed.

        So between 1 and `len(drafts) + 1` masks, of `ceil(vocab_size / 32)` words each. If the future fails, the
        job fails alone.
        """
        ...

    def close(self) -> None: ...


@dataclass(frozen=True)
class Weights:
    """What an answer is computed with, from its first token to its last."""

    identity: Identity = field(default_factory=Identity)
    adapter: int = 0  # its slot on the shards, or 0

    @property
    def fingerprint(self) -> str:
        return self.identity.fingerprint


@dataclass(frozen=True, eq=False, slots=True, kw_only=True)
class Job:
    """One sequence, checked against the fleet's limits and vocabulary. It outlives any one replica."""

    kind: Kind = "generate"
    prompt: Sequence[int]
    pictures: tuple[Placement, ...] = ()  # in order, each whole within the prompt
    sampling: Sampling = _NO_SAMPLING  # with its seed and prompt length
    max_new_tokens: int = 0  # 0 unless it generates
    pooling: Pooling | None = None  # of a pool job
    weights: Weights = Weights()
    cache_scope: str = ""  # cached prefixes are shared only within it
    eos_ids: Collection[int] = ()
    prompt_logprobs: bool = False
    constraint: Constraint | None = None
    wanted_replica: int | None = None  # taken if it is alive, in place of the balancer's choice

    @property
    def cache_root(self) -> str:
        """The prefix cache's name for its empty prefix."""
        return self.weights.fingerprint + self.cache_scope


@dataclass(slots=True)
class Started:
    """The job was scheduled for the first time."""

    job: Job
    at: float  # by `time.monotonic()`
    cached_tokens: int  # of its prompt


@dataclass(slots=True)
class Moved:
    """The job has gone to another replica than `submit` gave."""

    job: Job
    replica: int


@dataclass(slots=True)
class PromptScores:
    """The next logprobs of `prompt[1:]`. All of them come before the job's first token."""

    job: Job
    rows: Iterable[Row]  # to be read once


@dataclass(slots=True)
class NewTokens:
    """What one step generated: one token, several with speculative decoding, or none at a score job's end."""

    job: Job
    rows: list[Row]
    finish_reason: Literal["length", "eos_token"] | None  # if set, the job has left the engine


@dataclass(slots=True)
class Vector:
    """A pool job's row of `StepResult.vectors`. The job has left the engine."""

    job: Job
    floats: memoryview  # of bytes


@dataclass(slots=True)
class JobFailure:
    """The job has left the engine."""

    job: Job
    error: RequestError


JobEvent = Started | Moved | PromptScores | NewTokens | Vector | JobFailure
Outbox = asyncio.Queue[list[JobEvent]]  # one item for each step
