"""Prompts with pictures. Every answer of the paged model depends on each stored row, lookahead and rope position."""

import random
from functools import partial

import pytest

from lockstep.proto.sampling import blocks_for, window_blocks_for
from lockstep.router.scheduling.budget import PromptBudget
from lockstep.router.scheduling.pictures import Pictures
from tests.router.engine.towers import LAYOUTS, STAGES, lay_out, unit_of
from tests.router.scheduling.simulation import Simulation
from tests.router.scheduling.test_scheduler import STEP_SIZES, random_traffic, steps_to_first_token, tokens

SHAPES, MOST_ROWS = [(1, 1), (2, 3), (3, 2), (4, 4), (4, 9)], 36
# A stage of a unit of 16 rows costs 10 tokens.
PACED = PromptBudget(alone=999, beside_streams=32, most=999, per_pixel=10 / 16)


def illustrate(layout, prompt, rng):
    """Few shapes, places and colours, so that prompts share pictures, and tokens without sharing pictures."""
    parts = []
    for _ in range(rng.choice([0, 1, 1, 2, 5])):
        longer = [*parts, *prompt[: rng.choice([0, 3, 16])], unit_of(rng.randrange(2), *rng.choice(SHAPES))]
        if len(lay_out(longer, layout)[0]) <= len(prompt):
            parts = longer
    start, pictures = lay_out(parts, layout)
    return start + prompt[len(start) :], pictures


def random_replica(seed):
    """Down to the least that the memory plan gives."""
    rng, layout = random.Random(-seed), LAYOUTS[seed % len(LAYOUTS)]
    whole = MOST_ROWS * (layout == "bidirectional")
    window = rng.choice([5, 17, 40])
    windowed = {"window": window, "window_blocks": window_blocks_for(window) + blocks_for(whole) + rng.choice([0, 9])}
    return {
        "illustrate": partial(illustrate, layout),
        "step_sizes": [max(size, whole) for size in STEP_SIZES],
        "stored_rows": rng.choice([MOST_ROWS, MOST_ROWS + 6, 300]),
        **rng.choice([{}, windowed, {"slots": rng.choice([2, 6])}]),
        **rng.choice([{}, {"draft_tokens": 32}, {"copy": True}]),
    }


def check_random_traffic(seeds, moves):
    steps = [step for seed in seeds for step in random_traffic(seed, moves, **random_replica(seed)).steps]
    encodes = [each for step in steps for each in step.encodes]
    # The traffic reached each of the paths that it is meant to try.
    assert sum(not each.stages.start for each in encodes) > sum(each.stages.stop == STAGES for each in encodes)
    assert any(step.preempted for step in steps)
    assert any(step.encodes and not step.chunks for step in steps)
    assert any(len(step.encodes) > 2 for step in steps)


def test_random_traffic_keeps_the_books_and_every_answer():
    check_random_traffic(range(60), 300)


@pytest.mark.soak
def test_random_traffic_at_length():
    check_random_traffic(range(1000, 1400), 1000)


def replica(**options):
    return Simulation(**{"blocks": 400, "stored_rows": 200, "budget": PACED, **options})


def show(simulation, *parts, count=1, layout="plain", **options):
    prompt, pictures = lay_out(parts, layout)
    return simulation.add(prompt, count, pictures=pictures, **options)


def stream(simulation, seed=0):
    client = simulation.add(tokens(3, seed), 500)
    steps_to_first_token(simulation, client)
    return client


def test_pictures_of_one_size_are_confused_if_block_keys_do_not_name_them(monkeypatch):
    def ask_about_two():
        simulation = replica()
        for colour in range(2):
            show(simulation, unit_of(colour, 4, 4), *tokens(20))
            simulation.finish()

    ask_about_two()
    monkeypatch.setattr(Pictures, "mark", lambda *_: b"")
    with pytest.raises(AssertionError):
        ask_about_two()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", [{}, {"slots": 6}, {"window": 20, "window_blocks": 12}], ids=str)
def test_another_question_computes_at_most_a_block_of_the_pictures_and_encodes_nothing(layout, kind):
    simulation, units = replica(**kind), [unit_of(colour, 4, 9) for colour in range(3)]
    show(simulation, 2, *units, *tokens(100), layout=layout)
    before = simulation.finish().prompt_rows
    show(simulation, 2, *units, 3, *tokens(9, 1), layout=layout)
    assert simulation.finish().prompt_rows - before <= 10 + 16
    assert simulation.encoded_units == 3


@pytest.mark.parametrize(("options", "adapter", "encoded"), [({}, 0, 1), ({}, 1, 2), ({"prefix_caching": False}, 0, 2)])
def test_a_unit_is_found_after_other_text_but_not_under_another_root(options, adapter, encoded):
    simulation = replica(**options)
    simulation.model.loaded[1] = 1
    show(simulation, 2, unit_of(0, 4, 4))
    simulation.finish()
    show(simulation, 3, 3, unit_of(0, 4, 4), adapter=adapter)
    assert simulation.finish().encoded_units == encoded


