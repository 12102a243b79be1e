"""The engine against shard doubles, over real gRPC."""

import asyncio
import functools
import itertools
import random
import tempfile
import weakref
from unittest import mock

import pytest
import uvloop

from lockstep.proto import shard_pb2
from lockstep.proto.control import ReplicaLost, ReplicaReady, ReplicaStarted
from lockstep.proto.identity import Identity
from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.sampling import Sampling
from lockstep.proto.settings import BatchLimits, ModelSettings, RouterSettings
from lockstep.router.engine.fleet import Fleet
from lockstep.router.engine.messages import Job, JobFailure, Moved, PromptScores, Started, Weights
from lockstep.router.errors import GenerationError, Unavailable
from lockstep.router.observability.metrics import Metrics
from tests.router.engine.doubles import INSTANCE, VOCAB_SIZE, ShardDouble, ints, lone_answer, lone_scores, masks_after

CLIENTS = weakref.WeakValueDictionary()  # by job


async def until(condition):
    while not (result := condition()):
        await asyncio.sleep(0.005)
    return result


class Client:
    """Submits a job, is its grammar, and takes its messages. With `stop_at` it aborts, as a stop string would."""

    def __init__(self, fleet, length, count, seed, *, stop_at=None, constrained=False, scored=False, top_n=0, **job):
        self.prompt = random.Random(seed).choices(range(VOCAB_SIZE), k=length)
        self.expected = lone_answer(self.prompt, stop_at or count, seed, constrained)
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
        assert not unhandled

    @functools.wraps(test)
    def wrapper(rig, **parameters):
        uvloop.run(run(rig, parameters))

    return wrapper


@pytest.fixture
def rig():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # a socket's path must be short
        yield Rig(folder)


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


@pytest.mark.parametrize(("shards", "speculate", "speed"), [(1, 0, 1e6), (3, 4, 1e6), (1, 2, 300)])
@with_rig
async def test_mixed_jobs_get_their_lone_answers_in_a_small_pool(rig, shards, speculate, speed):
    fleet = await rig.launch(
        shards=shards, double={"num_blocks": 25, "speed": speed}, limits=BatchLimits(speculate=speculate)
    )
    for client in mixed_clients(fleet, 12):
        await client.check()
    await rig.idle()
    assert rig.notices == [ReplicaReady(0)]
    assert all(double.steps == rig.doubles[0].steps for double in rig.doubles)
    assert rig.metrics.drafts_checked.called == bool(speculate)


@with_rig
async def test_prompts_go_by_prefill_and_the_rest_by_decode_one_step_ahead(rig):
    await Client(await rig.launch(), 100, 4, seed=0).check()
    await rig.idle()
    steps = [(method, ints(step.token_ids)[-1] < 0) for method, step in rig.doubles[0].steps]
    assert steps == [("prefill", False)] * 2 + [("decode", True)] * 3


@with_rig
async def test_a_step_planned_late_is_still_sent_while_the_one_before_runs(rig):
    fleet = await rig.launch(double={"speed": 450})
    rig.doubles[0].stop_at(0)
    client = Client(fleet, 30, 4, seed=0)
    await until(lambda: rig.metrics.step_planned.call_count == 2)
    rig.doubles[0].stop_at(None)
    await client.check()


@with_rig
async def test_top_lists_and_cached_tokens_reach_the_caller(rig):
    fleet = await rig.launch()
    first, plain = Client(fleet, 40, 5, seed=0, top_n=3, scored=True), Client(fleet, 10, 5, seed=1)
    await first.check()
    await plain.check()
    assert first.tops == [[(token, logprob), (-1, logprob), (-1, logprob)] for token, logprob in first.answer]
    assert [top[0][0] for _, _, top in first.scores] == first.prompt[1:]
    assert plain.tops == [[]] * 5
    again = Client(fleet, 40, 5, seed=0)
    await again.check()
    assert (first.cached_tokens, again.cached_tokens) == (0, 32)


@pytest.mark.parametrize("speculate", [0, 4])
@with_rig
async def test_a_job_ends_at_its_first_eos_and_an_eos_at_the_limit_is_length(rig, speculate):
    fleet = await rig.launch(limits=BatchLimits(speculate=speculate))
    for seed in range(12):
        ids = [token for token, _ in Client(None, 60, 30, seed).expected]
        eos = max(set(ids), key=ids.index)
        for count, reason in [(40, "eos_token"), (ids.index(eos) + 1, "length")]:
            client = Client(fleet, 60, count, seed, eos_ids={eos})
            assert await until(lambda client=client: client.finish_reason) == reason
            assert [token for token, _ in client.answer] == ids[: ids.index(eos) + 1]
    await rig.idle()


