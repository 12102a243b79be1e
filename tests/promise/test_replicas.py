"""Two replicas behind one port."""

import json
import os
import random
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest

from tests.promise.answers import (
    ENDLESS,
    GREEDY,
    SEEDED,
    SMALL_FLAGS,
    STEPS,
    ask,
    ask_all,
    body_for,
    random_ids,
    stopped,
    wait_for_metric,
)
from tests.support.server import Server, wait_until

SPECULATE = 3


@pytest.fixture(scope="module")
def pair(small_model):
    with Server(small_model, *SMALL_FLAGS, "--num-replicas", 2, "--speculate", SPECULATE) as server:
        yield server


def test_each_replica_gives_the_same_answer(pair, plain):
    prompt = random_ids(20, 0)  # too short to hold it to a replica
    answers = [ask(pair, prompt, 30, **SEEDED) for _ in range(2)]
    assert {answer.replica for answer in answers} == {"0", "1"}
    assert answers == [ask(plain, prompt, 30, **SEEDED)] * 2


def test_shared_prefixes_stay_cached_and_the_load_even(pair):
    prefixes = [random_ids(480, 10 + index) for index in range(8)]
    requests = [(prefix + random_ids(20, seed), 4, GREEDY) for prefix in prefixes for seed in range(12)]
    first, rest = requests[::12], [request for index, request in enumerate(requests) if index % 12]
    random.Random(0).shuffle(rest)
    answers = ask_all(pair, first, clients=1) + ask_all(pair, rest, clients=8)
    assert sum(answer.cached_tokens for answer in answers) >= 0.9 * len(rest) * 480
    assert max(Counter(answer.replica for answer in answers).values()) <= 0.7 * len(requests)


def read_stream(lines):
    """Yields each token's id and logprob."""
    for line in lines:
        if line.startswith(b"data: {"):
            (choice,) = json.loads(line.removeprefix(b"data: "))["choices"]
            yield from zip(choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True)


def test_streams_outlive_their_replica_with_the_same_tokens_and_it_returns(pair, plain):
    penalized = {**SEEDED, "repetition_penalty": 1.05, "presence_penalty": 0.5}
    load = [(random_ids(10 + 9 * seed, seed), 60, {**SEEDED, "seed": seed, "echo": seed < 4}) for seed in range(10)]
    prompt, steps_before = random_ids(30, 20), pair.metric(STEPS)
    streaming = pair.post("/v1/completions", {**body_for(prompt, ENDLESS, penalized), "stream": True}, stream=True)
    with streaming, ThreadPoolExecutor(2) as pool:
        (victim,) = pair.shard_pids(int(streaming.headers["x-replica"]))
        everyone = pair.shard_pids()
        tokens = read_stream(streaming.iter_lines(chunk_size=None))
        first = next(tokens)
        with stopped(*everyone):
            past_the_death = int(pair.metric(STEPS) - steps_before + 2) * (SPECULATE + 1) + 50
            rest = pool.submit(list, islice(tokens, past_the_death))
            others = pool.submit(ask_all, pair, load, clients=len(load))
            wait_until(lambda: sum(map(pair.metric, ("tgi_queue_size", "tgi_batch_current_size"))) > len(load))
            os.kill(victim, signal.SIGKILL)
        streamed, answers = [first, *rest.result()], others.result()
    wait_for_metric(pair, "tgi_batch_current_size", 0)

    expected = ask(plain, prompt, 1 + past_the_death, **penalized)
    assert streamed == list(zip(expected.ids, expected.logprobs, strict=True))
    assert answers == ask_all(plain, load, clients=1)
    assert pair.metric("lockstep_resumed_requests_total") >= 3

    wait_for_metric(pair, "lockstep_replica_up", 2)
    answers = [ask(pair, load[0][0], 60, **load[0][2]) for _ in range(2)]
    assert {answer.replica for answer in answers} == {"0", "1"}
    assert answers == ask_all(plain, load[:1], clients=1) * 2
