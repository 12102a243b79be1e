"""Whether a launch that did not say how to speculate gets a 4-bit copy of its model."""

from contextlib import suppress

from lockstep.proto.runtime.errors import StartupError
from lockstep.shard.model.rounded import copy_config
from lockstep.shard.planning.planner import MemoryPlan, Planner

LEAST_WEIGHT_BYTES = 512 << 20  # below this, the fixed cost of the copy's passes takes what they gain
LARGEST_SHARE = 0.35  # of the weights' memory
LEAST_CACHE_KEPT = 0.5  # of a KV cache that nobody sized


def with_default_drafter(plain: Planner, plan: MemoryPlan) -> tuple[Planner, MemoryPlan]:
    """The two that were given, unless the copy gains and fits beside all their limits."""
    settings, weights = plain.settings, plan.rows["weights"]
    if not settings.limits.self_draft_if_room or weights * settings.world_size < LEAST_WEIGHT_BYTES:
        return plain, plan
    # Each row that checks a draft would read further experts.
    if plain.config.formats.quantization or plain.ranks[0][0].needs.experts_per_token:
        return plain, plan
    with suppress(StartupError):  # it cannot draft for this model, or does not fit at all
        planner = Planner(settings, plain.config, plain.footprint, copy_config(plain.config, plain.on_cpu))
        fuller = planner.plan()
        if (
            fuller.rows["draft model"] <= LARGEST_SHARE * weights
            and fuller.capacity.max_total_tokens == plan.capacity.max_total_tokens
            and fuller.kv_tokens >= plan.kv_tokens * (1 if settings.limits.max_batch_total_tokens else LEAST_CACHE_KEPT)
        ):
            return planner, fuller
    return plain, plan
