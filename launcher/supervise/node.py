"""The shard processes of this node: started, watched and ended a replica at a time."""

import asyncio
import contextlib
import logging
import shutil
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from lockstep.launcher.host.instance import Instance
from lockstep.launcher.host.placement import Layout
from lockstep.launcher.supervise.child import KILL_GRACE_S, Child
from lockstep.launcher.supervise.events import RankEnded, RankListening, StartRanks, StopRanks, StoreOpened
from lockstep.launcher.supervise.process import Spawner
from lockstep.proto.control import Failed, Listening
from lockstep.proto.settings import Rendezvous, ShardSettings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Membership:
    """The launch that this node's shards belong to."""

    instance_id: str
    host: str | None = None  # this node's address, as the others reach it
    secret: str | None = field(default=None, repr=False)


@dataclass
class _Start:
    request: StartRanks
    directory: Path
    children: dict[int, Child] = field(default_factory=dict)


class LocalNode:
    def __init__(self, shards: list[ShardSettings], layout: Layout, instance: Instance, spawner: Spawner) -> None:
        self._shards = shards
        self._layout = layout
        self._instance = instance
        self._spawner = spawner
        self._starts: dict[int, _Start] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def obey(self, order: StartRanks | StopRanks, membership: Membership, emit: Callable[[object], None]) -> None:
        """Either order first ends the replica's current ranks. `emit` hears what becomes of the new ones."""
        self._stop(order.replica)
        if isinstance(order, StartRanks):
            start = _Start(order, self._instance.directory / f"{order.replica}.{order.attempt % 10_000}")
            self._starts[order.replica] = start
            try:
                self._start(start, membership, emit)
            except OSError as error:
                emit(
                    RankEnded(
                        order.replica, order.attempt, f"The shards of replica {order.replica} cannot start: {error}"
                    )
                )

    def stopped_ranks(self, replica: int) -> list[int]:
        start = self._starts.get(replica)
        return [rank for rank, child in start.children.items() if child.is_stopped()] if start else []

    async def close(self) -> None:
        for replica in list(self._starts):
            self._stop(replica)
        if self._tasks and (await asyncio.wait(self._tasks, timeout=KILL_GRACE_S))[1]:
            log.warning("A shard has outlived SIGKILL, so it is stuck in a driver or a file system; it is left behind")

    def _start(self, start: _Start, membership: Membership, emit: Callable[[object], None]) -> None:
        order = start.request
        self._instance.restore()
        start.directory.mkdir()
        nodes = self._layout.nodes_of(order.replica)
        with contextlib.ExitStack() as inherited:
            rendezvous = Rendezvous(host=order.store_host, port=order.store_port) if order.store_host else None
            if len(nodes) > 1 and not rendezvous:
                host = str(membership.host)
                family = socket.AF_INET6 if ":" in host else socket.AF_INET
                store = inherited.enter_context(socket.create_server((host, 0), family=family))
                rendezvous = Rendezvous(host=host, port=store.getsockname()[1], store_fd=store.fileno())
                emit(StoreOpened(order.replica, order.attempt, host, rendezvous.port))
            for settings in self._shards:
                if settings.replica != order.replica:
                    continue
                settings = replace(
                    settings,
                    instance_id=membership.instance_id,
                    secret=membership.secret,
                    run_dir=str(start.directory),
                    bind_host=None if nodes == [0] else membership.host,
                    rendezvous=replace(rendezvous, store_fd=None) if rendezvous and settings.rank else rendezvous,
                )
                store_fd = settings.rendezvous.store_fd if settings.rendezvous else None
                child = Child(
                    self._spawner.shard(order.replica, settings.rank, () if store_fd is None else (store_fd,))
                )
                child.send(settings)
                start.children[settings.rank] = child
                task = asyncio.create_task(self._watch(order, settings.rank, child, emit))
                self._tasks.add(task)
                task.add_done_callback(self._tasks.discard)

    def _stop(self, replica: int) -> None:
        """Shards hold nothing worth saving, and SIGKILL also ends one that is stopped or stuck in a collective."""
        if start := self._starts.pop(replica, None):
            for child in start.children.values():
                child.kill()
            shutil.rmtree(start.directory, ignore_errors=True)

    async def _watch(self, order: StartRanks, rank: int, child: Child, emit: Callable[[object], None]) -> None:
        started, name = time.monotonic(), self._layout.name(order.replica, rank)

        def ended(reason: str, maybe_victim: bool = False) -> None:
            if (start := self._starts.get(order.replica)) and start.request is order:
                emit(RankEnded(order.replica, order.attempt, reason, maybe_victim))

        failed = False
        async for message in child.messages():
            if isinstance(message, Listening):
                log.info("Shard ready in %.2fs (%s)", time.monotonic() - started, name)
                emit(RankListening(order.replica, order.attempt, rank, message.address))
            elif isinstance(message, Failed):
                failed = True
                ended(f"Shard {rank} failed ({name}): {message.message}", maybe_victim=self._layout.shards > 1)
        if not failed:
            ended(f"Shard {rank} crashed: {name} {child.describe_exit()}")