@with_rig
async def test_the_smallest_rank_sets_the_capacity(rig):
    rig.open(num_replicas=2, num_shards=2, limits=BatchLimits(max_batch_size=5))
    small = rig.start(0, {"num_blocks": 33}, {"max_step_tokens": 48})
    large = rig.start(1, {}, {})
    info = await rig.fleet.ready()
    assert [(double.warmed_with.num_blocks, double.warmed_with.max_step_tokens) for double in small] == [(33, 48)] * 2
    assert large[0].warmed_with.num_blocks == 257
    assert (info.max_input_tokens, info.max_total_tokens, info.max_batch_size) == (511, 512, 5)
    assert rig.fleet.max_jobs == 256


@pytest.mark.parametrize(
    ("settings", "replicas", "message"),
    [
        (
            {},
            [[{}, {"weights": "other"}]],
            "rank 1 would compute other bits than rank 0 .weights: other against double",
        ),
        ({"num_replicas": 2}, [[{}], [{"weights": "other"}]], "other bits than the other replicas"),
        ({"instance_id": "another"}, [[{}]], "rank 0 failed in Info: this shard belongs to another launch"),
    ],
)
@with_rig
async def test_a_wrong_shard_fails_the_launch(rig, settings, replicas, message):
    rig.open(**settings)
    for replica, ranks in enumerate(replicas):
        rig.start(replica, *ranks)
    with pytest.raises(StartupError, match=message):
        await rig.fleet.ready()


@with_rig
async def test_aborted_jobs_hear_nothing_more_and_queued_ones_never_run(rig):
    fleet = await rig.launch(limits=BatchLimits(max_batch_size=1))
    (double,) = rig.doubles
    double.stop_at(5)
    clients = [Client(fleet, 10, 500 if seed == 0 else 5, seed) for seed in range(6)]
    await until(lambda: len(clients[0].answer) == 5)
    for client in clients * 2:
        fleet.abort(client.job)
    double.stop_at(None)
    await rig.idle()
    assert [len(client.answer) for client in clients] == [5, 0, 0, 0, 0, 0]
    assert len(double.steps) <= 7


@with_rig
async def test_a_failing_grammar_fails_alone_and_a_slow_one_stalls_nobody(rig):
    fleet = await rig.launch()
    grammar, slow = (Client(None, 10, 30, seed, constrained=True) for seed in range(2))
    grammar.compute_masks = mock.AsyncMock(side_effect=ValueError("grammar"))
    go = asyncio.Event()

    async def late_masks(drafts):
        await go.wait()
        return await Client.compute_masks(slow, drafts)

    slow.compute_masks = late_masks
    for client in (grammar, slow):
        fleet.submit(client.job)
    await Client(fleet, 10, 30, seed=4, constrained=True).check()
    assert "grammar" in str(await grammar.error())
    assert not slow.answer
    go.set()
    await slow.check()
    await rig.idle()


@pytest.mark.parametrize("speculate", [0, 4])
@pytest.mark.parametrize("step", [0, 2, 9])
@with_rig
async def test_jobs_resume_on_another_replica_with_the_same_tokens(rig, step, speculate):
    fleet = await rig.launch(replicas=2, shards=2, limits=BatchLimits(speculate=speculate))
    doomed = rig.doubles[1]
    doomed.stop_at(step)
    clients = mixed_clients(fleet, 16)
    assert sum(client.replicas[0] == 0 for client in clients) == 8
    await until(lambda: doomed.held)
    doomed.kill()
    for client in clients:
        await client.check()
    assert {tuple(client.replicas) for client in clients} == {(0, 1), (1,)}
    loss = await rig.loss()
    assert (loss.replica, loss.reason[:6]) == (0, "rank 1")
    assert [stats.alive for stats in fleet.stats()] == [False, True]
    assert fleet.healthy
    assert fleet.max_jobs == 128


@with_rig
async def test_a_job_fails_at_its_second_death_and_one_that_only_queued_does_not(rig):
    fleet = await rig.launch(replicas=2, limits=BatchLimits(max_batch_size=1))
    for double in rig.doubles:
        double.stop_at(3)
    client = Client(fleet, 10, 50, seed=0)
    first, second = rig.doubles[client.replicas[0]], rig.doubles[1 - client.replicas[0]]
    await until(lambda: len(client.answer) == 3)
    first.kill()
    await until(lambda: len(client.answer) == 6)
    queued = Client(fleet, 10, 5, seed=1)
    second.kill()
    error = await client.error()
    assert isinstance(error, GenerationError) and "second" in str(error)
    assert not fleet.healthy
    rig.start(0)
    await queued.check()
    assert fleet.healthy


