"""Which replicas the fleet takes, and the limits that they agree on."""

import pytest

from lockstep.proto.control import ReplicaLost, ReplicaReady
from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.settings import BatchLimits
from tests.router.engine.rig import until, with_rig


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
async def test_news_of_an_earlier_start_is_ignored_and_a_smaller_restart_refused(rig):
    fleet = await rig.launch(replicas=2)
    rig.start(0)
    await until(lambda: rig.notices.count(ReplicaReady(0)) == 2)
    fleet.replica_lost(ReplicaLost(0, (rig.doubles[0].address,), "rank 0 crashed"))
    assert fleet.stats()[0].alive
    rig.start(0, {"max_total_tokens": 100})
    assert "room for 100 tokens a request, not 1024" in (await rig.loss()).reason
