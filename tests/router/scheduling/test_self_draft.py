"""When the model's copy drafts, by what its passes cost and how many of its drafts are kept."""

import random

import pytest

from lockstep.proto.sampling import Sampling
from lockstep.router.scheduling.self_draft import SelfDraft
from lockstep.router.scheduling.sequence import Chunk, Sequence, Step
from lockstep.router.scheduling.speculator import Report

ROW = 0.025  # of a step


def speed(source, cost, chances, claimed=None, tokens=6000, ready=True):
    """Tokens in a plain step's time, over answers of 50 tokens. Each draft has one of `chances` to be right."""
    rng, gained, spent = random.Random(0), 0, 0.0
    while gained < tokens:
        sequence = Sequence([1], 100, Sampling())
        while len(sequence.tokens) <= 50:
            sequence.planned, drafting, said, all_right = len(sequence.tokens) - 1, Step(0), [], 1.0
            if proposal := source.propose(sequence, 8, 9, 1):
                source.draft(sequence, drafting, proposal.passes)
                for each in drafting.draft_passes:  # as a shard does it
                    if all_right < each.least_chance:
                        break
                    sequence.draft.append(int(rng.random() < (chance := rng.choice(chances))))
                    said.append([claimed or chance])
                    all_right *= claimed or chance
                source.observe(drafting, Report(ready, len(said) * cost, said))
            count, kept = len(said), 1 + [*sequence.draft, 0].index(0)
            step = Step(0, [Chunk(sequence, sequence.planned, 1 + count, 1 + count, kept=kept)], drafts=count)
            sequence.tokens.extend([1] * kept)
            source.observe(step, Report(ready, 1 + count * ROW, []))
            source.learn(step.chunks[0])
            sequence.draft = []
            gained, spent = gained + kept, spent + 1 + count * (cost + ROW)
    return gained / spent


def test_nothing_is_drafted_until_every_rank_has_the_copy():
    assert speed(SelfDraft(10, 8), 0.3, [0.9], ready=False) == 1


@pytest.mark.parametrize("claimed", [None, 0.99])
@pytest.mark.parametrize(("cost", "chance"), [(0.35, 0.01), (0.35, 0.2), (0.35, 0.35), (0.9, 0.8), (1.2, 0.95)])
def test_a_useless_copy_costs_under_two_percent_and_drafts_again_once_it_pays(cost, chance, claimed):
    source = SelfDraft(10, 8)
    assert speed(source, cost, [chance], claimed) > 0.98
    assert speed(source, 0.35, [0.88]) > 1.35


def test_it_gains_by_knowing_when_it_is_unsure():
    chances = [1, 1, 1, 0.5]
    assert speed(SelfDraft(10, 8), 0.3, chances) > 1.05 * speed(SelfDraft(10, 8), 0.3, chances, claimed=0.875)


def test_one_trial_ends_a_rest_that_some_slow_passes_caused():
    source = SelfDraft(10, 8)
    speed(source, 3, [0.9], tokens=500)
    assert speed(source, 0.3, [0.9], tokens=200) > 1.25
