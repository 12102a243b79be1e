"""The engine against shard doubles over real gRPC, with stand-ins for its caller and the launcher."""

import asyncio
import functools
import itertools
import random
import weakref
from unittest import mock

import uvloop

from lockstep.proto.control import ReplicaLost, ReplicaStarted
from lockstep.proto.sampling import Sampling
from lockstep.proto.settings import ModelSettings, RouterSettings
from lockstep.router.engine.fleet import Fleet
from lockstep.router.engine.messages import Job, JobFailure, Moved, PromptScores, Started
from lockstep.router.observability.metrics import Metrics
from tests.router.engine.calls import calls_ended
from tests.router.engine.doubles import INSTANCE, VOCAB_SIZE, ShardDouble, lone_answer, lone_scores, masks_after

CLIENTS = weakref.WeakValueDictionary()  # by job


async def until(condition):
    while not (result := condition()):
        await asyncio.sleep(0.005)
    return result


class Client:
    """Submits a job, is its grammar, and takes its messages. With `stop_at` it aborts, as a stop string would."""

    def __init__(self, fleet, length, count, seed, *, stop_at=None, constrained=False, scored=False, top_n=0, **job):
        self.prompt = random.Random(seed).choices(range(VOCAB_SIZE), k=length)
        self.expected = lone_answer(self.prompt, stop_at or count, seed, constrained, 0, job.get("pictures", ()))
        self.answer, self.tops, self.scores, self.errors, self.finish_reason = [], [], [], [], None
        self._stop_at, self._last_token = stop_at, self.prompt[-1]
        self.job = Job(
            prompt=self.prompt,
            sampling=Sampling(seed=seed, prompt_length=length, top_n=top_n),
            max_new_tokens=count,
            prompt_logprobs=scored,
            constraint=self if constrained else None,
            **job,
        )
        CLIENTS[self.job] = self
        self.cached_tokens = None
        self.replicas = [fleet.submit(self.job)] if fleet else []

    def take(self, fleet, message):
        assert not (self.errors or self.finish_reason), "a message after the last"
        if isinstance(message, JobFailure):
            self.errors.append(message.error)
        elif isinstance(message, Started):
            assert self.cached_tokens is None, "it started twice"
            self.cached_tokens = message.cached_tokens
        elif isinstance(message, Moved):
            self.replicas.append(message.replica)
        elif isinstance(message, PromptScores):
            assert not self.answer
            self.scores += message.rows
        else:
            self.finish_reason = message.finish_reason
            self.answer = [*self.answer, *(row[:2] for row in message.rows)][: self._stop_at]
            self.tops += [list(row[2]) for row in message.rows]
            if len(self.answer) == self._stop_at:
                fleet.abort(self.job)

    def advance(self, token):
        self._last_token = token

    def masks(self, drafts):
        return asyncio.create_task(self.compute_masks(drafts))

    async def compute_masks(self, drafts):
        return masks_after(self._last_token, drafts)

    async def check(self):
        await until(lambda: self.errors or len(self.answer) >= len(self.expected))
        assert (self.errors, self.answer) == ([], self.expected)
        if self.job.prompt_logprobs:
            assert [logprob for _, logprob, _ in self.scores] == lone_scores(self.prompt)

    async def error(self):
        (error,) = await until(lambda: self.errors)
        assert self.answer == self.expected[: len(self.answer)]
        return error


class Rig:
    """Stands in for the launcher."""

    def __init__(self, folder):
        self.notices = []
        self.doubles = []
        self.metrics = mock.create_autospec(Metrics, instance=True)
        self.fleet = None
        self._paths = (f"{folder}/{number}" for number in itertools.count())

    def open(self, **settings):
        settings = {"instance_id": INSTANCE, "model": ModelSettings(model_id="", path=""), **settings}
        self.fleet = Fleet(RouterSettings(**settings), self.notices.append, self.metrics)
        self.reading = asyncio.create_task(self._read())

    async def _read(self):
        while True:
            for message in await self.fleet.receive():
                if client := CLIENTS.get(message.job):
                    client.take(self.fleet, message)

    def start(self, replica, *ranks):
        """Each rank is the keywords of its double."""
        ranks = ranks or [{}]
        doubles = [ShardDouble(next(self._paths), rank, len(ranks), **options) for rank, options in enumerate(ranks)]
        self.doubles += doubles
        self.fleet.replica_started(ReplicaStarted(replica, tuple(double.address for double in doubles)))
        return doubles

    async def launch(self, replicas=1, shards=1, double=(), **settings):
        self.open(num_replicas=replicas, num_shards=shards, **settings)
        for replica in range(replicas):
            self.start(replica, *[dict(double)] * shards)
        await self.fleet.ready()
        return self.fleet

    async def loss(self):
        return (await until(lambda: [notice for notice in self.notices if isinstance(notice, ReplicaLost)]))[-1]

    async def idle(self):
        await until(
            lambda: not any(stats.running or stats.waiting or stats.used_blocks for stats in self.fleet.stats())
        )


def with_rig(test):
    """Runs an async test, which gets a Rig. Nothing may reach the event loop's exception handler."""

    async def run(rig, parameters):
        unhandled = []
        asyncio.get_running_loop().set_exception_handler(lambda _, context: unhandled.append(context))
        try:
            async with asyncio.timeout(180):
                await test(rig, **parameters)
        finally:
            assert rig.reading.cancel(), rig.reading.exception()
            await rig.fleet.close()
            for double in rig.doubles:
                double.kill()
            await calls_ended()
        assert not unhandled

    @functools.wraps(test)
    def wrapper(rig, **parameters):
        uvloop.run(run(rig, parameters))

    return wrapper


def mixed_clients(fleet, count):
    return [
        Client(
            fleet,
            length=5 + 23 * (seed % 7),
            count=60,
            seed=seed,
            stop_at=45 if seed % 2 else None,
            constrained=seed % 3 == 1,
            scored=seed % 4 == 2,
        )
        for seed in range(count)
    ]
