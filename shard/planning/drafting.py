"""Which drafter a launch gets if it did not say how to speculate: the checkpoint's MTP head, or a 4-bit copy."""

from contextlib import suppress
from pathlib import Path

from lockstep.proto.runtime.errors import StartupError
from lockstep.shard.model.heads.mtp import mtp_model
from lockstep.shard.model.rounded import copy_config
from lockstep.shard.planning.planner import MemoryPlan, Planner
from lockstep.shard.weights.checkpoint import Checkpoint
from lockstep.shard.weights.loader import Loader

LEAST_WEIGHT_BYTES = 512 << 20  # below this, the fixed cost of the copy's passes takes what they gain
LARGEST_SHARE = 0.35  # of the weights' memory
LEAST_CACHE_KEPT = 0.5  # of a KV cache that nobody sized


def with_default_drafter(plain: Planner, plan: MemoryPlan) -> tuple[Planner, MemoryPlan]:
    """The two that were given, unless a drafter gains and fits beside all their limits."""
    limits = plain.settings.limits
    for with_drafter in (_with_mtp_head, _with_copy) if limits.self_draft_if_room else ():
        with suppress(StartupError):  # it cannot draft for this model, or does not fit at all
            if planner := with_drafter(plain, plan):
                fuller = planner.plan()
                if (
                    fuller.rows["draft model"] <= LARGEST_SHARE * plan.rows["weights"]
                    and fuller.capacity.max_total_tokens == plan.capacity.max_total_tokens
                    and fuller.kv_tokens >= plan.kv_tokens * (1 if limits.max_batch_total_tokens else LEAST_CACHE_KEPT)
                ):
                    return planner, fuller
    return plain, plan


def _with_mtp_head(plain: Planner, plan: MemoryPlan) -> Planner | None:
    config = plain.config
    if not config.mtp_layer:
        return None
    planner = Planner(plain.settings, config, plain.footprint, mtp_model(config, config.mtp_layer))
    # Fine-tunes often keep the config's word of a head, and drop its tensors. A loader looks for them.
    with Checkpoint(Path(plain.settings.model.path)) as checkpoint:
        Loader(checkpoint, planner.ranks[0][1].sources, config.formats.published)
    return planner


def _with_copy(plain: Planner, plan: MemoryPlan) -> Planner | None:
    if plan.rows["weights"] * plain.settings.world_size < LEAST_WEIGHT_BYTES:
        return None
    # Each row that checks a draft would read further experts.
    if plain.config.formats.quantization or plain.ranks[0][0].needs.experts_per_token:
        return None
    return Planner(plain.settings, plain.config, plain.footprint, copy_config(plain.config, plain.on_cpu))
