"""The checks that end a GPU's warm-up. They use the model's own types and heads, so they need few further compiles."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from lockstep.kernels.layouts import Extent
from lockstep.kernels.ops import Ops
from lockstep.kernels.testing import matmul, rows, sampling
from lockstep.kernels.testing.catalogue import LONG_CONTEXT, WIDE_INPUTS, accuracy, standalone
from lockstep.kernels.testing.rig import Case, Mismatch, require_same_bits
from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.sampling import BLOCK_TOKENS, Sampling
from lockstep.shard.execution.runner import Runner
from lockstep.shard.execution.synthetic import SyntheticChunk, blocks_for, build_step, common_blocks, square_unit
from lockstep.shard.execution.tower import TowerRunner
from lockstep.shard.model.model import Blueprint
from lockstep.shard.model.partition import Gather, Split
from lockstep.shard.planning.planner import Planner
from lockstep.shard.weights.sources import MatrixSource

log = logging.getLogger(__name__)

PROMPT_TOKENS = 20
NEIGHBOUR_TOKENS = 272  # enough for a prompt's matmul tiles
TOWER_PATCHES = 256
SAMPLING = Sampling(seed=1, temperature=1.0, top_n=4, raw_logprobs=True)


def run(planner: Planner, runner: Runner, gather: Gather | None, ops: Ops) -> None:
    """`ops` is a new backend on the runner's device, since the model's may have too little scratch for the cases."""
    settings, experts = planner.settings, 4 if runner.model.extent.num_experts else 0
    heads, vocab_size = runner.model.extent.heads, runner.model.extent.vocab_size
    ops.reserve(Extent(2 * LONG_CONTEXT, 8, 8, LONG_CONTEXT, heads, WIDE_INPUTS, vocab_size, experts, experts // 2))
    doing = "a gather"
    try:
        if gather:
            check_gather(gather, ops, settings.rank, settings.world_size)
        doing = "the model"
        (check_vectors if runner.shape.vector_width else check_model)(runner)
        if runner.tower:
            doing = "the vision tower"
            check_tower(runner, runner.tower)
        for case in kernel_cases(runner.model.blueprint, *(runner.tower.tower.needs.cases if runner.tower else ())):
            doing = case.name
            case.check(ops)
    except Mismatch as error:
        raise StartupError(
            f"the GPU failed its self-test in {doing}: {error}; run `make gpu-check`, or pass --device cpu"
        ) from error
    log.info("The GPU passed its self-test")


def kernel_cases(model: Blueprint, *others: Case) -> list[Case]:
    """Those of the ops that every model calls, and then its blocks' own."""
    config = model.config
    cases = [
        accuracy(matmul.embedding, matmul.Storage(config.dtype), 100, 128),
        accuracy(rows.norm, config.hidden_size, False, config.norm.kind.name),
    ]
    for format in (each.format for each in model.sources if isinstance(each, MatrixSource) and each.format.blocks):
        cases.append(accuracy(matmul.product, matmul.Storage.of(format), 3, 64, 512))
        if not format.bytes_per_input():  # a table is never reordered
            cases.append(accuracy(matmul.embedding, matmul.Storage.of(format), 100, 512))
    if config.task.kind == "generate":
        cases.append(standalone(sampling.every_rule, config.vocab_size, ("greedy", "everything")))
    return list({case.name: case for case in (*cases, *model.needs.cases, *others)}.values())


def check_gather(gather: Gather, ops: Ops, rank: int, world_size: int) -> None:
    expected = torch.arange(world_size, dtype=torch.float32)[None] + 1
    buffer = (expected * (expected == rank + 1)).to(ops.device)
    gather(buffer, Split(tuple(range(world_size + 1)), rank), ops.empty((1,), torch.int32).fill_(1))
    require_same_bits("passing between ranks", buffer, expected)


