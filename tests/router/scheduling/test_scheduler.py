import random

import pytest

from lockstep.router.scheduling.budget import PromptBudget
from lockstep.router.scheduling.scheduler import Scheduler
from lockstep.router.scheduling.scores import Scores
from tests.router.engine.doubles import VOCAB_SIZE
from tests.router.scheduling.simulation import Simulation

STEP_SIZES = (1, 3, 16, 17, 50, 256)


def tokens(count, seed=0):
    return random.Random(seed).choices(range(VOCAB_SIZE), k=count)


def swap_weights(simulation, rng):
    """Now and then a load comes, for the model or an adapter. Those whom it waits for tend to hang up."""
    if not simulation.change and rng.random() < 0.03:
        slot = rng.choice([0, 1, 1, 2])
        simulation.change = slot, rng.choice([1, 2] if slot else [0, 4])
    if simulation.change:
        for client in simulation.users(simulation.change[0]):
            if rng.random() < 0.1:
                simulation.cancel(client)
        simulation.try_change()


def random_traffic(seed, moves, illustrate=lambda prompt, rng: (prompt, ()), step_sizes=STEP_SIZES, **groups):
    """`illustrate` puts pictures into a prompt, which grows no longer."""
    rng = random.Random(seed)
    step_tokens = rng.choice(step_sizes)
    simulation = Simulation(
        blocks=rng.choice([8, 9, 14, 30, 100]),
        budget=PromptBudget(
            alone=rng.choice([40, 999]),
            beside_streams=rng.choice([5, 32, 999]),
            most=rng.choice([40, 999]),
            per_key=rng.choice([0, 0.02, 1]),
            per_score=rng.choice([0, 2]),
            per_pixel=[0.1, 1, 10][seed // 4 % 3],
        ),
        max_step_tokens=step_tokens,
        max_sequences=min(step_tokens, rng.choice([1, 3, 8, 32])),
        prefix_caching=rng.random() < 0.8,
        chunking=rng.random() < 0.8,
        speculate=rng.choice([0, 0, 1, 6, 20]),
        free_rows=rng.choice([8, 64]),
        **groups,
    )
    stems = [tokens(80, rng.random()) for _ in range(3)]
    arrivals = rng.choice([0.02, 0.1])
    swapping = seed % 3 == 0
    for _ in range(moves):
        if swapping:
            swap_weights(simulation, rng)
        clients = list(simulation.clients.values())
        move = rng.random()
        if move < arrivals:
            # Some go on from an earlier answer, as a chat does.
            stem = rng.choice([*stems, *(list(client.sequence.tokens) for client in clients[-2:])])
            prompt = stem[: rng.choice([1, 15, 16, 17, 32, 33, 80])] + tokens(rng.choice([0, 0, 5]), rng.random())
            prompt, pictures = illustrate(prompt, rng)
            count, slack = rng.randint(1, 40), rng.choice([0, 3])
            options = {"constrained": rng.random() < 0.15, "scored": rng.random() < 0.15, "pictures": pictures}
            if options["scored"] and len(prompt) > 1 and count % 2:
                count = slack = 0
            adapter = rng.choice([0, 1, 1, 2]) if swapping else 0
            if not simulation.change or simulation.change[0] not in (0, adapter):
                simulation.add(prompt, count, slack=slack, adapter=adapter, **options)
        elif move < arrivals * 1.2 and clients:
            simulation.cancel(rng.choice(clients[-6:]))
        elif move < 0.6:
            simulation.give_masks(lambda: rng.random() < 0.6)
            simulation.plan()
        elif simulation.in_flight:
            simulation.commit()
    return simulation.finish()


def check_random_traffic(seeds, moves, groups=lambda seed: {}):
    steps, delayed_changes, recalled_rows = [], 0, 0
    for seed in seeds:
        simulation = random_traffic(seed, moves, **groups(seed))
        steps += simulation.steps
        delayed_changes += simulation.delayed_changes
        recalled_rows += simulation.recalled_rows
    drafted = [chunk for step in steps for chunk in step.chunks if chunk.sampled > 1]
    # The traffic reached each of the paths that it is meant to try.
    assert delayed_changes and recalled_rows
    assert any(step.preempted for step in steps)
    assert any(min(step.token_ids) < 0 for step in steps)
    assert any(chunk.kept == chunk.sampled for chunk in drafted)
    assert any(1 < chunk.kept < chunk.sampled for chunk in drafted)
    assert any(chunk.sequence.constrained for chunk in drafted)


def test_random_traffic_keeps_the_books_and_every_answer():
    check_random_traffic(range(100), moves=300)


def test_random_traffic_fails_if_weights_change_under_the_steps_of_a_client_that_has_left(monkeypatch):
    monkeypatch.setattr(Scheduler, "reads", lambda self, slot: False)
    with pytest.raises(AssertionError, match="the cache is poisoned"):
        check_random_traffic(range(100), moves=300)


@pytest.mark.soak
def test_random_traffic_at_length():
    check_random_traffic(range(1000, 1400), moves=1000)


@pytest.mark.parametrize("length", [2, 16, 17, 65, 200])
def test_a_sequence_that_is_only_scored_samples_nothing_and_ends_with_its_last_logprob(length):
    simulation = Simulation()
    client = simulation.add(tokens(length), 0, scored=True)
    assert simulation.finish().prompt_rows == len(client.scores) == length - 1
    assert not any(chunk.sampled for step in simulation.steps for chunk in step.chunks)


@pytest.mark.parametrize("together", [False, True])
def test_choices_that_share_a_context_score_it_once(together):
    simulation = Simulation()
    for choice in range(4):
        simulation.add([*tokens(200), choice, choice], 0, scored=True)
        together or simulation.finish()
    assert simulation.finish().prompt_rows == 201 + 3 * (201 - 192)
    assert simulation.recalled_rows == 3 * 192


def test_a_blocks_last_logprob_is_not_reused_for_another_next_token():
    simulation = Simulation()
    for choice in range(2):
        simulation.add([*tokens(32), choice, 0, 0], 0, scored=True)
        simulation.finish()
    assert simulation.recalled_rows == 16


def test_cached_logprobs_stay_within_their_bytes():
    simulation = Simulation()
    simulation.scheduler._cache.scores = scores = Scores(max_bytes=1000)
    for _ in range(2):
        simulation.add(tokens(200), 0, scored=True)
        simulation.finish()
        assert len(scores._blocks) == 3


@pytest.mark.parametrize("length", [16, 17, 18, 33])
def test_a_cached_sequence_that_neither_samples_nor_is_scored_still_gets_a_step_to_end_in(length):
    simulation = Simulation()
    simulation.add(tokens(length), 1)
    simulation.finish().add(tokens(length), 0)
    [chunk] = simulation.plan().chunks
    assert chunk.start + chunk.length == length - 1
    simulation.finish()


def test_a_long_request_is_not_starved_by_a_flood_of_short_ones():
    simulation = Simulation(blocks=10)
    for index in range(4):
        simulation.add(tokens(20, index), 20)
    long = simulation.add(tokens(120), 40)  # needs the whole pool
    for index in range(120):
        simulation.add(tokens(5, index), 10)
        simulation.turn()
    assert len(long.answer) == 40
    simulation.finish()


def test_the_youngest_is_preempted_and_all_finish():
    simulation = Simulation(blocks=32)
    clients = [simulation.add(tokens(40, index), 200) for index in range(8)]
    simulation.finish()
    assert sum(step.preempted for step in simulation.steps) >= 4
    prefilled = [chunk.sequence for step in simulation.steps for chunk in step.prompts if chunk.sampled]
    assert prefilled.count(clients[0].sequence) == 1


@pytest.mark.parametrize("step_tokens", [16, 50, 1024])
def test_requests_that_arrive_together_compute_their_prefix_once(step_tokens):
    simulation = Simulation(blocks=100, max_step_tokens=step_tokens)
    for index in range(8):
        simulation.add(tokens(160) + tokens(10, index + 1), 4)
    assert simulation.finish().prompt_rows == 160 + 8 * 10


def test_one_that_waits_for_a_prefix_holds_up_nobody_behind_it():
    simulation = Simulation(blocks=100, max_step_tokens=1024)
    first, _, third = (simulation.add(prompt, 4) for prompt in (tokens(100), tokens(100), tokens(100, 1)))
    assert [chunk.sequence for chunk in simulation.plan().chunks] == [first.sequence, third.sequence]


@pytest.mark.parametrize(("shared", "reused"), [(15, 0), (16, 16), (17, 16), (32, 32), (48, 32)])
def test_only_whole_equal_blocks_are_reused_and_never_the_last_token(shared, reused):
    simulation = Simulation()
    prompt = tokens(48)
    simulation.add(prompt, 1)
    simulation.finish()
    simulation.add(prompt[:shared] + [(token + 1) % VOCAB_SIZE for token in prompt[shared:]], 1)
    assert simulation.finish().prompt_rows == 48 + 48 - reused


def test_equal_blocks_after_other_tokens_are_not_reused():
    simulation = Simulation()
    simulation.add(tokens(16, 1) + tokens(20), 1)
    simulation.add(tokens(16, 2) + tokens(20, 3), 1)
    simulation.finish()
    simulation.add(tokens(16, 2) + tokens(20), 1)
    assert simulation.finish().prompt_rows == 36 + 36 + 20


def test_an_answer_is_cached_for_the_next_turn():
    simulation = Simulation()
    first = simulation.add(tokens(10), 40)
    simulation.finish()
    simulation.add([*first.sequence.tokens, 1], 1)
    assert simulation.finish().prompt_rows == 10 + 51 - 48


def test_eviction_takes_the_end_of_the_oldest_prefix_first():
    simulation = Simulation(blocks=8)
    for prompt in (tokens(65), tokens(33, 1), tokens(33, 2)):
        simulation.add(prompt, 1)
        simulation.finish()
    simulation.add(tokens(65), 1)
    assert simulation.plan().prompts[0].start == 48


def test_the_next_step_is_planned_ahead_but_none_past_the_limit():
    simulation = Simulation()
    simulation.add(tokens(5), 3)
    simulation.add(tokens(7), 2)
    assert simulation.plan().token_ids == tokens(5) + tokens(7)
    assert simulation.plan().token_ids == [-1, -2]
    assert simulation.plan() is None
    simulation.commit()
    assert simulation.plan().token_ids == [-1]
    simulation.commit()
    assert simulation.plan() is None
    assert len(simulation.finish().steps) == 3


def test_prompts_are_paced_only_beside_streams():
    simulation = Simulation(max_step_tokens=128, budget=PromptBudget(alone=999, beside_streams=32, most=999))
    simulation.add(tokens(200), 50)
    simulation.add(tokens(200, 1), 1)
    simulation.finish()
    sizes = [len(step.token_ids) for step in simulation.steps if step.prompts]
    assert sizes == [128, 128, 33, 33, 33, 33, 17]


def test_without_chunking_a_prompt_waits_for_a_step_that_holds_it():
    simulation = Simulation(
        max_step_tokens=100, chunking=False, budget=PromptBudget(alone=16, beside_streams=16, most=999)
    )
    for index in range(3):
        simulation.add(tokens(60, index), 5)
    assert [[chunk.length for chunk in step.prompts] for step in simulation.finish().steps[:3]] == [[60]] * 3


def test_no_more_run_than_the_batch_size():
    simulation = Simulation(max_sequences=3)
    for index in range(10):
        simulation.add(tokens(5, index), 5)
    assert max(len(step.chunks) for step in simulation.finish().steps) == 3


def test_a_sequence_without_its_mask_holds_up_nobody():
    simulation = Simulation()
    late = simulation.add(tokens(5), 5, constrained=True)
    other = simulation.add(tokens(5, 1), 5)
    while simulation.plan():
        simulation.commit()
    assert (len(late.answer), len(other.answer)) == (0, 5)
    simulation.finish()


def test_drafts_save_steps_but_not_in_a_compute_bound_batch():
    alone = Simulation(speculate=6, free_rows=8)
    alone.add([0, 1, 2, 3] * 10, 200)
    assert len(alone.finish().steps) < 130
    crowd = Simulation(blocks=200, max_step_tokens=512, speculate=6, free_rows=8)
    for _ in range(8):
        crowd.add([0, 1, 2, 3] * 3, 50)
    assert not any(step.drafts for step in crowd.finish().steps)


def steps_to_first_token(simulation, client):
    before = len(simulation.steps) - len(simulation.in_flight)
    while not client.answer:
        simulation.turn()
    return len(simulation.steps) - len(simulation.in_flight) - before


@pytest.mark.parametrize("long_prompts", [1, 3])
def test_a_short_prompt_does_not_wait_for_long_ones_nor_slow_them(long_prompts):
    simulation = Simulation(blocks=400)
    for index in range(long_prompts):
        simulation.add(tokens(1600, index), 1)
    simulation.turn()
    assert (len(simulation.scheduler.running), len(simulation.scheduler.waiting)) == (1, long_prompts - 1)
    assert steps_to_first_token(simulation, simulation.add(tokens(5, 9), 1)) == 2  # one was in flight
    assert steps_to_first_token(simulation, simulation.add(tokens(100, 9), 1)) == 5  # at half a step each
    assert {len(step.token_ids) for step in simulation.finish().steps[:-1]} == {64}


def test_a_cached_conversation_counts_as_short():
    simulation = Simulation(blocks=400)
    simulation.add(tokens(1600), 1)
    simulation.finish()
    simulation.add(tokens(1000, 1), 1)
    assert steps_to_first_token(simulation, simulation.add(tokens(1600) + tokens(9), 1)) == 1


def test_a_long_prompt_keeps_half_of_each_step_in_a_flood_of_short_ones():
    simulation = Simulation(blocks=400, max_sequences=64)
    long = simulation.add(tokens(640), 1)
    for index in range(20):
        for other in range(4):
            simulation.add(tokens(20, 4 * index + other + 1), 1)
        simulation.turn()
    assert long.answer
    simulation.finish()


def test_prompts_of_a_like_length_go_in_turn():
    simulation = Simulation(blocks=400)
    first, *_ = (simulation.add(tokens(length, length), 1) for length in (640, 600, 400))
    assert steps_to_first_token(simulation, first) == 10


@pytest.mark.parametrize("step_tokens", [50, 64])
@pytest.mark.parametrize("delay", [0, 1, 3])
def test_a_prefix_that_long_and_short_prompts_share_is_computed_once(step_tokens, delay):
    simulation = Simulation(blocks=400, max_step_tokens=step_tokens)
    simulation.add(tokens(320) + tokens(1000, 1), 1)
    for _ in range(delay):
        simulation.turn()
    for index in range(3):
        simulation.add(tokens(320) + tokens(20, index + 2), 1)
    assert simulation.finish().prompt_rows == 320 + 1000 + 3 * 20


@pytest.mark.parametrize(("chunking", "most", "smallest"), [(True, 2000, 32), (True, 150, 7), (False, 150, 7)])
def test_chunks_shrink_as_the_context_grows(chunking, most, smallest):
    budget = PromptBudget(alone=150, beside_streams=150, most=most, per_key=0.01)
    simulation = Simulation(blocks=400, max_step_tokens=256, chunking=chunking, budget=budget)
    simulation.add(tokens(2000), 1)
    *chunks, _ = (step.prompts[0] for step in simulation.finish().steps)
    assert (chunks[0].length, chunks[-1].length) == (100, smallest)
    assert all(budget.cost(chunk.start, chunk.length, False) <= most for chunk in chunks)
