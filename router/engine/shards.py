"""The ranks of one replica, made to look like one. Every rank's reply is checked, and a failure names its rank."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar, get_args

import grpc

from lockstep.proto import shard_pb2
from lockstep.proto.identity import contrast
from lockstep.router.observability.metrics import Method

_T = TypeVar("_T")
_SERVICE = "/lockstep.shard.Shard/"
_CHANNEL_OPTIONS = (
    ("grpc.enable_http_proxy", 0),  # the secret goes to the shard alone, whatever `https_proxy` says
    ("grpc.use_local_subchannel_pool", 1),  # a restarted shard must not inherit a dead one's back-off
    ("grpc.max_receive_message_length", -1),  # the capacity bounds a result
    ("grpc.http2.bdp_probe", 0),  # its pings wake both ends for nothing
    ("grpc.http2.lookahead_bytes", 1 << 22),  # without the pings, the window does not grow
    ("grpc.enable_retries", 0),  # or it would keep a copy of each step
    ("grpc.enable_channelz", 0),
)


class ShardError(Exception):
    """A rank is dead, stuck or wrong, so its replica is of no more use."""


class _Stream:
    """A call that stays open. gRPC allows one write at a time, so the steps queue here and `send` never waits."""

    def __init__(self, call: grpc.aio.StreamStreamCall[bytes, bytes], on_end: Callable[[str], None]) -> None:
        self.steps, self.results = asyncio.Queue[bytes](), asyncio.Queue[bytes]()
        self.tasks = asyncio.create_task(self._write(call)), asyncio.create_task(self._read(call, on_end))

    async def _write(self, call: grpc.aio.StreamStreamCall[bytes, bytes]) -> None:
        with suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):  # `_read` says why the call ended
            while True:
                await call.write(await self.steps.get())

    async def _read(self, call: grpc.aio.StreamStreamCall[bytes, bytes], on_end: Callable[[str], None]) -> None:
        with suppress(grpc.aio.AioRpcError):
            async for result in call:
                self.results.put_nowait(result)
        on_end(await call.details() or "it ended its stream of steps")


class _Rank:
    def __init__(self, number: int, address: str, metadata: tuple[tuple[str, str], ...]) -> None:
        self.number = number
        self._metadata = metadata
        self._channel = grpc.aio.insecure_channel(address, options=_CHANNEL_OPTIONS)
        self.streams: dict[Method, _Stream] = {}

    async def call(self, name: str, request: Any, reply: type[_T]) -> _T:
        method: Any = self._channel.unary_unary(_SERVICE + name)
        try:
            data = await method(request.SerializeToString(), metadata=self._metadata)
        except grpc.aio.AioRpcError as error:
            raise ShardError(f"rank {self.number} failed in {name}: {error.details()}") from None
        return reply.FromString(data)  # type: ignore[attr-defined]

    def open_streams(self, on_failure: Callable[[ShardError], None]) -> None:
        def on_end(reason: str) -> None:
            on_failure(ShardError(f"rank {self.number} failed: {reason}"))

        for method in get_args(Method):
            start: Any = self._channel.stream_stream(_SERVICE + method.title())
            self.streams[method] = _Stream(start(metadata=self._metadata), on_end)

    async def receive(self, method: Method, number: int) -> shard_pb2.StepResult:
        result = shard_pb2.StepResult.FromString(await self.streams[method].results.get())
        if result.number != number:
            raise ShardError(f"rank {self.number} answered step {result.number} instead of step {number}")
        return result

    async def close(self) -> None:
        for stream in self.streams.values():
            for task in stream.tasks:
                task.cancel()
        await self._channel.close()


class Shards:
    def __init__(self, addresses: Sequence[str], instance_id: str, secret: str | None) -> None:
        metadata = (("lockstep-instance", instance_id), *([("lockstep-secret", secret)] if secret else []))
        self._ranks = [_Rank(number, address, metadata) for number, address in enumerate(addresses)]
        self._failures: asyncio.Queue[ShardError] = asyncio.Queue()

    async def describe(self) -> shard_pb2.InfoResponse:
        """Rank 0's description with the smallest capacity, once every rank is known to be the right one."""
        infos = await self._call_all("Info", shard_pb2.InfoRequest(), shard_pb2.InfoResponse)
        for number, info in enumerate(infos):
            if (info.rank, info.world_size) != (number, len(infos)):
                raise ShardError(f"rank {number} of {len(infos)} says it is rank {info.rank} of {info.world_size}")
            if differing := contrast(info.identity, infos[0].identity):
                raise ShardError(
                    f"rank {number} would compute other bits than rank 0 ({differing}): "
                    "give every rank the same model, flags and kind of device"
                )
        for field in shard_pb2.Capacity.DESCRIPTOR.fields:
            setattr(infos[0].capacity, field.name, min(getattr(info.capacity, field.name) for info in infos))
        return infos[0]

    async def warm_up(self, capacity: shard_pb2.Capacity) -> shard_pb2.WarmupResponse:
        """Gives the speed of the slowest rank, and opens the streams of steps."""
        speeds = await self._call_all("Warmup", shard_pb2.WarmupRequest(capacity=capacity), shard_pb2.WarmupResponse)
        for rank in self._ranks:
            rank.open_streams(self._failures.put_nowait)
        return shard_pb2.WarmupResponse(
            prefill_tokens_per_second=min(speed.prefill_tokens_per_second for speed in speeds),
            free_rows=min(speed.free_rows for speed in speeds),
            draft_cost=min(speed.draft_cost for speed in speeds),
            stage_seconds_linear=max(speed.stage_seconds_linear for speed in speeds),
            stage_seconds_quadratic=max(speed.stage_seconds_quadratic for speed in speeds),
        )

    async def stage(self, change: shard_pb2.Change) -> shard_pb2.Staged:
        return _agreed(change, await self._call_all("Stage", change, shard_pb2.Staged))

    async def apply(self, change: shard_pb2.Change) -> shard_pb2.Staged:
        return _agreed(change, await self._call_all("Apply", change, shard_pb2.Staged))

    def give_up(self, error: ShardError) -> None:
        self._failures.put_nowait(error)

    def send(self, method: Method, step: bytes) -> None:
        for rank in self._ranks:
            rank.streams[method].steps.put_nowait(step)

    async def receive(self, method: Method, number: int) -> shard_pb2.StepResult:
        """Waits for every rank, for ever if one has failed: `raise_on_disconnect` must be running beside it."""
        results = [await rank.receive(method, number) for rank in self._ranks]
        results[0].can_draft = all(result.can_draft for result in results)
        return results[0]

    def has_result(self) -> bool:
        return any(not stream.results.empty() for stream in self._ranks[0].streams.values())

    async def raise_on_disconnect(self) -> None:
        raise await self._failures.get()

    async def progress(self, patience_s: float) -> list[int]:
        """How many steps each rank has started. Raises if one does not answer."""
        request = shard_pb2.HealthRequest()
        calls = [asyncio.create_task(rank.call("Health", request, shard_pb2.HealthResponse)) for rank in self._ranks]
        try:
            # In two halves, so that it does not count against a rank if this process was itself suspended.
            for _ in range(2):
                _, pending = await asyncio.wait(calls, timeout=patience_s / 2)
                if not pending:
                    return [reply.steps_started for reply in await asyncio.gather(*calls)]
            silent = [number for number, call in enumerate(calls) if call in pending]
            raise ShardError(f"{name_ranks(silent)} stuck: no answer to a health check in {patience_s:g} s")
        finally:
            for call in calls:
                if not call.cancel() and not call.cancelled():
                    call.exception()  # only the first failure is reported

    async def close(self) -> None:
        await asyncio.gather(*(rank.close() for rank in self._ranks))

    async def _call_all(self, name: str, request: Any, reply: type[_T]) -> list[_T]:
        return await asyncio.gather(*(rank.call(name, request, reply) for rank in self._ranks))


def _agreed(change: shard_pb2.Change, replies: Sequence[shard_pb2.Staged]) -> shard_pb2.Staged:
    if refused := next((reply for reply in replies if reply.refusal), None):
        return refused
    if len({reply.digest for reply in replies}) > 1:
        return shard_pb2.Staged(refusal=f"the ranks see different files in {change.folder}; copy it to every node")
    return replies[0]


def name_ranks(numbers: Sequence[int]) -> str:
    """The start of a sentence: "rank 1 is", "rank 0 and rank 2 are"."""
    return " and ".join(f"rank {number}" for number in numbers) + (" is" if len(numbers) == 1 else " are")
