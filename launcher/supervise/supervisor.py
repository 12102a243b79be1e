"""Node 0's control loop: starts replicas, tells the router of them, restarts the lost, and ends the launch.

Everything that happens arrives as an event on one queue, so there is one order of events and no shared state.
"""

import asyncio
import enum
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Protocol

from lockstep.launcher.host.placement import Layout
from lockstep.launcher.supervise import events
from lockstep.launcher.supervise.child import Child
from lockstep.proto import control
from lockstep.proto.runtime.errors import StartupError

log = logging.getLogger(__name__)

_FIRST_BACKOFF_S, _LONGEST_BACKOFF_S = 0.5, 30.0
_STABLE_S = 60.0  # a replica that lived this long starts its back-off afresh
# The router and the other ranks see only that calls fail. The exit of the rank at fault, just behind, says more. No
# request waits for this: the router acts on a loss at once.
_BLAME_DELAY_S = 1.5
_ROUTER_EXIT_S = 10.0  # beyond its drain, to close its streams and flush its traces


class Nodes(Protocol):
    """All nodes' shards. What becomes of them comes back as events."""

    def send(self, node: int, order: events.StartRanks | events.StopRanks | events.Shutdown) -> None: ...

    def stopped_ranks(self, replica: int) -> list[int]: ...


class _Phase(enum.Enum):
    BACKING_OFF = enum.auto()
    WAITING_FOR_NODES = enum.auto()
    STARTING = enum.auto()
    READY = enum.auto()


@dataclass
class _Replica:
    index: int
    phase: _Phase = _Phase.WAITING_FOR_NODES
    attempt: int = 0  # rises at each loss, which makes every event about the lost start stale
    listening: dict[int, str] = field(default_factory=dict)
    ready_since: float = 0.0
    backoff_s: float = _FIRST_BACKOFF_S

    @property
    def addresses(self) -> tuple[str, ...]:
        return tuple(address for _, address in sorted(self.listening.items()))


@dataclass(frozen=True)
class _Deadline:
    replica: int
    attempt: int


@dataclass(frozen=True)
class _Retry:
    replica: int


@dataclass(frozen=True)
class _RouterEnded:
    failure: str | None


@dataclass(frozen=True)
class _Stop:
    pass


