"""Warm-up: allocate what the plan promised, capture, prove that the largest step runs, and measure the device."""

import logging
import threading
from copy import copy
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from time import perf_counter

from lockstep.proto.sampling import MAX_LOGIT_BIASES, MAX_TOP_N, Sampling, blocks_for
from lockstep.proto.shard_pb2 import Capacity, Step, WarmupResponse
from lockstep.shard import self_draft, self_test
from lockstep.shard.devices.collectives import join_ranks
from lockstep.shard.devices.device import Device
from lockstep.shard.execution.graphs import graph_sizes
from lockstep.shard.execution.pooling import runner_for
from lockstep.shard.execution.runner import Runner
from lockstep.shard.execution.synthetic import SyntheticChunk, build_step, common_blocks, spread_chunks, square_unit
from lockstep.shard.execution.tower import TowerRunner
from lockstep.shard.model.lora import Lora
from lockstep.shard.model.model import Blueprint, Model
from lockstep.shard.model.partition import Gather
from lockstep.shard.model.vision.tower import Tower
from lockstep.shard.model.weights import ModelWeights
from lockstep.shard.planning.planner import Planner
from lockstep.shard.weights.sources import MatrixSource

log = logging.getLogger(__name__)

# The fewest tokens at which a step is well bound by arithmetic. The measurement is part of every launch's time.
MEASURED_TOKENS = {"cpu": 48, "cuda": 2048}
MEASURED_PATCHES = 144  # likewise, for a tower on a CPU


def warm_up(
    planner: Planner, device: Device, weights: ModelWeights, draft: ModelWeights | None, capacity: Capacity
) -> tuple[Runner, WarmupResponse]:
    """Every rank runs the same steps here, so they may depend on `capacity` but never on a timing."""
    settings, ops = planner.settings, device.ops
    if planner.draft and not capacity.max_draft_tokens:  # another node had no room for the drafter
        planner, draft = Planner(settings, planner.config, planner.footprint), None
    ops.reserve(planner.scratch_extent(settings.rank, capacity))
    link = join_ranks(settings, device, planner.gathered(capacity))
    runner = build_runner(planner, device, weights, draft, capacity, link.gather)

    for each in filter(None, (runner, runner.drafter)):
        if not planner.on_cpu:
            each.cache.clear()  # the worst step attends to slots that nothing has written
            each.run(worst_step(each), replay=False)
        if ops.skips_padding:
            each.prepare([each.shape.tokens] if link.capturable else [])
        else:
            graphs = graph_sizes(settings.cuda_graphs if link.capturable else (), settings.limits.speculate, each.shape)
            each.prepare(graphs)
            log.info("Captured graphs for steps of %s tokens", ", ".join(map(str, sorted(graphs))) or "no")
    response = _measure(runner, MEASURED_TOKENS[planner.footprint.device_type])
    if runner.tower:
        if not planner.on_cpu:
            _compile_tower(runner, runner.tower.tower)
        response.MergeFrom(_measure_tower(runner, runner.tower.tower, planner.footprint.device_type))
    device.self_test(partial(self_test.run, planner, runner, link.gather))

    def attach(blueprint: Blueprint, rounded: ModelWeights) -> None:
        drafter = _add_drafter(planner, device, runner, blueprint, rounded)
        drafter.prepare([drafter.shape.tokens] if link.capturable else [])

    if planner.on_cpu:
        threading.Thread(target=runner.cache.prefault, name="prefault", daemon=True).start()
    if planner.self_drafts:
        self_draft.CopyBuilder(planner, runner, attach).start()
    return runner, response


def build_runner(
    planner: Planner,
    device: Device,
    weights: ModelWeights,
    draft: ModelWeights | None,
    capacity: Capacity,
    gather: Gather | None,
) -> Runner:
    rank, ops = planner.settings.rank, device.ops
    blueprints, shapes, extents = planner.blueprints(rank), planner.shapes(capacity), planner.extents(rank, capacity)
    pool, lora_shape = planner.cache_shape(blueprints).allocate(ops, capacity), planner.loras[rank]
    lora = Lora(lora_shape, weights, extents[0], ops) if lora_shape else None
    model = Model(blueprints[0], weights, extents[0], ops, gather, lora)
    tower = TowerRunner(blocks, model, device, capacity.stored_rows) if (blocks := planner.tower(rank)) else None
    runner = runner_for(shapes[0])(model, device, pool, shapes[0], capacity, tower=tower)
    if draft:
        _add_drafter(planner, device, runner, blueprints[1], draft)
    return runner