def check_model(runner: Runner) -> None:
    """One position's logprobs: at the end of a prompt, after a neighbour, and as a decode, eager and replayed."""
    prompt, neighbours = _prompt_and_neighbours(runner)
    length = len(prompt.token_ids)
    decode = replace(prompt, token_ids=prompt.token_ids[-1:], start=length - 1, source=int(length > 1))

    alone = _last_row(runner, [prompt], replay=False)
    if not alone.isfinite().all():
        raise Mismatch("its logprobs are not finite; if its type is float16, try --dtype bfloat16")
    require_same_bits("decoding instead of prefilling", _last_row(runner, [decode], replay=False), alone)
    require_same_bits("replaying a graph", _last_row(runner, [decode], replay=True), alone)
    for neighbour in neighbours:
        require_same_bits("a neighbour in the batch", _last_row(runner, [neighbour, prompt], replay=False), alone)


def check_vectors(runner: Runner) -> None:
    """One input's vector: alone and after a neighbour, eager and replayed."""

    def last_vector(chunks: Sequence[SyntheticChunk], replay: bool) -> Tensor:
        vectors = np.frombuffer(runner.run(build_step(chunks), replay).vectors, np.float32)
        return torch.tensor(vectors[-runner.shape.vector_width :])

    prompt, neighbours = _prompt_and_neighbours(runner)
    alone = last_vector([prompt], replay=False)
    if not alone.isfinite().all():
        raise Mismatch("its vectors are not finite; if its type is float16, try --dtype bfloat16")
    require_same_bits("replaying a graph", last_vector([prompt], replay=True), alone)
    for neighbour in neighbours:
        require_same_bits("a neighbour in the batch", last_vector([neighbour, prompt], replay=True), alone)


def check_tower(runner: Runner, tower: TowerRunner) -> None:
    """One unit's rows: in one step, and a stage at a time between the decoder's steps."""
    spec, stages = tower.tower.spec, range(len(tower.tower.stages))
    whole = square_unit(spec, TOWER_PATCHES, stages)
    runner.run(build_step([], encodes=[whole]))
    stored = tower.store[: len(whole.rows) // 4]
    at_once = stored.clone()
    if not at_once.isfinite().all():
        raise Mismatch("its rows are not finite; if its type is float16, try --dtype bfloat16")
    stored.zero_()
    for stage in stages:
        part = square_unit(spec, TOWER_PATCHES, stages[stage : stage + 1])
        runner.run(build_step([SyntheticChunk([0], [1])], encodes=[part]))
    require_same_bits("cutting it into steps", stored, at_once)


def _prompt_and_neighbours(runner: Runner) -> tuple[SyntheticChunk, list[SyntheticChunk]]:
    """There is one neighbour, if a step has room for it."""
    capacity = runner.capacity
    length = min(PROMPT_TOKENS, capacity.max_total_tokens, capacity.max_step_tokens)
    tokens = [(37 * index + 11) % runner.vocab_size for index in range(max(length, NEIGHBOUR_TOKENS))]
    prompt = SyntheticChunk(tokens[:length], range(1, 1 + blocks_for(length)), sampling=SAMPLING, saves={length - 1: 1})
    free_blocks = common_blocks(capacity)[blocks_for(length) :]
    room = min(NEIGHBOUR_TOKENS, capacity.max_total_tokens, capacity.max_step_tokens - length)
    room = min(room, BLOCK_TOKENS * len(free_blocks)) if capacity.num_blocks else room
    fits = room and capacity.max_step_sequences > 1
    return prompt, [SyntheticChunk(tokens[::-1][:room], free_blocks)] if fits else []


def _last_row(runner: Runner, chunks: Sequence[SyntheticChunk], replay: bool) -> Tensor:
    result = runner.run(build_step(chunks), replay)
    chosen, top = np.frombuffer(result.logprobs, np.float32), np.frombuffer(result.top_logprobs, np.float32)
    return torch.tensor([chosen[-1], *top[-SAMPLING.top_n :]])
