"""Ranks that die, freeze or answer wrongly, and what becomes of their jobs."""

import pytest

from lockstep.proto import shard_pb2
from lockstep.proto.control import ReplicaLost
from lockstep.proto.settings import BatchLimits
from lockstep.router.errors import GenerationError, Unavailable
from tests.router.engine.rig import Client, mixed_clients, until, with_rig
from tests.router.engine.towers import lay_out, unit_of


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


def showing(fleet, colour):
    """Its first steps only run the tower, a stage in each."""
    return Client(fleet, 70, 5, seed=0, pictures=lay_out([unit_of(colour, 8, 8)], "grid")[1])


@with_rig
async def test_pictures_of_one_size_go_to_different_replicas_and_return_to_them(rig):
    fleet = await rig.launch(replicas=2)
    clients = [showing(fleet, colour) for colour in (0, 1, 1, 0)]
    for client in clients:
        await client.check()
    assert [client.replicas for client in clients] in ([[0], [1], [1], [0]], [[1], [0], [0], [1]])
    assert [client.cached_tokens for client in clients] == [0, 0, 64, 64]


@pytest.mark.parametrize("deaths", [1, 2])
@with_rig
async def test_a_unit_under_way_starts_again_elsewhere_and_counts_the_death(rig, deaths):
    fleet = await rig.launch(replicas=2)
    for double in rig.doubles:
        double.stop_at(2)
    client = showing(fleet, 0)
    first, second = rig.doubles[client.replicas[0]], rig.doubles[1 - client.replicas[0]]
    await until(lambda: first.held)
    assert [(method, step.token_ids) for method, step in first.steps] == [("prefill", b"")] * 2
    first.kill()
    await until(lambda: second.held)
    if deaths == 1:
        second.stop_at(None)
        await client.check()
    else:
        second.kill()
        assert "second" in str(await client.error())


@with_rig
async def test_with_no_live_replica_a_job_waits_to_its_deadline(rig):
    fleet = await rig.launch(replicas=2, replica_wait_s=0.05)
    for replica, double in enumerate(rig.doubles):
        fleet.replica_lost(ReplicaLost(replica, (double.address,), "rank 0 crashed"))
    gone, waiting = Client(fleet, 10, 5, seed=0), Client(fleet, 10, 5, seed=1)
    fleet.abort(gone.job)
    assert not waiting.errors and fleet.parked == 1
    assert isinstance(await waiting.error(), Unavailable)
    assert not gone.errors and not fleet.parked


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
