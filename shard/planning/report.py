"""A memory plan as a table, or as JSON."""

import json

from lockstep.proto.sampling import BLOCK_TOKENS
from lockstep.shard.planning.images import STORE_ROW, TOWER_WORKSPACE_ROW
from lockstep.shard.planning.planner import MemoryPlan, Planner
from lockstep.shard.planning.pools import KV_ROW, STATE_ROW, WINDOW_ROW
from lockstep.shard.units import show_bytes
from lockstep.shard.weights.sources import NgramSource


def render(planner: Planner, plan: MemoryPlan) -> str:
    capacity, memory = plan.capacity, planner.settings.memory
    formats = planner.config.formats
    has_mtp_head = bool(planner.draft and planner.draft.extends_target)
    notes = {
        "weights": formats.quantization
        or ("int16" if formats.narrows and formats.integer else planner.config.dtype_name),
        "draft model": "a 4-bit copy of the weights" if planner.self_drafts else "the MTP head" * has_mtp_head,
        KV_ROW: f"{plan.kv_tokens:,} tokens, {planner.kv_dtype_name}",
        WINDOW_ROW: f"{(capacity.window_blocks - 1) * BLOCK_TOKENS:,} tokens, in windows of {capacity.window:,}",
        STATE_ROW: f"{capacity.state_slots - 1:,} sequences or snapshots",
        "workspace": f"{capacity.max_step_tokens:,} tokens of {capacity.max_step_sequences:,} sequences a step",
    }
    if tower := planner.config.tower:
        notes[TOWER_WORKSPACE_ROW] = f"{tower.processor.max_patches:,} patches at once"
        notes[STORE_ROW] = f"{capacity.stored_rows - 1:,} tokens"
    rows = [(name, size, notes.get(name, "")) for name, size in plan.rows.items()]
    if planner.on_cpu:
        rows += [
            ("each shard", plan.rank_bytes, f"times {memory.local_shards}"),
            ("launcher and router", planner.front_bytes(plan), ""),
            ("whole launch", planner.charged_bytes(plan), planner.describe_budget()),
        ]
    else:
        rows.append(("each GPU", plan.rank_bytes, planner.describe_budget()))
    title = f"Memory plan for up to {capacity.max_input_tokens:,} tokens in and {capacity.max_total_tokens:,} in all"
    if not planner.generates:
        title = f"Memory plan to {planner.config.task.kind} inputs of up to {capacity.max_input_tokens:,} tokens"
    lines = [title, *(f"{name:<22}{show_bytes(size):>11}  {note}".rstrip() for name, size, note in rows)]
    if capacity.window_blocks:
        held, whole = (planner.pools.sequence_bytes(capacity.max_total_tokens, windows) for windows in (True, False))
        lines.append(
            f"The longest sequence holds {show_bytes(held)}, {held / whole:.0%} of what it would without windows"
        )
    if tables := [each for each in planner.ranks[0][0].sources if isinstance(each, NgramSource)]:
        values = sum(each.heads * each.head_rows * each.width for each in tables)
        lines.append(
            f"The n-gram table (about {show_bytes(2 * values)} in 16 bits) is mapped from its files, outside this "
            "plan: the host caches what it has room for"
        )
    return "\n".join(lines)


def as_json(planner: Planner, plan: MemoryPlan) -> str:
    capacity = plan.capacity
    described = {
        "task": planner.config.task.kind,
        "device_type": planner.footprint.device_type,
        "num_shard": planner.settings.world_size,
        "dtype": planner.config.dtype_name,
        "quantize": planner.config.formats.quantization,
        "kv_cache_dtype": planner.kv_dtype_name or None,
        "max_input_tokens": capacity.max_input_tokens,
        "max_total_tokens": capacity.max_total_tokens,
        "max_batch_total_tokens": plan.kv_tokens,
        "max_batch_prefill_tokens": capacity.max_step_tokens,
        "max_batch_size": capacity.max_step_sequences,
        "shard_bytes": {name.lower().replace(" ", "_"): size for name, size in plan.rows.items()},
        "sequence_bytes": planner.pools.sequence_bytes(capacity.max_total_tokens),
        "planned_bytes": planner.charged_bytes(plan),
        "budget_bytes": planner.budget_bytes,
    }
    return json.dumps(described, indent=2)
