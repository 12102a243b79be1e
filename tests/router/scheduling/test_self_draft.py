"""When the model's copy drafts, by what its passes cost and how many of its drafts are kept."""

import random

import pytest

from lockstep.proto.sampling import Sampling
from lockstep.router.scheduling.self_draft import SelfDraft
from lockstep.router.scheduling.sequence import Chunk, Sequence, Step
from lockstep.router.scheduling.speculator import Report

ROW = 0.025  # of a step


def speed(source, cost, chance, tokens=6000, ready=True):
    """Tokens in a plain step's time, over answers of 50 tokens."""
    rng, gained, spent = random.Random(0), 0, 0.0
    while gained < tokens:
        sequence, goal = Sequence([1], 100, Sampling()), gained + 50
        while gained < goal:
            proposal, step = source.propose(sequence, 4, 9, 1), Step(0)
            step.drafts = count = len(source.draft(sequence, step, proposal.count)) if proposal else 0
            kept = 1 + next((index for index in range(count) if rng.random() >= chance), count)
            step.chunks.append(Chunk(sequence, 0, 1 + count, 1 + count, kept=kept))
            source.observe(step, Report(ready, count * cost, 1 + count * ROW))
            source.learn(step.chunks[0])
            gained, spent = gained + kept, spent + 1 + count * (cost + ROW)
    return gained / spent


def test_nothing_is_drafted_until_every_rank_has_the_copy():
    assert speed(SelfDraft(10, 8), 0.3, 0.9, ready=False) == 1


@pytest.mark.parametrize(("cost", "chance"), [(0.35, 0.0), (0.35, 0.2), (0.35, 0.35), (0.9, 0.8), (1.2, 0.95)])
def test_a_useless_copy_costs_under_two_percent_and_drafts_again_once_it_pays(cost, chance):
    source = SelfDraft(10, 8)
    assert speed(source, cost, chance) > 0.98
    assert speed(source, 0.35, 0.88) > 1.35