@dataclass
class Supervisor:
    layout: Layout
    queue: asyncio.Queue[object]
    nodes: Nodes
    router: Child
    startup_timeout_s: float
    drain_timeout_s: float
    on_serving: Callable[[control.Serving], None]
    on_state: Callable[..., None]

    def __post_init__(self) -> None:
        self._replicas = [_Replica(index) for index in range(self.layout.replicas)]
        self._present = {0}
        self._latest: control.Changed | None = None
        self._serving = False
        self._draining = False

    def stop(self) -> None:
        self.queue.put_nowait(_Stop())

    async def run(self) -> None:
        """Returns after a clean stop. Raises StartupError when the launch cannot go on."""
        watcher = asyncio.create_task(self._watch_router())
        try:
            for replica in self._replicas:
                self._begin(replica)
            while self._handle(await self.queue.get()):
                pass
        except StartupError:
            if self._serving:  # let it end its streams with an error
                self.router.terminate()
                await self.router.wait(_ROUTER_EXIT_S)
            raise
        finally:
            await self.router.wait(0)
            watcher.cancel()

    async def _watch_router(self) -> None:
        failure = None
        async for message in self.router.messages():
            if isinstance(message, control.Failed):
                failure = message.message
            else:
                self._post(message, _BLAME_DELAY_S if isinstance(message, control.ReplicaLost) else 0)
        if failure is None and self.router.status:
            failure = f"Webserver Crashed: the router {self.router.describe_exit()}"
        self._post(_RouterEnded(failure), _BLAME_DELAY_S if failure and not self._serving else 0)

    def _post(self, event: object, delay_s: float) -> None:
        if delay_s:
            asyncio.get_running_loop().call_later(delay_s, self.queue.put_nowait, event)
        else:
            self.queue.put_nowait(event)

    def _handle(self, event: object) -> bool:
        """Returns whether to go on."""
        match event:
            case _Stop():
                return self._drain()
            case _RouterEnded(failure):
                if failure and not self._draining:
                    raise StartupError(failure)
                if failure:
                    log.warning("The drain was cut short. %s", failure)
                return False
            case control.Serving():
                self._serving = True
                self.on_serving(event)
                self._report_state()
            case control.Changed():
                self._latest = event
                self._report_state()
            case control.ReplicaReady(index) if len(self._replicas[index].listening) == self.layout.shards:
                self._ready(self._replicas[index])
            case control.ReplicaLost(index, addresses, reason) if self._replicas[index].addresses == addresses:
                self._lose(self._replicas[index], f"Replica {index} is lost: {reason}")
            case _Retry(index):
                self._begin(self._replicas[index])
            case events.NodeJoined(node):
                self._present.add(node)
                for replica in self._replicas:
                    self._start_if_possible(replica)
            case events.NodeLeaving(node):
                if self._draining or all(node in self.layout.nodes_of(each.index) for each in self._replicas):
                    return self._drain()
                self.nodes.send(node, events.Shutdown())
            case events.NodeLost(node):
                self._present.discard(node)
                for replica in self._replicas:
                    if node in self.layout.nodes_of(replica.index) and replica.phase in (
                        _Phase.STARTING,
                        _Phase.READY,
                    ):
                        ranks = [rank for index, rank in self.layout.ranks_on(node) if index == replica.index]
                        self._lose(replica, f"Node {node} is gone, and with it {self._names(replica, ranks)}")
            case _Deadline() | events.StoreOpened() | events.RankListening() | events.RankEnded():
                if event.attempt == self._replicas[event.replica].attempt:
                    self._advance(self._replicas[event.replica], event)
        return True

    def _advance(self, replica: _Replica, event: object) -> None:
        match event:
            case events.StoreOpened(host=host, port=port):
                for node in self.layout.nodes_of(replica.index)[1:]:
                    self.nodes.send(node, events.StartRanks(replica.index, replica.attempt, host, port))
            case events.RankListening(rank=rank, address=address):
                replica.listening[rank] = address
                if len(replica.listening) == self.layout.shards:
                    self.router.send(control.ReplicaStarted(replica.index, replica.addresses))
            case events.RankEnded(maybe_victim=True):
                self._post(replace(event, maybe_victim=False), _BLAME_DELAY_S)
            case events.RankEnded(reason=reason):
                self._lose(replica, reason)
            case _Deadline() if replica.phase is not _Phase.READY:
                late = f"Replica {replica.index} was not ready within {self.startup_timeout_s:g} s"
                self._lose(replica, f"{late}: {self._why_late(replica)}; raise --startup-timeout if it is only slow")
            case _Deadline() if not self._serving and all(each.phase is _Phase.READY for each in self._replicas):
                raise StartupError(
                    f"The router was not ready within {self.startup_timeout_s:g} s; raise --startup-timeout"
                )

    def _begin(self, replica: _Replica) -> None:
        replica.phase = _Phase.WAITING_FOR_NODES
        self._post(_Deadline(replica.index, replica.attempt), self.startup_timeout_s)
        self._start_if_possible(replica)

    def _start_if_possible(self, replica: _Replica) -> None:
        nodes = self.layout.nodes_of(replica.index)
        if replica.phase is _Phase.WAITING_FOR_NODES and self._present.issuperset(nodes) and not self._draining:
            replica.phase = _Phase.STARTING
            self.nodes.send(nodes[0], events.StartRanks(replica.index, replica.attempt))

    def _ready(self, replica: _Replica) -> None:
        replica.phase, replica.ready_since = _Phase.READY, time.monotonic()
        if self._serving:
            log.info("Replica %d is back", replica.index)
            self._report_state()

    def _lose(self, replica: _Replica, reason: str) -> None:
        if len(replica.listening) == self.layout.shards:
            self.router.send(control.ReplicaLost(replica.index, replica.addresses, reason))
        for node in self.layout.nodes_of(replica.index):
            self.nodes.send(node, events.StopRanks(replica.index))
        if not self._serving or len(self._replicas) == 1:
            raise StartupError(reason)
        if replica.phase is _Phase.READY and time.monotonic() - replica.ready_since >= _STABLE_S:
            replica.backoff_s = _FIRST_BACKOFF_S
        log.error("%s", reason)
        if not self._draining:
            log.warning("Restarting replica %d in %g s", replica.index, replica.backoff_s)
            self._post(_Retry(replica.index), replica.backoff_s)
        replica.phase, replica.attempt, replica.listening = _Phase.BACKING_OFF, replica.attempt + 1, {}
        replica.backoff_s = min(2 * replica.backoff_s, _LONGEST_BACKOFF_S)
        self._report_state()

    def _why_late(self, replica: _Replica) -> str:
        if absent := sorted(set(self.layout.nodes_of(replica.index)) - self._present):
            return f"node {', '.join(map(str, absent))} has not joined"
        # The others wait for a stopped rank at the rendezvous, so they are silent too, but not to blame.
        if stopped := self.nodes.stopped_ranks(replica.index):
            return f"{self._names(replica, stopped)} is stopped by a signal"
        if silent := [rank for rank in range(self.layout.shards) if rank not in replica.listening]:
            return f"{self._names(replica, silent)} did not finish loading"
        return f"{self._names(replica, list(replica.listening))} did not finish warming up"

    def _names(self, replica: _Replica, ranks: list[int]) -> str:
        return ", ".join(self.layout.name(replica.index, rank) for rank in ranks)

    def _drain(self) -> bool:
        """Returns whether there is anything to wait for."""
        if not self._draining:
            # The router may have opened its port a moment before we hear of it.
            if not all(replica.phase is _Phase.READY for replica in self._replicas) and not self._serving:
                return False
            self._draining = True
            self._report_state()
            self.router.terminate()
            asyncio.get_running_loop().call_later(self.drain_timeout_s + _ROUTER_EXIT_S, self.router.kill)
        return True

    def _report_state(self) -> None:
        latest = self._latest
        unable = latest.without_weights if latest else ()
        alive = sum(replica.phase is _Phase.READY and replica.index not in unable for replica in self._replicas)
        states = ["paused"] if latest and latest.paused else []
        if alive < len(self._replicas):
            states.append(f"degraded ({alive} of {len(self._replicas)} replicas)")
        facts = {"fingerprint": latest.fingerprint} if latest else {}
        self.on_state("draining" if self._draining else ", ".join(states) or "serving", **facts)
