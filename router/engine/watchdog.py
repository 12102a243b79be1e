"""Notices a rank that is alive but stuck, with or without traffic, at no cost to a step."""

import asyncio
from collections.abc import Callable

from lockstep.router.engine.shards import ShardError, Shards, name_ranks

_TICK_S = 2.0
_HEARTBEAT_PATIENCE_S = 30.0
_DIAGNOSIS_PATIENCE_S = 4.0


async def watch(shards: Shards, awaited_step: Callable[[], int | None], step_timeout_s: float) -> None:
    """Runs until it raises ShardError. It counts its own ticks, so a suspended machine is not a stuck rank."""
    tick_s = min(_TICK_S, step_timeout_s / 4)
    step, waited_s = None, 0.0
    while True:
        await asyncio.sleep(tick_s)
        last, step = step, awaited_step()
        if step is None:
            await shards.progress(min(step_timeout_s, _HEARTBEAT_PATIENCE_S))
            continue
        waited_s = waited_s + tick_s if step == last else 0.0
        if waited_s >= step_timeout_s:
            raise ShardError(f"{await _blame(shards)}; step {step} passed its deadline of {step_timeout_s:g} s")


async def _blame(shards: Shards) -> str:
    """A stuck rank stalls the others in their next gather, so it is the one that is silent, or else behind."""
    try:
        started = await shards.progress(_DIAGNOSIS_PATIENCE_S)
    except ShardError as error:
        return str(error)
    return f"{name_ranks([rank for rank, count in enumerate(started) if count == min(started)])} stuck"
