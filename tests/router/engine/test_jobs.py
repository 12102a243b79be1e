"""Jobs on a healthy replica: their steps, events and ends."""

import asyncio
from unittest import mock

import pytest

from lockstep.proto import shard_pb2
from lockstep.proto.control import ReplicaReady
from lockstep.proto.identity import Identity
from lockstep.proto.sampling import BLOCK_TOKENS
from lockstep.proto.settings import BatchLimits
from lockstep.router.engine.messages import Weights
from tests.router.engine.doubles import ints
from tests.router.engine.rig import Client, mixed_clients, until, with_rig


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


@pytest.mark.parametrize("length", [1, 2, 33, 150])
@pytest.mark.parametrize("scored", [True, False])
@with_rig
async def test_a_score_job_computes_its_prompt_and_samples_nothing(rig, length, scored):
    fleet = await rig.launch()
    client = Client(fleet, length, 0, seed=0, scored=scored, constrained=True, kind="score")
    assert await until(lambda: client.finish_reason) == "length"
    await client.check()
    await rig.idle()
    assert not any(any(ints(step.sampled_rows)) for _, step in rig.doubles[0].steps)
    later = Client(fleet, length, 3, seed=0)
    await later.check()
    assert later.cached_tokens == (length - 1) // BLOCK_TOKENS * BLOCK_TOKENS
