"""One call of a client, from its arrival to its last byte: what it holds, and how an API waits for its output."""

import asyncio
import datetime
import secrets
import time
from collections.abc import AsyncIterator

from lockstep.proto.results import Replay
from lockstep.router.errors import RequestError
from lockstep.router.observability.metrics import Summary
from lockstep.router.observability.reporter import Origin
from lockstep.router.recording.recorder import Take
from lockstep.router.requests.caller import Caller
from lockstep.router.requests.gathering import Gathering
from lockstep.router.requests.generation import Generation
from lockstep.router.requests.memory_budget import Hold
from lockstep.router.requests.request import DecodedToken


class Ticket:
    """`Streams.open` makes one, and `Streams.close` is the one way out for an answer, a failure and a disconnect."""

    def __init__(self, origin: Origin, caller: Caller, hold: Hold) -> None:
        self.origin = origin
        self.caller = caller
        self.hold = hold
        self.id = secrets.token_hex(12)  # an API may give it a prefix, and the log has it as the reply does
        self.arrived_at = time.monotonic()
        self.wanted_replica: int | None = None
        self.template_date: datetime.date | None = None  # the day that its chat template was given
        self.take: Take | None = None  # if it is being recorded
        self.replay: Replay | None = None
        self.fetched: dict[str, str] = {}  # a digest of each image that came from a URL, by its field
        self.keepers = 1  # how many calls of `Streams.close` it takes; a generate.v3 batch outlives its call
        self.checked = False  # it got as far as admission
        self.slots = 0  # of --max-concurrent-requests
        self.generations: list[Generation] = []
        self.gathering: Gathering | None = None  # in place of those, if it embeds, reranks or classifies
        self.error: RequestError | None = None  # the first failure, which ends all its generations
        self.ended = asyncio.Event()  # every generation has
        self._waiters: list[asyncio.Future[None]] = []

    @property
    def seed(self) -> int | None:
        """The one that repeats the whole call. None if it is greedy, or if several prompts each drew their own."""
        seeds = {each.seed for each in self.generations if each.index == 0}
        return seeds.pop() if len(seeds) == 1 else None

    @property
    def fingerprint(self) -> str:
        """Of the weights that it has started on."""
        return self.generations[0].job.weights.fingerprint

    async def finished(self) -> list[Generation]:
        await self.ended.wait()
        if self.error:
            raise self.error
        return self.generations

    async def stream(self) -> AsyncIterator[list[tuple[int, list[DecodedToken]]]]:
        """Each item has the new tokens of the generations that have any, by their place in `generations`."""
        while True:
            ready = []
            for index, generation in enumerate(self.generations):
                if generation.read_tokens < generation.generated_tokens and (tokens := generation.read()):
                    ready.append((index, tokens))
            if ready:
                yield ready
            elif self.error:
                raise self.error
            elif not self.slots:
                return
            else:
                await self.changed()

    def changed(self) -> asyncio.Future[None]:
        """Resolved by the next `wake`. A stream waits for each token, and this is lighter than an `asyncio.Event`."""
        self._waiters.append(waiter := asyncio.get_running_loop().create_future())
        return waiter

    def wake(self) -> None:
        """There are new tokens, or a generation has ended."""
        while self._waiters:
            if not (waiter := self._waiters.pop()).done():
                waiter.set_result(None)

    def summary(self, generation: Generation) -> Summary:
        """Of one that has ended."""
        job, ended_at, first_token_at = generation.job, generation.ended_at, generation.first_token_at
        assert ended_at is not None
        started_at = generation.started_at or ended_at
        return Summary(
            prompt_tokens=len(job.prompt),
            max_new_tokens=job.max_new_tokens,
            generated_tokens=generation.generated_tokens,
            cached_tokens=generation.cached_tokens,
            replica=generation.replica,
            validation_s=generation.submitted_at - self.arrived_at,
            queue_s=started_at - generation.submitted_at,
            inference_s=ended_at - started_at,
            first_token_s=first_token_at and first_token_at - self.arrived_at,
            finish_reason=generation.finish_reason,
        )
