"""A memory plan as people read it."""

from lockstep.proto.sampling import BLOCK_TOKENS
from lockstep.shard.planning.planner import KV_ROW, MemoryPlan, Planner
from lockstep.shard.units import show_bytes


def render(planner: Planner, plan: MemoryPlan) -> str:
    capacity, memory = plan.capacity, planner.settings.memory
    notes = {
        "weights": planner.config.formats.quantization or planner.config.dtype_name,
        KV_ROW: f"{(capacity.num_blocks - 1) * BLOCK_TOKENS:,} tokens, {str(planner.kv_dtype).removeprefix('torch.')}",
        "workspace": f"{capacity.max_step_tokens:,} tokens of {capacity.max_step_sequences:,} sequences a step",
    }
    rows = [(name, size, notes.get(name, "")) for name, size in plan.rows.items()]
    if planner.on_cpu:
        rows += [
            ("each shard", plan.rank_bytes, f"times {memory.local_shards}"),
            ("launcher and router", planner.front_bytes(plan), ""),
            ("whole launch", planner.charged_bytes(plan), planner.describe_budget()),
        ]
    else:
        rows.append(("each card", plan.rank_bytes, planner.describe_budget()))
    title = f"Memory plan for up to {capacity.max_input_tokens:,} tokens in and {capacity.max_total_tokens:,} in all"
    return "\n".join([title, *(f"{name:<22}{show_bytes(size):>11}  {note}".rstrip() for name, size, note in rows)])