@pytest.mark.parametrize("lead", [0, 5, 16])
def test_choices_encode_their_pictures_once_in_the_least_store(lead):
    simulation = replica(stored_rows=32, budget=PromptBudget(alone=32, beside_streams=32, most=999, per_pixel=1))
    for _ in range(4):
        show(simulation, *tokens(lead), *(unit_of(colour, 4, 8) for colour in range(4)), *tokens(20), count=3)
    assert simulation.finish().encoded_units == 4


def test_streams_get_a_token_in_every_step_of_the_tower_and_alone_it_runs_whole_units():
    simulation, units = replica(), [unit_of(colour, 4, 4) for colour in range(6)]
    show(simulation, *units[:3])
    assert [each.stages for each in simulation.finish().steps[0].encodes] == [range(STAGES)] * 3
    streaming = stream(simulation)
    first = len(simulation.steps)
    steps_to_first_token(simulation, show(simulation, *units[3:]))
    for step in simulation.steps[first:]:
        assert step.chunks[0].sequence is streaming.sequence
        assert sum(len(each.stages) for each in step.encodes) <= 3
    simulation.cancel(streaming)
    simulation.finish()


@pytest.mark.parametrize("drafter", [{}, {"draft_tokens": 32}, {"copy": True}], ids=["ngrams", "model", "copy"])
def test_drafts_follow_a_picture_at_its_shifted_positions(drafter):
    simulation = replica(speculate=4, free_rows=16, **drafter)
    show(simulation, 2, unit_of(0, 4, 9), 3, unit_of(0, 2, 3), 1, count=100, layout="grid")
    steps = simulation.finish().steps
    assert any(chunk.kept > 1 for step in steps for chunk in step.chunks)
    assert any(step.draft_passes for step in steps) == bool(drafter)


def test_a_stage_that_costs_more_than_a_step_still_runs():
    simulation = replica(budget=PromptBudget(alone=32, beside_streams=32, most=32, per_pixel=100))
    show(simulation, unit_of(0, 4, 4))
    assert [len(each.stages) for step in simulation.finish().steps for each in step.encodes] == [1] * STAGES


@pytest.mark.parametrize("other_colour", [0, 1])
def test_a_unit_whose_client_leaves_is_finished_only_if_another_wants_it(other_colour):
    simulation = replica(budget=PromptBudget(alone=20, beside_streams=20, most=999, per_pixel=10 / 16))
    leaving = show(simulation, *tokens(40), unit_of(0, 4, 4), *tokens(200))
    while not simulation.tower._stage:
        simulation.turn()
    show(simulation, unit_of(other_colour, 4, 4), 3)
    simulation.commit()
    simulation.plan()
    assert simulation.tower._stage
    simulation.cancel(leaving)
    encodes = [each for step in simulation.finish().steps for each in step.encodes]
    assert simulation.encoded_units == 1
    assert sum(not each.stages.start for each in encodes) == 1 + other_colour


def test_weights_do_not_change_under_the_stages_of_a_client_that_has_left():
    simulation = replica(budget=PromptBudget(alone=20, beside_streams=20, most=999, per_pixel=10 / 16))
    leaving = show(simulation, unit_of(0, 4, 4))
    assert not simulation.plan().chunks
    assert list(simulation.scheduler.running) == [leaving.sequence]
    simulation.cancel(leaving)
    assert simulation.scheduler.reads(0)
    assert not simulation.finish().scheduler.reads(0)


@pytest.mark.parametrize("layout", ["plain", "bidirectional"])
@pytest.mark.parametrize("colours", [1, 100])
def test_a_unit_that_needs_the_whole_store_and_a_whole_step_does_not_starve_in_a_flood(layout, colours):
    simulation = replica(stored_rows=64, max_step_tokens=64, max_sequences=64)
    stream(simulation)
    for turn in range(40):
        for index in range(2):
            show(simulation, *tokens(4, 2 * turn + index), unit_of(turn % colours, 1, 2), 2, layout=layout)
        if turn == 3:
            large = show(simulation, unit_of(0, 8, 8), 2, layout=layout)
        simulation.turn()
    assert large.answer
    simulation.finish()


def test_text_and_a_small_picture_do_not_wait_for_many_tiles():
    simulation = replica(budget=PromptBudget(alone=64, beside_streams=64, most=999, per_pixel=10 / 16))
    many = show(simulation, *(unit_of(colour, 4, 4) for colour in range(30)))
    simulation.turn()
    assert steps_to_first_token(simulation, simulation.add(tokens(20), 1)) == 2
    assert steps_to_first_token(simulation, show(simulation, unit_of(99, 4, 4))) <= 5
    assert not many.answer
    simulation.finish()


def test_a_picture_that_needs_most_of_a_step_does_not_wait_for_a_long_prompt():
    simulation = replica()
    simulation.add(tokens(3000), 1)
    simulation.turn()
    assert steps_to_first_token(simulation, show(simulation, unit_of(0, 6, 8), layout="bidirectional")) <= 6
    simulation.finish()


def test_a_step_s_message_holds_a_bounded_number_of_pixels(monkeypatch):
    monkeypatch.setattr("lockstep.router.scheduling.tower.STEP_PIXEL_BYTES", 2 * 48)
    simulation = replica()
    show(simulation, *(unit_of(colour, 4, 4) for colour in range(5)))
    assert [len(step.encodes) for step in simulation.finish().steps] == [2, 2, 1]