def _add_drafter(
    planner: Planner, device: Device, target: Runner, blueprint: Blueprint, weights: ModelWeights
) -> Runner:
    limits, shape = copy(target.capacity), planner.draft_shape(target.capacity)
    limits.max_step_tokens = shape.tokens
    extent = planner.extents(planner.settings.rank, target.capacity)[1]
    model = Model(blueprint, weights, extent, device.ops, target.model.gather)
    return Runner(model, device, target.cache, shape, limits, target)


def worst_step(runner: Runner) -> Step:
    """The most tokens in the most sequences, with every row scored or sampled and every option of the sampler on."""
    capacity, vocab_size = runner.capacity, runner.vocab_size
    sampling = Sampling(
        temperature=0.9,
        top_k=vocab_size - 1,
        top_p=0.9,
        typical_p=0.9,
        repetition_penalty=1.1,
        count_penalty=0.1,
        watermark_gamma=0.5,
        watermark_delta=1.0,
        top_n=MAX_TOP_N,
        logit_bias=tuple((token, 1.0) for token in range(min(MAX_LOGIT_BIASES, vocab_size))),
    )
    mask = b"\xff" * 4 * runner.shape.mask_words
    *others, last = (
        replace(chunk, sampling=sampling, targets=chunk.token_ids[1:], masks=mask)
        if not runner.shape.vector_width
        else chunk
        for chunk in spread_chunks(capacity.max_step_tokens, capacity)
    )
    # No buffer grows with the context, so one long sequence proves what all would, in a fraction of the time.
    table = list(islice(cycle(common_blocks(capacity)), blocks_for(capacity.max_total_tokens)))
    return build_step([*others, replace(last, start=capacity.max_total_tokens - len(last.token_ids), blocks=table)])


def _measure(runner: Runner, tokens: int) -> WarmupResponse:
    prompt = spread_chunks(min(tokens, runner.capacity.max_step_tokens), runner.capacity, sequences=1)
    decode = [SyntheticChunk([0], [1])]
    decode_s, prompt_s, again_s = (_time(runner, build_step(chunks)) for chunks in (decode, prompt, decode))
    rate, step_s = len(prompt[0].token_ids) / prompt_s, min(decode_s, again_s)
    draft_s = _time_a_draft(runner, runner.drafter, step_s) if runner.drafter else 0
    return WarmupResponse(
        prefill_tokens_per_second=rate, free_rows=max(1, round(step_s * rate)), draft_cost=draft_s / step_s
    )


def _compile_tower(runner: Runner, tower: Tower) -> None:
    """A tower runs at each unit's own size, and the size chooses a matmul's tiles."""
    for halvings in range(tower.spec.processor.max_rows.bit_length()):
        unit = square_unit(tower.spec, tower.spec.processor.max_patches >> halvings, range(len(tower.stages)))
        runner.run(build_step([], encodes=[unit]))


def _measure_tower(runner: Runner, tower: Tower, device_type: str) -> WarmupResponse:
    """A CPU times one layer of a small unit, and a GPU the largest unit.

    Attention's share of the time is taken to be its share of the arithmetic.
    """
    spec, count = tower.spec, len(tower.stages)
    stages = range(1, 3) if device_type == "cpu" and spec.layers else range(count)
    patches = MEASURED_PATCHES if device_type == "cpu" else spec.processor.max_patches
    unit = square_unit(spec, patches, stages)
    seconds = []
    for _ in range(2):
        runner.run(build_step([], encodes=[square_unit(spec, patches, range(1))]))
        seconds.append(_time(runner, build_step([], encodes=[unit])) / len(stages))
    matrices = (each for each in tower.sources if isinstance(each, MatrixSource))
    weights = sum(each.height * each.stored_width for each in matrices) * tower.partition.world_size
    attention = 2 * spec.hidden_size * len(spec.layers) / weights / spec.processor.patch**2
    pixels = unit.height * unit.width
    linear = min(seconds) / (pixels + attention * pixels**2)
    return WarmupResponse(stage_seconds_linear=linear, stage_seconds_quadratic=linear * attention)


def _time_a_draft(runner: Runner, drafter: Runner, step_s: float) -> float:
    """Its pass and, where a row reads experts of its own, the row that checks it."""
    pass_s = min(_time(drafter, build_step([SyntheticChunk([0], [1])])) for _ in range(2))
    if not runner.model.extent.experts_per_token or runner.capacity.max_step_tokens < 2:
        return pass_s
    checked = build_step([SyntheticChunk([0, 1], [1], sampled_rows=2)])
    return pass_s + max(min(_time(runner, checked) for _ in range(2)) - step_s, 0)


def _time(runner: Runner, step: Step) -> float:
    started = perf_counter()
    runner.run(step)
    return perf_counter() - started
