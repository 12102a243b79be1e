"""The scheduler of an encoder, under random traffic."""

import random
from collections import deque

from lockstep.proto.sampling import Sampling
from lockstep.router.scheduling.budget import PromptBudget
from lockstep.router.scheduling.encoder import EncoderScheduler
from lockstep.router.scheduling.scheduler import Policy
from lockstep.router.scheduling.sequence import Pooling, Sequence

POLICY = Policy(max_step_tokens=64, max_sequences=8)
BUDGET = PromptBudget(alone=64, beside_streams=40, most=64)


def add(scheduler, request, length):
    scheduler.add(sequence := Sequence(range(length), length + 1, Sampling(), pooling=Pooling(request)))
    return sequence


def test_each_input_that_is_not_aborted_runs_once_and_whole_within_the_limits():
    draw, scheduler = random.Random(0), EncoderScheduler(POLICY)
    unplanned, in_flight = [], deque()
    for turn in range(4000):
        if turn < 3000 and draw.random() < 0.2:
            unplanned += [add(scheduler, turn % 5, draw.choice([1, 2, 9, 64])) for _ in range(draw.randint(1, 6))]
        if unplanned and draw.random() < 0.1:
            scheduler.release(unplanned.pop(draw.randrange(len(unplanned))))
        if step := scheduler.plan(BUDGET):
            assert step.token_ids == [token for chunk in step.chunks for token in chunk.sequence.tokens]
            assert len(step.token_ids) <= 64 and len(step.chunks) <= 8
            assert len(step.token_ids) - step.chunks[-1].length < 40
            for chunk in step.chunks:
                unplanned.remove(chunk.sequence)
            in_flight.append(step)
        assert set(scheduler.waiting) == set(unplanned)
        if in_flight and draw.random() < 0.7:
            for chunk in scheduler.commit([0] * len(in_flight.popleft().chunks)).chunks:
                scheduler.release(chunk.sequence)
    assert not (unplanned or in_flight or scheduler.running)


def test_a_query_shares_the_next_step_of_a_large_request():
    scheduler = EncoderScheduler(POLICY)
    for _ in range(100):
        add(scheduler, 0, 10)
    scheduler.plan(BUDGET)
    query = add(scheduler, 1, 10)
    sequences = [chunk.sequence for chunk in scheduler.plan(BUDGET).chunks]
    assert query in sequences and len(sequences) == 4
