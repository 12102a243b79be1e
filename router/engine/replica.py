"""One start of one replica, from the handshake to its end."""

import asyncio
from dataclasses import dataclass, field

from lockstep.proto import shard_pb2
from lockstep.proto.identity import Identity
from lockstep.proto.sampling import BLOCK_TOKENS
from lockstep.proto.settings import MTP, RouterSettings
from lockstep.proto.source.task import Task
from lockstep.router.engine.driver import Driver
from lockstep.router.engine.messages import Outbox
from lockstep.router.engine.pace import Pace
from lockstep.router.engine.pool_driver import PoolDriver
from lockstep.router.engine.shards import Shards
from lockstep.router.engine.watchdog import watch
from lockstep.router.observability.metrics import Metrics
from lockstep.router.scheduling.cache import Cache
from lockstep.router.scheduling.draft_model import DraftModel
from lockstep.router.scheduling.encoder import EncoderScheduler
from lockstep.router.scheduling.groups import Group, StateGroup, WindowGroup
from lockstep.router.scheduling.ngrams import Ngrams
from lockstep.router.scheduling.pool import BlockPool
from lockstep.router.scheduling.row_store import RowStore
from lockstep.router.scheduling.scheduler import Policy, Scheduler
from lockstep.router.scheduling.self_draft import SelfDraft
from lockstep.router.scheduling.speculator import DraftSource, Speculator
from lockstep.router.scheduling.tower import Tower

_ROUND_TRIP_S = 0.002  # from one step's result to the next step's start, with a mask to compute


@dataclass(frozen=True, kw_only=True)
class FleetInfo:
    """The shards' description of themselves, with the limits of the smallest."""

    device_type: str
    device_name: str
    dtype: str
    identity: Identity
    vocab_size: int
    task: Task = field(default_factory=Task)
    vector_width: int = 0  # of a pool job's `Vector`
    token_types: int = 0
    sliding_window: int | None
    max_input_tokens: int
    max_total_tokens: int
    max_batch_prefill_tokens: int
    max_batch_total_tokens: int
    max_batch_size: int


def describe(info: shard_pb2.InfoResponse, settings: RouterSettings, task: Task) -> FleetInfo:
    """What this replica could serve by itself."""
    capacity = info.capacity
    pool_tokens = capacity.max_step_tokens if task.encoder else (capacity.num_blocks - 1) * BLOCK_TOKENS
    max_total_tokens = min(capacity.max_total_tokens, pool_tokens)
    max_sequences = min(capacity.max_step_sequences, capacity.max_step_tokens)
    return FleetInfo(
        device_type=info.device_type,
        device_name=info.device_name,
        dtype=info.dtype,
        identity=Identity(**info.identity),
        vocab_size=info.vocab_size,
        task=task,
        vector_width=info.vector_width,
        token_types=info.token_types,
        sliding_window=info.sliding_window if info.HasField("sliding_window") else None,
        max_input_tokens=min(capacity.max_input_tokens, max_total_tokens - (task.kind == "generate")),
        max_total_tokens=max_total_tokens,
        max_batch_prefill_tokens=capacity.max_step_tokens,
        max_batch_total_tokens=pool_tokens,
        max_batch_size=min(max_sequences, settings.limits.max_batch_size or max_sequences),
    )


def build_driver(
    shards: Shards,
    info: FleetInfo,
    capacity: shard_pb2.Capacity,
    speed: shard_pb2.WarmupResponse,
    settings: RouterSettings,
    outbox: Outbox,
    metrics: Metrics,
) -> Driver:
    speculate = settings.limits.speculate if info.task.kind == "generate" else 0
    policy = Policy(
        max_step_tokens=info.max_batch_prefill_tokens,
        max_sequences=info.max_batch_size,
        chunking=settings.prefill_chunking,
        free_rows=max(speed.free_rows, speculate + 1),  # a lone sequence may always draft as far as was asked
        round_trips_a_step=max(1, speed.free_rows / speed.prefill_tokens_per_second / _ROUND_TRIP_S),
    )
    pace = Pace(
        info.device_type,
        speed.prefill_tokens_per_second,
        speed.free_rows,
        policy.max_step_tokens,
        settings.step_timeout_s,
        info.task.encoder,
        (speed.stage_seconds_linear, speed.stage_seconds_quadratic),
    )
    if info.task.encoder:
        return PoolDriver(shards, EncoderScheduler(policy), pace, outbox, metrics, info.vector_width)
    groups: list[Group] = []
    if capacity.window_blocks:
        groups.append(WindowGroup(BlockPool(capacity.window_blocks), capacity.window))
    if capacity.state_slots:
        groups.append(StateGroup(BlockPool(capacity.state_slots), snapshots=settings.prefix_caching))
    cache = Cache(BlockPool(capacity.num_blocks), groups, settings.prefix_caching)
    sources: list[DraftSource] = [Ngrams()] if speculate else []
    if speculate and (pass_tokens := capacity.max_draft_tokens):
        stride = capacity.max_step_sequences
        if speed.draft_cost:  # the copy is not there to be timed at warm-up
            name = "model" if settings.draft_model and settings.draft_model.model_id != MTP else MTP
            sources.append(DraftModel(name, cache.pool, speed.draft_cost, policy.free_rows, pass_tokens, stride))
        else:
            sources.append(SelfDraft(policy.free_rows, stride))
    tower = Tower(RowStore(capacity.stored_rows, settings.prefix_caching), capacity.tower_stages)
    scheduler = Scheduler(cache, policy, Speculator(cache, sources, speculate), tower)
    if info.task.kind != "generate":
        return PoolDriver(shards, scheduler, pace, outbox, metrics, info.vector_width)
    return Driver(shards, scheduler, pace, outbox, metrics)


async def serve(shards: Shards, driver: Driver, step_timeout_s: float) -> None:
    """Runs until it is cancelled, or raises the first thing that went wrong."""
    try:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(shards.raise_on_disconnect())
            tasks.create_task(watch(shards, driver.awaited_step, step_timeout_s))
            tasks.create_task(driver.run())
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
