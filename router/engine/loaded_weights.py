"""What the replicas hold beyond the weights that they start with: adapters, and newer weights.

A replica holds in each slot what `loads` says, or it lacks that slot and is given no job that needs it.
"""

import asyncio
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from lockstep.proto.shard_pb2 import Change, Staged
from lockstep.router.engine.driver import Driver
from lockstep.router.engine.shards import ShardError, Shards
from lockstep.router.errors import InvalidRequest, Unavailable

log = logging.getLogger(__name__)

_POLL_S = 0.005


@dataclass
class _Member:
    shards: Shards
    driver: Driver
    lacks: dict[int, str] = field(default_factory=dict)  # why, by slot


class LoadedWeights:
    def __init__(self, adapter_folders: Mapping[int, str]) -> None:
        self.loads = {slot: Change(folder=folder, slot=slot, listed=True) for slot, folder in adapter_folders.items()}
        self.on_join: Callable[[], object] = lambda: None
        self._members: dict[int, _Member] = {}  # by replica
        self._changing = asyncio.Lock()

    async def join(self, replica: int, shards: Shards, driver: Driver, launching: bool) -> None:
        """Brings a replica that has just warmed up to where the others are. Raises ShardError.

        After the launch, it serves on without what has changed on disk since, until that is loaded again.
        """
        member = _Member(shards, driver)
        async with self._changing:
            for slot, load in list(self.loads.items()):
                written = await shards.apply(load)
                if written.refusal and launching:
                    raise ShardError(written.refusal)
                load.digest = load.digest or written.digest
                _record(replica, member, slot, written.refusal)
            self._members[replica] = member
        self.on_join()

    def leave(self, replica: int, shards: Shards) -> None:
        if replica in self._members and self._members[replica].shards is shards:
            del self._members[replica]

    def lack(self, replica: int, slot: int = 0) -> str | None:
        """Why a replica cannot compute with the adapter in that slot, or with none."""
        lacks = self._members[replica].lacks if replica in self._members else {}
        return lacks.get(0) or lacks.get(slot)

    async def stage(self, change: Change) -> Change:
        """Has every replica read and check a folder, while it serves on. Adds the digest, or raises RequestError."""
        calls = (member.shards.stage(change) for member in self._members.values())
        replies = [each for each in await asyncio.gather(*calls, return_exceptions=True) if isinstance(each, Staged)]
        if refusal := next((reply.refusal for reply in replies if reply.refusal), None):
            raise InvalidRequest(refusal)
        if not replies:
            raise Unavailable("No replica is alive to read the folder; try again")
        digest, *others = {reply.digest for reply in replies}
        if others:
            raise InvalidRequest(f"the files in {change.folder} changed while they were being read; try again")
        return Change(folder=change.folder, slot=change.slot, digest=digest)

    async def apply(self, load: Change) -> None:
        """Writes what was staged, or raises RequestError and leaves what was there. No job may be using the slot."""
        async with self._changing:
            # A job that has left may still have steps under way, and what they compute enters the prefix cache.
            while any(member.driver.reads(load.slot) for member in self._members.values()):
                await asyncio.sleep(_POLL_S)
            if not load.slot:  # an adapter is in the shards' memory by now, but these are still in their files
                await self.stage(load)
            outcomes = await self._write(load)
            if "" in outcomes.values():
                self.loads[load.slot] = load
                self._record_all(load.slot, outcomes)
                return
            if not outcomes:
                raise Unavailable("Every replica was lost during the update, so the old weights stay; try again")
            undone = {}
            if load.slot in self.loads or not load.slot:
                undone = await self._write(self.loads.get(load.slot, Change(listed=True)))
                self._record_all(load.slot, undone)
            left = "the old weights could not be put back either" if any(undone.values()) else "the old weights stay"
            raise InvalidRequest(f"{next(iter(outcomes.values()))} ({left})")

    async def _write(self, load: Change) -> dict[int, str]:
        """Each surviving replica's refusal, or "". One that fails is restarted, and joins with what the others hold."""
        members = dict(self._members)
        calls = (member.shards.apply(load) for member in members.values())
        outcomes = {}
        for replica, reply in zip(members, await asyncio.gather(*calls, return_exceptions=True), strict=True):
            if isinstance(reply, Staged):
                outcomes[replica] = reply.refusal
            else:
                members[replica].shards.give_up(ShardError(f"it could not load {load.folder}: {reply}"))
        return outcomes

    def _record_all(self, slot: int, outcomes: Mapping[int, str]) -> None:
        for replica in outcomes.keys() & self._members.keys():
            _record(replica, self._members[replica], slot, outcomes[replica])


def _record(replica: int, member: _Member, slot: int, refusal: str) -> None:
    member.lacks.pop(slot, None)
    if refusal:
        what = "an adapter until it is loaded again" if slot else "its weights until the next /update_weights"
        member.lacks[slot] = f"Replica {replica} lacks {what}: {refusal}"
        log.error("%s", member.lacks[slot])
