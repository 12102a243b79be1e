"""Windowed and recurrent layers. The paged model asserts that each step is given the right window and state."""

import random

import pytest

from lockstep.proto.sampling import blocks_for, window_blocks_for
from tests.router.scheduling.simulation import Simulation
from tests.router.scheduling.test_scheduler import check_random_traffic, tokens

WINDOWED, RECURRENT = {"window": 100, "window_blocks": 48}, {"slots": 6}
each_kind = pytest.mark.parametrize("kind", [WINDOWED, RECURRENT], ids=["windowed", "recurrent"])


def random_groups(seed):
    """Down to the least that one sequence needs."""
    rng = random.Random(-seed)
    window = rng.choice([1, 5, 16, 17, 18, 40])
    windowed = {"window": window, "window_blocks": window_blocks_for(window) + rng.choice([0, 1, 5, 50])}
    recurrent = {"slots": rng.choice([2, 3, 6, 50])}
    return rng.choice([windowed, recurrent, windowed | recurrent])


def test_random_traffic_keeps_the_books_and_every_answer():
    check_random_traffic(range(40), 300, random_groups)


@pytest.mark.soak
def test_random_traffic_at_length():
    check_random_traffic(range(1000, 1200), 1000, random_groups)


def computed_for(simulation, prompt, count=1):
    before = simulation.prompt_rows
    client = simulation.add(prompt, count)
    return simulation.finish().prompt_rows - before, list(client.sequence.tokens)


def test_a_long_sequence_holds_its_window_and_its_steps():
    simulation = Simulation(blocks=200, window=100, window_blocks=200)
    client, pool = simulation.add(tokens(2000), 100), simulation.window_pool
    while len(client.answer) < 99:
        simulation.turn()
        in_flight = 1 if client.answer else blocks_for(64)
        assert pool.total - pool.available <= window_blocks_for(100) + in_flight
    simulation.finish()


@each_kind
@pytest.mark.parametrize("answer_kept", [True, False])
def test_the_next_turn_recomputes_little_though_the_answer_was_long(kind, answer_kept):
    simulation, prompt = Simulation(blocks=200, **kind), tokens(705)
    _, whole = computed_for(simulation, prompt, 800)
    history = whole if answer_kept else prompt[:-4]  # as a template that drops the thought does
    assert computed_for(simulation, history + tokens(30, 1))[0] <= 30 + (128 if answer_kept else 24)


@each_kind
def test_where_two_prompts_parted_a_third_goes_on(kind):
    simulation, shared = Simulation(blocks=400, **kind), tokens(208)
    computed = [computed_for(simulation, shared + tokens(1000, seed))[0] for seed in (1, 2, 3, 4)]
    assert computed[2:] == [1000, 1000]


@each_kind
def test_requests_that_arrive_together_compute_their_prefix_about_once(kind):
    simulation = Simulation(blocks=200, **kind)
    for index in range(4):
        simulation.add(tokens(800) + tokens(40, index + 1), 4)
    assert simulation.finish().prompt_rows <= 800 + 128 + 4 * 40


def test_snapshots_do_not_cut_a_prompt_into_more_steps():
    simulation = Simulation(max_step_tokens=512, **RECURRENT)
    simulation.add(tokens(500), 1)
    assert len(simulation.finish().steps) == 1


@each_kind
def test_steps_are_planned_ahead_and_drafts_are_kept(kind):
    plain, drafting = (Simulation(speculate=count, free_rows=8, **kind) for count in (0, 3))
    for simulation in (plain, drafting):
        simulation.add([0, 1, 2, 3] * 10, 200)
    assert all(step.token_ids == [-1] for step in plain.finish().steps[1:])
    assert len(drafting.finish().steps) < 140
