"""The memory plan: from the config and the budget alone, what a rank allocates and which limits it can serve.

Every rank plans for the fullest one, so all reach the same plan. Nothing here depends on what is free at the moment:
`sharing.py` fits a plan beside other launches.
"""

import math
from bisect import bisect_right
from dataclasses import dataclass, replace
from functools import cache, partial

import torch

from lockstep.kernels.layouts import BLOCK_TOKENS, Extent
from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.runtime.pretrained import Resolver, resolve_config
from lockstep.proto.sampling import blocks_for
from lockstep.proto.settings import ShardSettings
from lockstep.proto.shard_pb2 import Capacity
from lockstep.shard.devices import collectives
from lockstep.shard.devices.device import Footprint, find_backend
from lockstep.shard.execution import runner
from lockstep.shard.execution.graphs import count_graphs
from lockstep.shard.execution.inputs import StepShape
from lockstep.shard.execution.kv_pool import CacheShape
from lockstep.shard.model.config import load_config
from lockstep.shard.model.drafts import blueprints, load_draft_config
from lockstep.shard.model.heads.language_model import LanguageModel
from lockstep.shard.model.inputs.segments import SegmentsSpec
from lockstep.shard.model.lora import LoraShape, lora_shape
from lockstep.shard.model.model import Blueprint, widest
from lockstep.shard.model.partition import Partition
from lockstep.shard.model.spec import ModelSpec
from lockstep.shard.model.vision.tower import Tower
from lockstep.shard.planning.images import (
    STORE_ROW,
    TOWER_ROW,
    TOWER_WORKSPACE_ROW,
    step_tokens,
    tower_capacity,
    tower_rows,
)
from lockstep.shard.planning.pooling import pooling_limits
from lockstep.shard.planning.pools import KV_ROW, NoPools, Pools
from lockstep.shard.planning.shard_count import fewest_shards
from lockstep.shard.units import show_bytes
from lockstep.shard.weights.loader import staging_bytes

DRAFT_TOKENS = {"cpu": 256, "cuda": 1024}  # that a draft model catches up on in one step
UPDATE_BYTES = 192 << 20  # for transformers, to read the config that comes with new weights
DEFAULT_STEP_TOKENS = {"cpu": 512, "cuda": 4096}
LOGIT_ROWS = {"cpu": 64, "cuda": 256}  # enough that a pass of the head is bound by arithmetic
MAX_DERIVED_SEQUENCES = 512
MIN_DERIVED_LENGTH = 256
# What the router may hold for a block: its place in the prefix cache, and its share of the memory budget.
ROUTER_BLOCK_BYTES = 320 * BLOCK_TOKENS
KV_DTYPES = {
    "fp8_e4m3fn": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
    "int16": torch.int16,
    "float32": torch.float32,
}


@dataclass(frozen=True)
class MemoryPlan:
    capacity: Capacity
    rows: dict[str, int]  # bytes of one rank

    @property
    def rank_bytes(self) -> int:
        return sum(self.rows.values())

    @property
    def kv_tokens(self) -> int:
        return max(self.capacity.num_blocks - 1, 0) * BLOCK_TOKENS


