"""Shows a memory plan. Run as a module, it is what `lockstep plan` starts: it reads config.json and nothing else."""

import sys

from lockstep.proto.control import Channel, Failed
from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.runtime.lifetime import die_with_launcher
from lockstep.proto.sampling import BLOCK_TOKENS
from lockstep.proto.settings import ShardSettings
from lockstep.shard.config import load_config
from lockstep.shard.device import find_backend
from lockstep.shard.memory import KV_ROW, MemoryPlan, Planner, show_bytes


def make_planner(settings: ShardSettings) -> Planner:
    config = load_config(settings.model)
    return Planner(settings, config, find_backend(settings.device).footprint(settings, config.dtype))


def render(planner: Planner, plan: MemoryPlan) -> str:
    capacity, memory = plan.capacity, planner.settings.memory
    notes = {
        "weights": planner.config.quantization or planner.config.dtype_name,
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


def main() -> int:
    die_with_launcher()
    channel = Channel.to_launcher()
    if (settings := channel.receive()) is None:
        return 0
    try:
        planner = make_planner(settings)
        print(render(planner, planner.plan()))
    except StartupError as error:
        channel.send(Failed(str(error)))
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
