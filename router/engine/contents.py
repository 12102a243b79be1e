"""What the replicas hold beyond the weights that they start with: adapters, and newer weights. All hold the same."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, field

from lockstep.proto.shard_pb2 import Change, Staged
from lockstep.router.engine.driver import Driver
from lockstep.router.engine.shards import ShardError, Shards
from lockstep.router.errors import InvalidRequest, Unavailable

_POLL_S = 0.005


@dataclass
class Load:
    change: Change
    digest: str | None = None  # once a replica has read it
    staged_on: set[Shards] = field(default_factory=set)


class Contents:
    def __init__(self, adapter_folders: Mapping[int, str]) -> None:
        self.loads = {
            slot: Load(Change(folder=folder, slot=slot, listed=True)) for slot, folder in adapter_folders.items()
        }
        self._live: dict[Shards, Driver] = {}
        self._changing = asyncio.Lock()

    async def join(self, shards: Shards, driver: Driver) -> None:
        """Brings a replica that has just warmed up to where the others are. Raises ShardError."""
        async with self._changing:
            for load in list(self.loads.values()):
                await _write(shards, load)
            self._live[shards] = driver

    def leave(self, shards: Shards) -> None:
        self._live.pop(shards, None)

    async def stage(self, change: Change) -> Load:
        """Has every replica read and check a folder, while it serves on. Raises RequestError."""
        replicas = list(self._live)
        replies = await asyncio.gather(*(shards.stage(change) for shards in replicas), return_exceptions=True)
        answered = {shards: reply for shards, reply in zip(replicas, replies, strict=True) if isinstance(reply, Staged)}
        if refusal := next((reply.refusal for reply in answered.values() if reply.refusal), None):
            raise InvalidRequest(refusal)
        if not answered:
            raise Unavailable("No replica is alive to read the folder; try again")
        digest, *others = {reply.digest for reply in answered.values()}
        if others:
            raise InvalidRequest(f"the files in {change.folder} changed while they were being read; try again")
        return Load(change, digest, set(answered))

    async def apply(self, load: Load) -> None:
        """No job may be using the slot. A replica that fails is restarted, and joins with what the others hold."""

        async def write(shards: Shards, driver: Driver) -> None:
            while not load.change.slot and driver.awaited_step() is not None and shards in self._live:
                await asyncio.sleep(_POLL_S)  # a step behind a long load would look stuck
            await _write(shards, load)

        async with self._changing:
            replicas = dict(self._live)
            failures = await asyncio.gather(*(write(*each) for each in replicas.items()), return_exceptions=True)
            for shards, failure in zip(replicas, failures, strict=True):
                if failure:
                    shards.give_up(ShardError(f"it could not load {load.change.folder}: {failure}"))
            if all(failures):
                raise Unavailable("Every replica was lost during the update, so the old weights stay; try again")
            load.staged_on.clear()
            self.loads[load.change.slot] = load


async def _write(shards: Shards, load: Load) -> None:
    if shards not in load.staged_on:
        staged = await shards.stage(load.change)
        if staged.refusal or load.digest not in (None, staged.digest):
            raise ShardError(staged.refusal or f"{load.change.folder} has changed since it was loaded; load it again")
        load.digest = staged.digest
    await shards.apply(load.change)
