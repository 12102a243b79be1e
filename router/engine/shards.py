"""The ranks of one replica, made to look like one. Every rank's reply is checked, and a failure names its rank."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

import grpc

from lockstep.proto import shard_pb2
from lockstep.router.engine.reports import Method

_T = TypeVar("_T")
_SERVICE = "/lockstep.shard.Shard/"
_CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),  # the secret goes to the shard alone, whatever `https_proxy` says
    ("grpc.use_local_subchannel_pool", 1),  # a restarted shard must not inherit a dead one's back-off
    # These cost time on every message.
    ("grpc.enable_retries", 0),
    ("grpc.enable_channelz", 0),
    ("grpc.http2.bdp_probe", 0),
    # Results are read only between sends, so a shard must be able to write one without waiting for its reader.
    ("grpc.http2.lookahead_bytes", 1 << 28),
)


class ShardError(Exception):
    """A rank is dead, stuck or wrong, so its replica is of no more use."""


class _Rank:
    def __init__(self, number: int, address: str, metadata: tuple[tuple[str, str], ...]) -> None:
        self.number = number
        self.channel = grpc.aio.insecure_channel(address, options=_CHANNEL_OPTIONS)
        self.streams: dict[Method, Any] = {}
        self._metadata = metadata

    async def call(self, name: str, request: Any, reply: type[_T]) -> _T:
        method: Any = self.channel.unary_unary(_SERVICE + name)
        try:
            data = await method(request.SerializeToString(), metadata=self._metadata)
        except grpc.aio.AioRpcError as error:
            raise ShardError(f"rank {self.number} failed in {name}: {error.details()}") from None
        return reply.FromString(data)  # type: ignore[attr-defined]

    def open(self, method: Method, on_end: Callable[[Any], None]) -> None:
        self.streams[method] = self.channel.stream_stream(_SERVICE + method.title())(metadata=self._metadata)
        self.streams[method].add_done_callback(on_end)

    async def send(self, method: Method, step: bytes) -> None:
        try:
            await self.streams[method].write(step)
        except (grpc.aio.AioRpcError, asyncio.InvalidStateError):
            raise await self.failure(self.streams[method]) from None

    async def receive(self, method: Method, number: int) -> shard_pb2.StepResult:
        try:
            data = await self.streams[method].read()
        except grpc.aio.AioRpcError:
            data = None
        if not isinstance(data, bytes):
            raise await self.failure(self.streams[method])
        result = shard_pb2.StepResult.FromString(data)
        if result.number != number:
            raise ShardError(f"rank {self.number} answered step {result.number} instead of step {number}")
        return result

    async def failure(self, stream: Any) -> ShardError:
        return ShardError(f"rank {self.number} failed: {await stream.details() or 'it ended its stream of steps'}")


class Shards:
    def __init__(self, addresses: Sequence[str], instance_id: str, secret: str | None) -> None:
        metadata = (("lockstep-instance", instance_id), *([("lockstep-secret", secret)] if secret else []))
        self._ranks = [_Rank(number, address, metadata) for number, address in enumerate(addresses)]
        self._ended: asyncio.Queue[tuple[_Rank, Any]] = asyncio.Queue()

    async def describe(self) -> shard_pb2.InfoResponse:
        """Rank 0's description with the smallest capacity, once every rank is known to be the right one."""
        infos = await self._each(lambda rank: rank.call("Info", shard_pb2.InfoRequest(), shard_pb2.InfoResponse))
        for number, info in enumerate(infos):
            if (info.rank, info.world_size) != (number, len(infos)):
                raise ShardError(f"rank {number} of {len(infos)} says it is rank {info.rank} of {info.world_size}")
            if info.numerics != infos[0].numerics:
                raise ShardError(
                    f"rank {number} would compute other bits than rank 0 ({info.numerics} against "
                    f"{infos[0].numerics}): give every rank the same model, flags and kind of device"
                )
        for field in shard_pb2.Capacity.DESCRIPTOR.fields:
            setattr(infos[0].capacity, field.name, min(getattr(info.capacity, field.name) for info in infos))
        return infos[0]

    async def warm_up(self, capacity: shard_pb2.Capacity) -> shard_pb2.WarmupResponse:
        """Gives the speed of the slowest rank, and opens the streams of steps."""
        request = shard_pb2.WarmupRequest(capacity=capacity)
        speeds = await self._each(lambda rank: rank.call("Warmup", request, shard_pb2.WarmupResponse))
        for rank in self._ranks:
            self._open(rank)
        return shard_pb2.WarmupResponse(
            prefill_tokens_per_second=min(speed.prefill_tokens_per_second for speed in speeds),
            free_rows=min(speed.free_rows for speed in speeds),
        )

    async def send(self, method: Method, step: bytes) -> None:
        await self._each(lambda rank: rank.send(method, step))

    async def receive(self, method: Method, number: int) -> shard_pb2.StepResult:
        return (await self._each(lambda rank: rank.receive(method, number)))[0]

    async def raise_on_disconnect(self) -> None:
        """Waits for any stream to end, which also happens while nobody reads it."""
        rank, stream = await self._ended.get()
        raise await rank.failure(stream)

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
        await self._each(lambda rank: rank.channel.close())

    def _open(self, rank: _Rank) -> None:
        for method in ("prefill", "decode"):
            rank.open(method, lambda stream: self._ended.put_nowait((rank, stream)))

    async def _each(self, action: Callable[[_Rank], Awaitable[_T]]) -> list[_T]:
        if len(self._ranks) == 1:
            return [await action(self._ranks[0])]  # spares a task and two turns of the event loop
        return await asyncio.gather(*map(action, self._ranks))


def name_ranks(numbers: Sequence[int]) -> str:
    """The start of a sentence: "rank 1 is", "rank 0 and rank 2 are"."""
    return " and ".join(f"rank {number}" for number in numbers) + (" is" if len(numbers) == 1 else " are")
