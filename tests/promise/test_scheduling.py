"""Disconnects, a full pool, shared blocks and drafts, through the real server."""

import pytest

from tests.promise.answers import (
    ENDLESS,
    GREEDY,
    SEEDED,
    SMALL_FLAGS,
    STEPS,
    ask,
    ask_together,
    random_ids,
    send,
    stopped,
    wait_for_metric,
)
from tests.support.server import Server, wait_until

CHUNK = 64


@pytest.fixture(scope="module")
def serial(small_model):
    with Server(small_model, *SMALL_FLAGS, "--max-batch-size", 1, "--max-batch-prefill-tokens", CHUNK) as server:
        yield server


@pytest.fixture(scope="module")
def tight(small_model):
    with Server(small_model, *SMALL_FLAGS, "--max-batch-total-tokens", 512, "--speculate", 6) as server:
        assert server.metric("lockstep_kv_blocks") == 32
        yield server


def wait_until_idle(server):
    for gauge in ("tgi_queue_size", "tgi_batch_current_size", "lockstep_kv_used_blocks"):
        wait_for_metric(server, gauge, 0)


@pytest.mark.parametrize("stream", [True, False])
def test_a_disconnect_stops_the_work_and_frees_every_block(serial, stream):
    before = serial.metric(STEPS)
    with send(serial, random_ids(20, 0), ENDLESS, stream=stream) as connection:
        wait_until(lambda: serial.metric(STEPS) > before + 40)
        with stopped(*serial.shard_pids()):
            assert serial.metric("tgi_batch_current_size") == 1
            connection.close()
            wait_for_metric(serial, "tgi_batch_current_size", 0)
            steps = serial.metric(STEPS)
    wait_until_idle(serial)
    assert serial.metric(STEPS) <= steps + 2


def test_requests_that_leave_the_queue_are_never_prefilled(serial):
    prefills = serial.metric(STEPS, method="prefill")
    with send(serial, random_ids(20, 1), ENDLESS):
        wait_for_metric(serial, "tgi_batch_current_size", 1)
        queued = [send(serial, random_ids(20, seed), 5, stream=seed % 2 == 0) for seed in range(5)]
        wait_for_metric(serial, "tgi_queue_size", 5)
        for connection in queued:
            connection.close()
        wait_for_metric(serial, "tgi_queue_size", 0)
    wait_until_idle(serial)
    assert serial.metric(STEPS, method="prefill") == prefills + 1


def test_a_prompt_that_was_cut_short_leaves_only_written_blocks_in_the_cache(serial, plain):
    prompt = random_ids(1000, 2)
    with stopped(*serial.shard_pids()):
        with send(serial, prompt, 8):
            wait_for_metric(serial, "tgi_batch_current_size", 1)
        wait_for_metric(serial, "tgi_batch_current_size", 0)
    wait_until_idle(serial)
    retry = ask(serial, prompt, 8)
    assert 0 < retry.cached_tokens <= 2 * CHUNK
    assert retry == ask(plain, prompt, 8)


def test_eight_requests_that_overflow_the_pool_all_get_their_lone_answers(tight, plain):
    prompts = [random_ids(40, seed) for seed in range(8)]
    preemptions = tight.metric("lockstep_preemptions_total")
    assert ask_together(tight, prompts, 200, **SEEDED) == [ask(plain, each, 200, **SEEDED) for each in prompts]
    assert tight.metric("lockstep_preemptions_total") > preemptions
    wait_until_idle(tight)


@pytest.mark.parametrize(("shared", "cached"), [(15, 0), (16, 16), (17, 16)])
def test_prompts_that_share_about_a_block(tight, plain, shared, cached):
    first = random_ids(40, 100 + shared)
    second = [*first[:shared], first[shared] ^ 1, *first[shared + 1 :]]
    swapped = first[16:32] + first[:16] + first[32:]
    expected = [ask(plain, prompt, 10) for prompt in (first, second, swapped)]
    for evicting in (490, 440):  # all of them, then their ends
        answers = [ask(tight, prompt, 10) for prompt in (first, second, swapped)]
        assert answers == expected
        assert [answer.cached_tokens for answer in answers] == [0, cached, 0]
        ask(tight, random_ids(evicting + 10, evicting + shared), 1)
    assert [ask(tight, prompt, 10) for prompt in (first, second, swapped)] == expected


