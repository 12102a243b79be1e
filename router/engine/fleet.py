"""All replicas behind one door: it places jobs, and moves them when a replica dies."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass, fields, replace

from lockstep.proto.control import ReplicaLost, ReplicaReady, ReplicaStarted
from lockstep.proto.identity import contrast
from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.settings import RouterSettings
from lockstep.proto.source.task import Task
from lockstep.router.engine.balancer import Balancer
from lockstep.router.engine.driver import Driver, Progress
from lockstep.router.engine.loaded_weights import LoadedWeights
from lockstep.router.engine.messages import Job, JobEvent, JobFailure, Moved, Outbox
from lockstep.router.engine.replica import FleetInfo, build_driver, describe, serve
from lockstep.router.engine.shards import ShardError, Shards
from lockstep.router.errors import GenerationError, Unavailable
from lockstep.router.observability.load import ReplicaStats
from lockstep.router.observability.metrics import Metrics
from lockstep.router.scheduling.pictures import Pictures

logger = logging.getLogger(__name__)

_MAX_DEATHS = 2  # a request that is there each time may be the cause
_LIMITS = [each.name for each in fields(FleetInfo) if each.name.startswith("max_")]


@dataclass
class _Start:
    addresses: tuple[str, ...]
    task: asyncio.Task[None]


class Fleet:
    def __init__(
        self, settings: RouterSettings, notify: Callable[[object], None], metrics: Metrics, task: Task | None = None
    ) -> None:
        """`notify` sends ReplicaReady and ReplicaLost to the launcher. Call every method on the event loop."""
        self._settings, self._task = settings, task or Task()
        self.num_replicas = settings.num_replicas
        self._notify = notify
        self._metrics = metrics
        self.loaded = LoadedWeights(dict(enumerate(settings.adapters.paths.values(), start=1)))
        self._outbox = Outbox()
        self._starts: dict[int, _Start] = {}  # warming up or alive
        self._drivers: dict[int, Driver] = {}  # alive
        self._tasks: set[asyncio.Task[None]] = set()  # those that are still closing too
        self._parked: dict[Job, tuple[Progress, asyncio.TimerHandle]] = {}  # with no replica to go to
        self._balancer = Balancer(settings.limits.max_concurrent_requests)
        self._info: FleetInfo | None = None
        self._launched = asyncio.Event()
        self._launch_failure: str | None = None

    @property
    def max_jobs(self) -> int:
        """How many requests may be admitted now: the limit of each live replica, and of one if none is."""
        return self._settings.limits.max_concurrent_requests * max(len(self._drivers), 1)

    @property
    def parked(self) -> int:
        """How many jobs wait for any replica to come alive."""
        return len(self._parked)

    def replica_started(self, message: ReplicaStarted) -> None:
        self._retire(message.replica, "it was restarted")
        task = asyncio.create_task(self._run(message.replica, message.addresses))
        self._starts[message.replica] = _Start(message.addresses, task)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def replica_lost(self, message: ReplicaLost) -> None:
        start = self._starts.get(message.replica)
        if start and start.addresses == message.addresses:
            self._retire(message.replica, message.reason)

    async def ready(self) -> FleetInfo:
        """Waits until every replica is warmed up. Raises StartupError if one cannot be."""
        await self._launched.wait()
        if self._launch_failure or not self._info:
            raise StartupError(self._launch_failure)
        return self._info

    @property
    def healthy(self) -> bool:
        """The watchdogs keep this current, so a probe never waits behind a step."""
        return bool(self._able(0))

    @property
    def without_weights(self) -> tuple[int, ...]:
        """The replicas that are alive, but whose weights changed on disk before they could read them."""
        return tuple(replica for replica in range(self._settings.num_replicas) if self.loaded.lack(replica))

    def submit(self, job: Job) -> int | None:
        """Gives its replica, if one is alive. A failure is an event. Admission against `max_jobs` is the caller's."""
        return self._place(Progress(job, job.prompt))

    async def receive(self) -> list[JobEvent]:
        """The next events, of whichever replica. Those of one job come in order."""
        return await self._outbox.get()

    def abort(self, job: Job) -> None:
        """Safe to repeat, and for a job that has left the engine. Events that were already sent still arrive."""
        if parked := self._parked.pop(job, None):
            parked[1].cancel()
        for driver in self._drivers.values():
            driver.release(job)

    def stats(self) -> list[ReplicaStats]:
        able = self._able(0)
        return [
            self._drivers[replica].stats() if replica in able else ReplicaStats()
            for replica in range(self._settings.num_replicas)
        ]

    async def close(self) -> None:
        for start in self._starts.values():
            start.task.cancel()
        self._starts.clear()
        self._drivers.clear()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _able(self, slot: int) -> list[int]:
        return [replica for replica in self._drivers if not self.loaded.lack(replica, slot)]

    def _place(self, progress: Progress) -> int | None:
        job = progress.job
        able = self._able(job.weights.adapter)
        replica: int | None
        if job.wanted_replica in able:
            replica = job.wanted_replica
        elif len(able) > 1:
            loads = {replica: self._drivers[replica].load for replica in able}
            replica = self._balancer.choose(job.prompt, loads, job.cache_root, Pictures(job.pictures))
        else:
            replica = next(iter(able), None)
        if replica is not None:
            self._drivers[replica].add(progress)
        elif self._drivers:
            lack = self.loaded.lack(next(iter(self._drivers)), job.weights.adapter)
            self._outbox.put_nowait([JobFailure(job, Unavailable(lack))])
        else:
            wait_s = self._settings.replica_wait_s if self._settings.num_replicas > 1 else 0
            self._parked[job] = progress, asyncio.get_running_loop().call_later(wait_s, self._give_up, job, wait_s)
        return replica

    def _place_again(self, progress: Progress) -> None:
        if (replica := self._place(progress)) is not None:
            self._outbox.put_nowait([Moved(progress.job, replica)])

    async def _run(self, replica: int, addresses: tuple[str, ...]) -> None:
        shards = Shards(addresses, self._settings.instance_id, self._settings.secret)
        try:
            driver = await self._warm_up(replica, shards)
            await self.loaded.join(replica, shards, driver, launching=not self._launched.is_set())
            self._enlist(replica, driver)
            await serve(shards, driver, self._settings.step_timeout_s)
        except Exception as error:
            if not isinstance(error, ShardError):
                logger.exception("The router failed while driving replica %d", replica)
            start = self._starts.get(replica)
            if start and start.task is asyncio.current_task():
                reason = str(error) if isinstance(error, ShardError) else f"the router failed: {error!r}"
                self._retire(replica, reason)
                self._notify(ReplicaLost(replica, addresses, reason))
        finally:
            self.loaded.leave(replica, shards)
            await shards.close()

    async def _warm_up(self, replica: int, shards: Shards) -> Driver:
        reply = await shards.describe()
        info = describe(reply, self._settings, self._task)
        self._agree(info)
        logger.info("Warming up model: replica %d, on %s", replica, info.device_name)
        speed = await shards.warm_up(reply.capacity)
        caching = self._settings.prefix_caching and not info.task.encoder
        self._balancer.reset(replica, info.max_batch_total_tokens if caching else 0)
        return build_driver(shards, info, reply.capacity, speed, self._settings, self._outbox, self._metrics)

    def _agree(self, info: FleetInfo) -> None:
        """Any job must be able to run on any replica, with the same bits."""
        fleet = self._info or info
        identity = info.identity
        if 0 in self.loaded.loads:  # then the weights that it starts with do not matter
            identity = replace(identity, weights=fleet.identity.weights)
        if differing := contrast(identity.parts(), fleet.identity.parts()):
            raise ShardError(
                f"it would compute other bits than the other replicas ({differing}): "
                "restore what the launch began with, or restart the launch"
            )
        if not self._launched.is_set():
            self._info = replace(fleet, **{name: min(getattr(fleet, name), getattr(info, name)) for name in _LIMITS})
        elif info.max_total_tokens < fleet.max_total_tokens:
            raise ShardError(
                f"its ranks now have room for {info.max_total_tokens} tokens a request, not {fleet.max_total_tokens}: "
                "free their devices' memory"
            )

    def _enlist(self, replica: int, driver: Driver) -> None:
        self._drivers[replica] = driver
        self._notify(ReplicaReady(replica))
        if len(self._drivers) == self._settings.num_replicas:
            self._launched.set()
        for progress, _ in list(self._parked.values()):
            self.abort(progress.job)
            self._place_again(progress)

    def _retire(self, replica: int, reason: str) -> None:
        start = self._starts.pop(replica, None)
        if start is None:
            return
        if start.task is not asyncio.current_task():
            start.task.cancel()
        if not self._launched.is_set():
            self._launch_failure = f"Replica {replica} could not start: {reason}"
            self._launched.set()
        if driver := self._drivers.pop(replica, None):
            self._move(driver.evacuate(), replica, reason)

    def _move(self, jobs: list[Progress], replica: int, reason: str) -> None:
        # A lone replica is not restarted: the launcher exits, as TGI's does.
        max_deaths = _MAX_DEATHS if self._settings.num_replicas > 1 else 0
        doomed = [each for each in jobs if each.deaths >= max_deaths]
        self._metrics.replica_lost(replica, len(jobs) - len(doomed))
        # Those that had started go to the front of their new queue, so the oldest of them must go there last.
        for progress in [each for each in reversed(jobs) if each.deaths] + [each for each in jobs if not each.deaths]:
            if progress.deaths < max_deaths:
                self._place_again(progress)
        for progress in doomed:
            again = ", and it is the second to be lost under this request" if progress.deaths > 1 else ""
            error = GenerationError(f"replica {replica} was lost ({reason}){again}")
            self._outbox.put_nowait([JobFailure(progress.job, error)])

    def _give_up(self, job: Job, waited_s: float) -> None:
        del self._parked[job]
        error = Unavailable(f"No replica is alive, and none returned within {waited_s:g} s")
        self._outbox.put_nowait([JobFailure(job, error)])
