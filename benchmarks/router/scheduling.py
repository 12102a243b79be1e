"""The CPU time of planning, encoding and committing a step, while requests come and go and the cache is evicted."""

import random
import time
from dataclasses import dataclass
from itertools import count

from lockstep.proto.sampling import BLOCK_TOKENS, Sampling
from lockstep.router.engine.wire import encode_step
from lockstep.router.scheduling.budget import PromptBudget
from lockstep.router.scheduling.cache import Cache
from lockstep.router.scheduling.pool import ROOT, BlockPool
from lockstep.router.scheduling.scheduler import Policy, Scheduler
from lockstep.router.scheduling.sequence import Sequence
from lockstep.router.scheduling.speculator import Speculator

PROMPT_TOKENS = 200
NEW_TOKENS = (100, 300)


@dataclass(frozen=True)
class StepCost:
    scheduling_ms: float  # adding, planning, committing and releasing
    encoding_ms: float
    sequences: float  # in a step, on average
    cached_blocks: int  # evictable, at the end


def measure(running: int, waiting: int, cached_blocks: int, steps: int) -> StepCost:
    rng, serials = random.Random(0), count()
    held_blocks = running * (PROMPT_TOKENS + sum(NEW_TOKENS) // 4 + BLOCK_TOKENS) // BLOCK_TOKENS
    cache = Cache(_full_pool(held_blocks + cached_blocks))
    scheduler = Scheduler(cache, Policy(max_step_tokens=8192, max_sequences=running), Speculator(cache))
    budget = PromptBudget(alone=8192, beside_streams=2048, most=2**20)
    body = rng.choices(range(49152), k=PROMPT_TOKENS - 1)

    def top_up() -> None:
        while len(scheduler.running) + len(scheduler.waiting) < running + waiting:
            length = PROMPT_TOKENS + rng.randint(*NEW_TOKENS)
            scheduler.add(Sequence([next(serials), *body], length, Sampling()))

    top_up()
    scheduler.plan(budget)
    samples = [7] * running
    warm_up = 2 * NEW_TOKENS[1]  # until the sequences' ages are mixed
    total_s = encoding_s = sequences = 0.0
    for number in range(warm_up + steps):
        began = time.thread_time()
        top_up()
        step = scheduler.plan(budget)
        planned = time.thread_time()
        if step:
            encode_step(step)
        encoded = time.thread_time()
        committed = scheduler.commit(samples)
        for chunk in committed.chunks:
            if len(chunk.sequence.tokens) == chunk.sequence.max_length:
                scheduler.release(chunk.sequence)
        if step is None:
            scheduler.plan(budget)
        if number >= warm_up:
            total_s += time.thread_time() - began
            encoding_s += encoded - planned
            sequences += len(committed.chunks)
    return StepCost(
        (total_s - encoding_s) / steps * 1e3, encoding_s / steps * 1e3, sequences / steps, scheduler.pool.evictable
    )


def _full_pool(blocks: int) -> BlockPool:
    """Every block is cached, so each one that is taken evicts another."""
    pool = BlockPool(blocks + 1)
    reserved = pool.reserve(blocks)
    for block in reserved:
        pool.publish(ROOT + (~block).to_bytes(4 * BLOCK_TOKENS, signed=True), block)
    pool.release(reserved)
    return pool
