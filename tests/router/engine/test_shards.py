"""The streams of steps, against a shard that gives each step's tokens back."""

import asyncio
import random
import tempfile

import grpc
import pytest
import uvloop

from lockstep.proto import shard_pb2
from lockstep.router.engine.shards import ShardError, Shards
from tests.router.engine.calls import calls_ended
from tests.router.engine.doubles import INSTANCE, ShardDouble


class Echo(ShardDouble):
    def Decode(self, steps, context):
        for step in steps:
            if step.token_ids == b"refuse":
                context.abort(grpc.StatusCode.INVALID_ARGUMENT, "a bad step, 100% é")
            if step.token_ids == b"end":
                return
            yield shard_pb2.StepResult(number=step.number, token_ids=step.token_ids * 2)


def converse(payloads, then):
    async def run(double):
        shards = Shards([double.address], INSTANCE, None)
        try:
            await shards.warm_up(double.info.capacity)
            for number, payload in enumerate(payloads):
                shards.send("decode", shard_pb2.Step(number=number, token_ids=payload).SerializeToString())
            await asyncio.wait_for(then(shards), 120)
        finally:
            await shards.close()
            await calls_ended()

    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # a socket's path must be short
        double = Echo(f"{folder}/shard")
        try:
            uvloop.run(run(double))
        finally:
            double.kill()


def test_steps_that_are_sent_at_once_are_answered_whole_and_in_order():
    payloads = [random.Random(size).randbytes(size) for size in (0, 1, 3 << 20, *range(50), 3 << 20)]

    async def read(shards):
        for number, payload in enumerate(payloads):
            assert (await shards.receive("decode", number)).token_ids == payload * 2

    converse(payloads, read)


@pytest.mark.parametrize(
    ("payload", "reason"), [(b"refuse", "a bad step, 100% é"), (b"end", "it ended its stream of steps")]
)
def test_a_stream_that_ends_names_its_rank_and_the_reason(payload, reason):
    with pytest.raises(ShardError, match=f"^rank 0 failed: {reason}$"):
        converse([payload], Shards.raise_on_disconnect)


def test_a_stream_that_ends_under_a_write_names_its_rank():
    """grpc.aio then puts an error of its own in place of the shard's reason."""
    with pytest.raises(ShardError, match=r"^rank 0 failed: "):
        converse([b"refuse", *[b"more"] * 500], Shards.raise_on_disconnect)