@with_rig
async def test_with_no_live_replica_a_job_waits_to_its_deadline(rig):
    fleet = await rig.launch(replicas=2, replica_wait_s=0.05)
    for replica, double in enumerate(rig.doubles):
        fleet.replica_lost(ReplicaLost(replica, (double.address,), "rank 0 crashed"))
    gone, waiting = Client(fleet, 10, 5, seed=0), Client(fleet, 10, 5, seed=1)
    fleet.abort(gone.job)
    assert not waiting.errors
    assert isinstance(await waiting.error(), Unavailable)
    assert not gone.errors


@with_rig
async def test_news_of_an_earlier_start_is_ignored_and_a_smaller_restart_refused(rig):
    fleet = await rig.launch(replicas=2)
    rig.start(0)
    await until(lambda: rig.notices.count(ReplicaReady(0)) == 2)
    fleet.replica_lost(ReplicaLost(0, (rig.doubles[0].address,), "rank 0 crashed"))
    assert fleet.stats()[0].alive
    rig.start(0, {"max_total_tokens": 100})
    assert "room for 100 tokens a request, not 1024" in (await rig.loss()).reason


@with_rig
async def test_the_death_of_a_lone_replica_fails_every_job(rig):
    fleet = await rig.launch(limits=BatchLimits(max_batch_size=1))
    rig.doubles[0].stop_at(3)
    running, queued = Client(fleet, 10, 50, seed=0), Client(fleet, 10, 50, seed=1)
    await until(lambda: running.answer)
    rig.doubles[0].kill()
    for client in (running, queued):
        assert "rank 0" in str(await client.error())
    assert isinstance(await Client(fleet, 10, 5, seed=2).error(), Unavailable)


@with_rig
async def test_an_idle_rank_that_dies_is_named(rig):
    await rig.launch(shards=3)
    rig.doubles[2].kill()
    assert (await rig.loss()).reason.startswith("rank 2 failed")


@with_rig
async def test_an_idle_rank_that_freezes_is_named(rig):
    fleet = await rig.launch(shards=2, step_timeout_s=2)
    rig.doubles[1].responsive.clear()
    assert "rank 1 is stuck: no answer" in (await rig.loss()).reason
    assert not fleet.healthy


@with_rig
async def test_the_rank_that_is_behind_at_a_step_deadline_is_named(rig):
    fleet = await rig.launch(shards=3, step_timeout_s=2)
    rig.doubles[1].stop_at(0)
    error = await Client(fleet, 10, 50, seed=0).error()
    assert "rank 1 is stuck; step 0 passed its deadline of 2 s" in str(error)
    rig.metrics.step_failed.assert_any_call("prefill")


@pytest.mark.parametrize(
    ("rank", "wrong", "message"),
    [(1, {"number": 7}, "rank 1 answered step 7 instead of step 0"), (0, {}, "rank 0 gave 0 rows for step 0, not 1")],
)
@with_rig
async def test_a_wrong_reply_from_any_rank_ends_the_replica(rig, rank, wrong, message):
    fleet = await rig.launch(shards=2)
    rig.doubles[rank].tamper = lambda _: shard_pb2.StepResult(**wrong)
    assert message in str(await Client(fleet, 10, 5, seed=0).error())


@pytest.mark.parametrize("slot", [0, 1])
@with_rig
async def test_weights_do_not_change_under_the_queued_step_of_a_job_that_has_left(rig, slot):
    fleet = await rig.launch()
    (double,) = rig.doubles

    def submit():
        return Client(fleet, 200, 4, seed=0, weights=Weights(Identity(weights="first"), slot))

    async def load(weights):
        await fleet.loaded.apply(await fleet.loaded.stage(shard_pb2.Change(folder=str(weights), slot=slot)))

    double.stop_at(1)
    leaver = submit()
    await until(lambda: double.held)
    fleet.abort(leaver.job)
    loading = asyncio.create_task(load(7))
    await asyncio.wait([loading], timeout=0.3)
    double.stop_at(None)
    await loading
    await rig.idle()
    await load(0)
    again = submit()
    await again.check()
    assert again.cached_tokens > 64
