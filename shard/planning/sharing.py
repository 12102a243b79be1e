"""The plan that a launch gets beside the others on its machine."""

import logging
from contextlib import ExitStack
from dataclasses import replace

from lockstep.shard.devices.cpu import claim_memory
from lockstep.shard.planning.drafting import with_default_drafter
from lockstep.shard.planning.planner import MemoryPlan, Planner
from lockstep.shard.units import show_bytes

log = logging.getLogger(__name__)


def claim_plan(planner: Planner, held: ExitStack) -> tuple[Planner, MemoryPlan]:
    """On a CPU, holds the plan's memory until `held` closes. A GPU's is claimed as the device opens."""
    settings, plan = planner.settings, planner.plan()
    if not planner.on_cpu:
        return planner, plan
    choices = [with_default_drafter(planner, plan), (planner, plan)]  # the drafter is the first thing to give way
    needed, _ = planner.claimed_bytes(plan)
    granted = claim_memory(settings, needed, max(each.charged_bytes(its) for each, its in choices) - needed, held)
    for each, its in choices:
        if each.charged_bytes(its) <= granted:
            return each, its
    limited = replace(settings, memory=replace(settings.memory, limit_bytes=granted))
    smaller = Planner(limited, planner.config, planner.footprint, planner.draft).plan()
    if settings.replica == settings.rank == 0:
        log.info(
            "Other launches share this memory, so this one takes %s, with a KV cache of %s tokens instead of %s; "
            "to choose its size, pass --memory-limit or --max-total-tokens",
            show_bytes(granted), f"{smaller.kv_tokens:,}", f"{plan.kv_tokens:,}",
        )  # fmt: skip
    return planner, smaller