class Planner:
    def __init__(
        self, settings: ShardSettings, config: ModelSpec, footprint: Footprint, draft: ModelSpec | None = None
    ) -> None:
        self.generates = config.task.kind == "generate"
        if not self.generates:
            settings = replace(settings, limits=pooling_limits(settings.limits, config, footprint.device_type))
        self.settings, self.config, self.footprint, self.draft = settings, config, footprint, draft
        self.kv_dtype = KV_DTYPES.get(settings.model.kv_cache_dtype or "", footprint.kv_dtype)
        self.kv_dtype_name = "" if config.task.encoder else str(self.kv_dtype).removeprefix("torch.")
        self.on_cpu = footprint.device_type == "cpu"
        if settings.model.kv_cache_dtype in ("int16", "float32") and not self.on_cpu:
            raise StartupError(
                f"--kv-cache-dtype {self.kv_dtype_name} is for CPUs; on a GPU the cache has the type of --dtype"
            )
        limits = settings.limits
        self._step_tokens = step_tokens(
            config.tower, limits.max_batch_prefill_tokens, DEFAULT_STEP_TOKENS[footprint.device_type]
        )
        sequences = limits.max_batch_size or min(limits.max_concurrent_requests, MAX_DERIVED_SEQUENCES)
        self._step_sequences = min(sequences, self._step_tokens)
        self.ranks = [self.blueprints(rank) for rank in range(settings.world_size)]
        self.towers = [tower for rank in range(settings.world_size) if (tower := self.tower(rank))]
        self._tower_extents = [each.scratch_extents() for each in self.towers]
        self.loras = list(map(self._lora_shape, range(settings.world_size)))
        caches = list(map(self.cache_shape, self.ranks))
        self.pools = (
            NoPools() if config.task.encoder else Pools(caches, limits, self._step_tokens, self._step_sequences)
        )
        self._record_bytes = -(-ROUTER_BLOCK_BYTES // settings.world_size) * self.on_cpu  # a rank's share, a block
        self._fixed_rows = {
            name: max(sum(source.num_bytes(footprint.packed_bytes) for source in each.sources) for each in by_rank)
            for name, by_rank in zip(("weights", "draft model"), zip(*self.ranks, strict=True), strict=False)
        }
        # One more is held whole in host memory while it is loaded.
        self._fixed_rows["adapters"] = max(
            (each.slots + self.on_cpu) * each.slot_bytes(footprint.packed_bytes) if each else 0 for each in self.loras
        )
        self._fixed_rows |= tower_rows(self.towers, footprint) if self.towers else {}
        self.self_drafts = bool(draft and draft.rounds_target)
        staging = [
            max(staging_bytes(each.sources) for each in by_rank) * self.on_cpu
            for by_rank in zip(*self.ranks, strict=True)
        ]
        self._late_staging_bytes = staging.pop() if self.self_drafts else 0  # the copy is built beside the cache
        self._staging_bytes = max([*staging, *(staging_bytes(each.sources) * self.on_cpu for each in self.towers)])

    @property
    def budget_bytes(self) -> int:
        """The whole launch's on the CPU, and one GPU's otherwise."""
        memory, total = self.settings.memory, self.footprint.total_bytes
        return min(memory.limit_bytes or total, total) if self.on_cpu else int(total * memory.cuda_fraction)

    def charged_bytes(self, plan: MemoryPlan) -> int:
        """What a plan takes of `budget_bytes`."""
        if not self.on_cpu:
            return plan.rank_bytes
        return self.front_bytes(plan) + self.settings.memory.local_shards * plan.rank_bytes

    def front_bytes(self, plan: MemoryPlan) -> int:
        """The launcher's and the router's part of a CPU launch."""
        memory = self.settings.memory
        return memory.reserved_bytes + memory.local_shards * plan.capacity.num_blocks * self._record_bytes

    def claimed_bytes(self, plan: MemoryPlan) -> tuple[int, int]:
        """What a CPU launch needs, and how much more it takes if other launches leave room.

        A cache that nobody sized may shrink, so that the launch still starts.
        """
        needed = whole = self.charged_bytes(plan)
        if self._uses_default_pool and self.settings.limits.max_batch_total_tokens is None:
            shortest, _ = self._length_range()
            needed = self.charged_bytes(self._plan_for(shortest, 0))
        return needed, whole - needed

    def plan(self) -> MemoryPlan:
        length = self._longest_sequence()
        return self._plan_for(length, self._largest_scale(length))

    def blueprints(self, rank: int) -> list[Blueprint]:
        """New ones: the model's, and then the draft model's if there is one."""
        partition = Partition(rank, self.settings.world_size)
        return blueprints(self.config, self.draft, partition, self.footprint.activation_dtype, self.kv_dtype)

    def tower(self, rank: int) -> Tower | None:
        """A new one."""
        spec, partition = self.config.tower, Partition(rank, self.settings.world_size)
        return Tower(spec, partition, self.footprint.activation_dtype) if spec else None

    def _lora_shape(self, rank: int) -> LoraShape | None:
        model, tower = self.ranks[rank][0], self.towers[rank].projections if self.towers else {}
        if not isinstance(model.head, LanguageModel):
            return None
        head = model.head.projection.source
        return lora_shape(model.layer_projections, head, tower, self.config.dtype, self.settings.adapters)

    def cache_shape(self, rank: list[Blueprint]) -> CacheShape:
        return CacheShape(rank, self.settings.limits.max_total_tokens or self.config.usual_length)

    def step_shape(self, capacity: Capacity) -> StepShape:
        logit_rows = min(LOGIT_ROWS[self.footprint.device_type], capacity.max_step_tokens)
        sampled_rows = capacity.max_step_sequences * (1 + self.settings.limits.speculate)
        shape = StepShape(
            tokens=capacity.max_step_tokens,
            sequences=capacity.max_step_sequences,
            positions=capacity.max_total_tokens,
            logit_rows=logit_rows,
            vocab_size=self.config.vocab_size,
            sampled_rows=min(max(sampled_rows, logit_rows), capacity.max_step_tokens),
            windowed=capacity.window_blocks > 0,
            recurrent=capacity.state_slots > 0,
            adapter_slots=self.loras[0].slots if self.loras[0] else 0,
            final_states=bool(self.draft and self.draft.extends_target),
            draft_passes=self.settings.limits.speculate if self.draft else 0,
        )
        if tower := self.config.tower:
            lookaheads, shifts = tower.processor.bidirectional, bool(tower.rope_axes)
            return replace(shape, stored_rows=True, lookaheads=lookaheads, shifts=shifts)
        return shape if self.generates else self._pooling_shape(shape)

    def _pooling_shape(self, shape: StepShape) -> StepShape:
        rows, width, tokens = shape.sequences, self.ranks[0][0].head.out.row[-1], self.config.input
        shape = replace(shape, logit_rows=rows, sampled_rows=rows, vector_width=width, encoder=self.config.task.encoder)
        if isinstance(tokens, SegmentsSpec):
            return replace(shape, token_types=tokens.num_types, pad_id=tokens.pad_id)
        return shape

    def draft_shape(self, capacity: Capacity) -> StepShape:
        rows = min(LOGIT_ROWS[self.footprint.device_type], capacity.max_draft_tokens)
        sampled = max(rows, capacity.max_step_sequences * self.self_drafts)  # only the copy's passes have masks
        sizes = {"tokens": capacity.max_draft_tokens, "logit_rows": rows, "sampled_rows": sampled, "adapter_slots": 0}
        windowed = self.self_drafts and capacity.window_blocks > 0
        shape = replace(self.step_shape(capacity), windowed=windowed, recurrent=False, **sizes)  # type: ignore[arg-type]
        # No drafter sees images, but one that is made of the model has its rope.
        shifts = shape.shifts and (shape.final_states or self.self_drafts)
        return replace(shape, stored_rows=False, lookaheads=False, shifts=shifts)

    def shapes(self, capacity: Capacity) -> list[StepShape]:
        """One for each of a rank's blueprints."""
        return [self.step_shape(capacity), *([self.draft_shape(capacity)] if self.draft else [])]

    def extents(self, rank: int, capacity: Capacity) -> list[Extent]:
        return [
            each.extent(shape.tokens, shape.sequences, shape.logit_rows, shape.positions)
            for each, shape in zip(self.ranks[rank], self.shapes(capacity), strict=True)
        ]

    def scratch_extent(self, rank: int, capacity: Capacity) -> Extent:
        """What the rank's ops must be ready for."""
        extents, lora = self.extents(rank, capacity), self.loras[rank]
        own = widest(*extents, *([lora.extent(extents[0])] if lora else []))
        tower = self._tower_extents[rank] if self.towers else []
        tower = [*tower, *(map(lora.extent, tower) if lora else ())]
        # A CPU's ops share one buffer, so the tower's many rows need not be as wide as the decoder's.
        return max([own, *tower], key=self.footprint.scratch_bytes) if self.on_cpu else widest(own, *tower)

    def gathered(self, capacity: Capacity) -> collectives.Arenas:
        """Those whose buffers ranks exchange."""
        own = self.ranks[0][0].needs.arena, self.extents(0, capacity)[0]
        return [own, *((each.needs.arena, each.extent) for each in self.towers[:1])]

    def _arena_bytes(self, rank: int, capacity: Capacity) -> int:
        extents, lora = self.extents(rank, capacity), self.loras[rank]
        total = self.footprint.scratch_bytes(self.scratch_extent(rank, capacity))
        total += sum(map(runner.buffer_bytes, self.shapes(capacity)))
        total += sum(each.needs.arena.num_bytes(extent) for each, extent in zip(self.ranks[rank], extents, strict=True))
        return total + (sum(lora.buffer_sizes(extents[0])) * self.footprint.activation_dtype.itemsize if lora else 0)

    def _longest_sequence(self) -> int:
        shortest, longest = self._length_range()
        least = self._plan_for(shortest, 0)
        if self._spare_bytes(least) < 0:
            raise StartupError(self._explain_shortfall(least))
        # With no limit given, the machine has other tenants: a length that nobody asked for takes half of what is left.
        kept_free = self._spare_bytes(least) // 2 if self._uses_default_pool else 0

        def too_long(length: int) -> bool:
            return self._spare_bytes(self._plan_for(length, blocks_for(length))) < kept_free

        if not too_long(longest):
            return longest
        return shortest + bisect_right(range(shortest + 1, longest), False, key=too_long)

    def _length_range(self) -> tuple[int, int]:
        """What the flags and the model leave open for --max-total-tokens."""
        limits = self.settings.limits
        pool = limits.max_batch_total_tokens
        if (total := limits.max_total_tokens) is not None:
            self.config.check_length(total)
            shortest = longest = total
            asked = f"--max-total-tokens is {total}"
        else:
            longest = min(self.config.usual_length, pool or self.config.usual_length)
            shortest = max(min(MIN_DERIVED_LENGTH, longest), 2)
            asked = "a prompt and its answer take at least 2 tokens"
        if (prompt := limits.max_input_tokens) is not None:
            if prompt >= (total or self.config.max_positions):
                bound = asked if total else f"the model has {self.config.max_positions} positions"
                raise StartupError(f"--max-input-tokens is {prompt}, but {bound}; lower it to leave room for an answer")
            if prompt >= shortest:
                shortest, asked = prompt + 1, f"--max-input-tokens is {prompt}"
        if pool is not None and pool < shortest:
            raise StartupError(f"--max-batch-total-tokens is {pool}, but {asked}; raise it to {shortest} or more")
        return shortest, longest

    def _largest_scale(self, length: int) -> int:
        def cache_bytes(scale: int) -> int:
            return sum(self.pools.rows(self.pools.sizes(length, scale)).values())

        def charged(scale: int) -> int:
            return cache_bytes(scale) + self.pools.sizes(length, scale).num_blocks * self._record_bytes

        scales = range(1, self.pools.useful_scale(length) + 1)
        scale = bisect_right(scales, charged(0) + self._spare_bytes(self._plan_for(length, 0)), key=charged)
        if self._uses_default_pool:
            tenth = self.footprint.total_bytes // 10 // self.settings.memory.local_shards
            asked = blocks_for(self.settings.limits.max_batch_total_tokens or length)
            return min(scale, max(bisect_right(scales, tenth, key=cache_bytes), asked))
        return scale

    @property
    def _uses_default_pool(self) -> bool:
        return self.on_cpu and self.settings.memory.limit_bytes is None

    def _spare_bytes(self, plan: MemoryPlan) -> int:
        sharers = self.settings.memory.local_shards if self.on_cpu else 1
        return (self.budget_bytes - self.charged_bytes(plan)) // sharers

    def _plan_for(self, length: int, scale: int) -> MemoryPlan:
        """See `Pools` for the scale. At 0 they hold one sequence."""
        limits, footprint = self.settings.limits, self.footprint
        capacity = Capacity(
            max_input_tokens=limits.max_input_tokens or length - self.generates,
            max_total_tokens=length,
            max_step_tokens=self._step_tokens,
            max_step_sequences=self._step_sequences,
            max_draft_tokens=min(max(DRAFT_TOKENS[footprint.device_type], self._step_sequences), self._step_tokens)
            * bool(self.draft),
        )
        capacity.MergeFrom(self.pools.sizes(length, scale))
        if self.towers:
            capacity.MergeFrom(tower_capacity(self.towers[0], footprint))
        arena_bytes = max(self._arena_bytes(rank, capacity) for rank in range(len(self.ranks)))
        cache_rows = self.pools.rows(capacity)
        # Unless weights may change, loading is over before the cache and the workspace exist, and borrows their room.
        borrowed = (
            -UPDATE_BYTES * self.on_cpu if self.settings.adapters.update_dir else sum(cache_rows.values()) + arena_bytes
        )
        rows = {
            **self._fixed_rows,
            **cache_rows,
            "workspace": arena_bytes,
            "gathers": collectives.link_bytes(self.settings, self.gathered(capacity)),
            "loading": max(self._staging_bytes - borrowed, 0) + self._late_staging_bytes,
            "graphs": footprint.graph_bytes
            * sum(count_graphs(self.settings.cuda_graphs, limits.speculate, each) for each in self.shapes(capacity)),
            **footprint.runtime_bytes,
        }
        return MemoryPlan(capacity, {name: size for name, size in rows.items() if size > 0})

    def _explain_shortfall(self, least: MemoryPlan) -> str:
        needed, memory, total = self.charged_bytes(least), self.settings.memory, self.footprint.total_bytes
        names = {KV_ROW: f"KV cache for one sequence of {least.capacity.max_total_tokens:,} tokens"}
        parts = ", ".join(f"{names.get(name, name)} {show_bytes(size)}" for name, size in least.rows.items())
        remedies = []
        if self.on_cpu:
            shards = f"each of {memory.local_shards} shards: " if memory.local_shards > 1 else ""
            need = f"the launch needs {show_bytes(needed)} ({shards}{parts}; "
            need += f"launcher and router {show_bytes(self.front_bytes(least))})"
            if needed <= total:
                remedies.append(f"raise --memory-limit to {-(-needed >> 20)}MiB")
        else:
            need = f"each GPU needs {show_bytes(needed)} ({parts})"
            fraction = math.ceil(100 * needed / total) / 100
            remedies += [f"raise --cuda-memory-fraction to {fraction:g}"] if fraction <= 1 else self._more_shards()
        missing = -self._spare_bytes(least)
        if least.rows.get(KV_ROW, 0) > missing:
            remedies.append(f"lower --max-{'total' if self.settings.limits.max_total_tokens else 'input'}-tokens")
        if least.rows["workspace"] > missing:
            remedies.append("lower --max-batch-prefill-tokens")
        if sum(least.rows.get(name, 0) for name in (TOWER_ROW, TOWER_WORKSPACE_ROW, STORE_ROW)) > missing:
            remedies.append("pass --no-images")
        if self.config.formats.quantization is None and least.rows["weights"] // 2 > missing:
            remedies.append("pass --quantize fp8, int8 or int4")
        return f"{need}, but {self.describe_budget()}; {', or '.join(remedies or ['choose a smaller model'])}"

    def _more_shards(self) -> list[str]:
        """The remedy, if any count fits. Where the length is left open, the fewest may serve only a short one."""

        @cache
        def planner(count: int) -> Planner:
            return Planner(replace(self.settings, world_size=count), self.config, self.footprint, self.draft)

        def fits(length: int, count: int) -> bool:
            return planner(count)._spare_bytes(planner(count)._plan_for(length, 0)) >= 0

        (shortest, longest), weight_bytes = self._length_range(), planner(1)._fixed_rows["weights"]
        first = max(self.settings.world_size, weight_bytes // max(self.budget_bytes, 1)) + 1
        if not (fewest := fewest_shards(first, partial(fits, shortest))):
            return []
        roomy = fewest_shards(fewest, partial(fits, longest)) or fewest
        return [f"raise --num-shard to {fewest}" + f" ({roomy} for sequences of {longest:,} tokens)" * (roomy > fewest)]

    def describe_budget(self) -> str:
        total, budget = self.footprint.total_bytes, show_bytes(self.budget_bytes)
        if not self.on_cpu:
            return f"--cuda-memory-fraction {self.settings.memory.cuda_fraction:g} of {show_bytes(total)} is {budget}"
        return f"--memory-limit is {budget}" if self.budget_bytes < total else f"the machine or cgroup has {budget}"


def make_planner(settings: ShardSettings, resolve: Resolver = resolve_config) -> Planner:
    on_cpu = settings.device == "cpu"
    limits = settings.limits
    config = load_config(settings.model, limits.max_total_tokens, resolve, on_cpu, limits.max_input_tokens)
    draft = load_draft_config(settings.draft_model, config, resolve, on_cpu) if settings.draft_model else None
    return Planner(settings, config, find_backend(settings.device).footprint(settings, config.dtype), draft)