def test_requests_that_arrive_together_compute_their_prefix_once(tight, plain):
    prompts = [random_ids(160, 200) + random_ids(5, seed) for seed in range(6)]
    answers = ask_together(tight, prompts, 8)
    assert answers[0].cached_tokens == 5 * 160
    assert answers == [ask(plain, prompt, 8) for prompt in prompts]


def test_drafts_across_block_ends_in_a_fragmented_pool_leave_shared_blocks_alone(tight, plain):
    ask_together(tight, [random_ids(3 + seed, 300 + seed) for seed in range(8)], 50)  # they take blocks in turn
    prefix = random_ids(48, 400)
    untouched = ask(tight, [*prefix, 9], 1)
    drafted, accepted = (tight.metric(f"lockstep_{kind}_tokens_total") for kind in ("draft", "accepted_draft"))
    for extra in (1, 10, 14, 15, 16):
        for sampling in (GREEDY, SEEDED):
            prompt = prefix + random_ids(extra, extra)
            answer = ask(tight, prompt, 100, **sampling)
            assert answer.cached_tokens >= len(prefix)
            assert answer == ask(plain, prompt, 100, **sampling)
    accepted = tight.metric("lockstep_accepted_draft_tokens_total") - accepted
    assert 50 < accepted < tight.metric("lockstep_draft_tokens_total") - drafted
    assert ask(tight, [*prefix, 9], 1) == untouched


def test_a_short_request_is_answered_while_a_long_prompt_is_read(small_model, plain):
    with Server(small_model, *SMALL_FLAGS) as server, send(server, random_ids(ENDLESS, 1), 1):
        wait_for_metric(server, "tgi_batch_current_size", 1)
        assert ask(server, random_ids(5, 2), 1) == ask(plain, random_ids(5, 2), 1)
        assert server.metric("lockstep_generated_tokens_total") == 1
        assert server.metric("tgi_batch_current_size") == 1


@pytest.mark.soak
def test_a_long_cached_context_does_not_make_a_step_miss_its_deadline(small_model):
    """Not for a loaded machine, where any step may take a second."""
    document = random_ids(20_000, 1)
    with Server(small_model, *SMALL_FLAGS, "--step-timeout", 1, "--max-batch-prefill-tokens", 4096) as server:
        ask(server, document, 1)
        for seed in range(6):
            ask(server, random_ids(100, seed + 2), 1)
        assert ask(server, document + random_ids(4000, 9), 1).cached_tokens == 20_000


@pytest.mark.parametrize("new_tokens", [0, 3])
def test_prompt_logprobs_from_the_cache_are_those_computed_alone(tight, plain, new_tokens):
    def score(server, prompts, top_n, **fields):
        body = {"prompt": prompts, "max_tokens": new_tokens, "echo": True, "logprobs": top_n, **GREEDY, **fields}
        reply = server.post("/v1/completions", body).json()
        return [choice["logprobs"] for choice in reply["choices"]], reply["usage"]["prompt_tokens_details"]

    context = random_ids(100, 77 + new_tokens)
    prompts = [context + random_ids(5, choice) for choice in range(4)]
    # Fewer top logprobs are cut from those that are cached, and more are computed again.
    for top_n, cached in ((2, 3 * 96), (0, 4 * 96), (3, 3 * 96), (1, 4 * 96)):
        alone = [score(plain, each, top_n, cache_salt=f"{top_n} {each}")[0][0] for each in prompts]
        assert score(tight, prompts, top_n) == (alone, {"cached_tokens": cached})
