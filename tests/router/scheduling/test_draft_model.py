import random
from itertools import pairwise
from unittest.mock import Mock

import pytest

from tests.router.engine.doubles import VOCAB_SIZE
from tests.router.scheduling.simulation import Simulation

DRAFTING = {"speculate": 4, "free_rows": 12, "draft_tokens": 24}


def tokens(count, seed=0):
    return random.Random(seed).choices(range(VOCAB_SIZE), k=count)


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.parametrize("drafting", [DRAFTING, {**DRAFTING, "draft_tokens": 0, "copy": True}], ids=["model", "copy"])
def test_any_traffic_gets_its_lone_answers(seed, drafting):
    rng, stem = random.Random(seed), tokens(80)
    groups = rng.choice([{}, {"window": 20, "window_blocks": 20}, {} if "copy" in drafting else {"slots": 12}])
    simulation = Simulation(blocks=rng.choice([12, 60]), **drafting, **groups)
    for number in range(12):
        prompt = stem[: rng.randint(1, 80)] + tokens(rng.randint(0, 9), number)
        client = simulation.add(prompt, rng.randint(1, 60), slack=rng.choice([0, 9]), constrained=rng.random() < 0.2)
        for _ in range(rng.randint(0, 12)):
            if not client.sequence.released:
                simulation.turn()
        if rng.random() < 0.1:
            simulation.cancel(client)
    assert simulation.finish().model.draft_rows


def test_it_saves_steps_and_does_not_see_a_cached_prefix_twice():
    simulation, prompt = Simulation(**DRAFTING), tokens(160)
    simulation.add(prompt, 100)
    assert len(simulation.finish().steps) < 55
    before = simulation.model.draft_rows
    simulation.add(prompt + tokens(5, 1), 8)
    assert 0 < simulation.finish().model.draft_rows - before < 40


def test_it_does_nothing_under_load():
    simulation = Simulation(**DRAFTING)
    for seed in range(12):
        simulation.add(tokens(4, seed), 30)
    assert simulation.finish().model.draft_rows == 0


@pytest.mark.parametrize("held", ["grammar", "drafts"])
def test_one_request_does_not_stop_the_rest_from_being_planned_ahead(held):
    simulation = Simulation(speculate=3 * (held == "drafts"), free_rows=11, round_trips_a_step=1)
    odd = simulation.add([0, 1, 2, 3] * 4, 60, constrained=held == "grammar").sequence
    for seed in range(8):
        sequence = simulation.add(tokens(3, seed), 60).sequence
        if held == "drafts":
            simulation.ngrams.states[sequence] = Mock(propose=lambda *_: [], copying=False)
    while not odd.decoding or (held == "drafts" and not odd.draft):  # a draft follows a token that is known
        simulation.give_masks()
        simulation.plan()
        simulation.commit()
    steps = simulation.finish().steps
    behind = [after for step, after in pairwise(steps) if step.drafts or step.constrained]
    assert sum(min(step.token_ids) < 0 for step in behind) > 3
    assert any(chunk.sequence is odd for step in steps[5:30] for chunk in step.chunks)
