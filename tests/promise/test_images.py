"""Answers about images have the same bits whatever else happens, and no cache confuses two images or two callers."""

import os
import random
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from tests.promise.answers import (
    GREEDY,
    SEEDED,
    SMALL_FLAGS,
    Answer,
    add_mtp_head,
    kept_drafts,
    stopped,
    wait_for_metric,
)
from tests.promise.test_combinations import choose, words
from tests.support import gemma_and_pixtral, qwen_vision, raw_http
from tests.support.server import Server, wait_until
from tests.support.vision import draw, image_part, write_idefics3

FLAGS = (*SMALL_FLAGS, "--max-image-pixels", 100_000, "--payload-limit", "1MB", "--max-total-tokens", 512)
PLAIN = (*FLAGS, "--speculate", 0, "--max-batch-total-tokens", 512)
ENCODED, PREEMPTED = "lockstep_encoded_image_units_total", "lockstep_preemptions_total"
STACK = "model.language_model"
SIZES = [(40, 56), (40, 56), (56, 40), (20, 20)]
QUESTIONS = ["What is this?", "Is it the same as the other? " * 2, "Why?"]
WRITERS = {
    "idefics3": write_idefics3,
    **{kind: partial(qwen_vision.write_qwen, kind=kind) for kind in qwen_vision.KINDS},
    **{name: partial(gemma_and_pixtral.write_model, name=name) for name in gemma_and_pixtral.MODELS},
}


def picture(name, height=40, width=56):
    return image_part(draw(height, width, str(name)))


def chat(server, parts, new_tokens=8, options=GREEDY, key=None, replica=None):
    """An answer for each choice."""
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    fixed = {"ignore_eos": True, "logprobs": True, "top_logprobs": 2, "return_token_ids": True}
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": new_tokens, **fixed, **options}
    response = server.post("/v1/chat/completions", body, headers={"x-api-key": key, "x-replica": replica})
    assert response.status_code == 200, response.text
    cached = response.json()["usage"]["prompt_tokens_details"]["cached_tokens"]
    return [
        Answer(
            choice["token_ids"],
            [token["logprob"] for token in choice["logprobs"]["content"]],
            [token["top_logprobs"] for token in choice["logprobs"]["content"]],
            cached,
            response.headers["x-replica"],
        )
        for choice in response.json()["choices"]
    ]


def random_chats(seed, count=12):
    """They share images, sizes and beginnings. Some have no image."""
    rng, pictures = random.Random(seed), [picture(f"{seed} {index}", *size) for index, size in enumerate(SIZES)]
    chats = []
    for index in range(count):
        parts = [rng.choice(["See:", "Here is something to look at:"]), *rng.choices(pictures, k=index % 3)]
        options = rng.choice([GREEDY, SEEDED | {"seed": index}, SEEDED | {"n": 3}])
        chats.append(([*parts, rng.choice(QUESTIONS)], rng.randint(1, 60), options))
    return chats


def chat_all(server, chats, clients):
    with ThreadPoolExecutor(clients) as pool:
        return list(pool.map(lambda each: chat(server, *each), chats))


def outgrow(server):
    """Choices that are admitted together, and whose answers do not fit together."""
    return chat(server, [picture("outgrown"), "Go on."], 200, SEEDED | {"n": 4})


def draft_after_an_image(server, source):
    """Where the noise decides, even a random drafter is right."""
    ask = partial(chat, parts=[picture("drafted"), "Go on."], new_tokens=100, options=SEEDED | {"temperature": 20})
    answers, before = [ask(server)], kept_drafts(server, source) if source else -1
    while source and kept_drafts(server, source) == before:
        assert len(answers) < 500, f"no draft from {source}"
        answers.append(ask(server))
    assert all(each == answers[0] for each in answers)
    return answers[0]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its rope has three axes, and one of its layers is recurrent."""
    return add_mtp_head(WRITERS["qwen3_5"](tmp_path_factory.mktemp("images")), STACK)


@pytest.fixture(scope="module")
def plain(model):
    with Server(model, *PLAIN, env={"PREFIX_CACHING": 0}) as server:
        yield server


@pytest.fixture(scope="module")
def pair(model):
    """Two replicas of two shards, whose chunks end inside images and whose blocks run out."""
    sizes = "--max-batch-prefill-tokens", 13, "--max-batch-total-tokens", 512
    drafts = "--speculate", 3, "--draft-model", "mtp"
    with Server(model, *FLAGS, *sizes, *drafts, "--num-replicas", 2, "--num-shard", 2) as server:
        yield server


def test_load_chunks_preemption_drafts_and_shards_change_no_bit(plain, pair):
    chats = random_chats(0)
    assert chat_all(pair, chats, clients=12) == chat_all(plain, chats, clients=1)
    assert outgrow(pair) == outgrow(plain)
    assert pair.metric(PREEMPTED)
    assert draft_after_an_image(pair, "mtp") == draft_after_an_image(plain, None)


def encoded_for(server, *parts, **options):
    before = server.metric(ENCODED)
    answers = chat(server, parts, **options)
    return server.metric(ENCODED) - before, answers[0]


def test_choices_and_later_questions_encode_nothing_again(plain, pair):
    pictures = [picture(f"asked twice {index}") for index in range(3)]
    assert encoded_for(pair, *pictures, QUESTIONS[1])[0] == 3
    encoded, answer = encoded_for(pair, *pictures, QUESTIONS[0])
    assert (encoded, answer) == (0, encoded_for(plain, *pictures, QUESTIONS[0])[1])
    assert answer.cached_tokens >= 3 * 35 - 16
    assert encoded_for(pair, picture("chosen"), QUESTIONS[0], options=SEEDED | {"n": 4})[0] == 1


@pytest.mark.parametrize("other", ["pixel", "shape", "credential"])
def test_no_cache_entry_is_shared(plain, pair, other):
    """The image begins in the first block, so no block may be found."""
    pixels = draw(40, 56, other)
    changed = pixels.reshape(56, 40, 3) if other == "shape" else pixels.copy()
    changed[-1, -1, -1] ^= other == "pixel"
    _, first = encoded_for(pair, image_part(pixels), QUESTIONS[1])
    parts, key = (image_part(changed), QUESTIONS[1]), "another" if other == "credential" else None
    encoded, second = encoded_for(pair, *parts, key=key, replica=first.replica)
    assert (encoded, second.cached_tokens, second.replica) == (1, 0, first.replica)
    assert second == encoded_for(plain, *parts)[1]
    assert (second == first) == (other == "credential")


def test_clients_that_leave_spoil_nothing_and_leave_nothing_held(plain, pair):
    """The shards stand still, so each leaves while its first steps are in flight."""
    parts = [picture(f"left {index}") for index in range(3)]
    for count in (1, 2, 3):
        body = {"messages": [{"role": "user", "content": parts[count - 1 :]}], "n": 2}
        with stopped(*pair.shard_pids()):
            with raw_http.connect(pair.url) as connection:
                connection.sendall(raw_http.post("/v1/chat/completions", body))
                wait_until(lambda: pair.metric("tgi_batch_current_size"), "its first step")
            wait_for_metric(pair, "tgi_batch_current_size", 0)
        assert chat(pair, parts[count - 1 :]) == chat(plain, parts[count - 1 :])
    wait_for_metric(pair, "lockstep_held_bytes", 0)
    wait_for_metric(pair, "lockstep_kv_used_blocks", 0)


def test_requests_outlive_their_replica(plain, pair):
    chats, everyone = random_chats(1), pair.shard_pids()
    wait_for_metric(pair, "tgi_batch_current_size", 0)
    with ThreadPoolExecutor(1) as pool:
        with stopped(*everyone):
            answers = pool.submit(chat_all, pair, chats, clients=len(chats))
            sequences = sum(options.get("n", 1) for _, _, options in chats)
            wait_until(lambda: sum(map(pair.metric, ("tgi_queue_size", "tgi_batch_current_size"))) == sequences)
            os.kill(everyone[0], signal.SIGKILL)
        assert answers.result() == chat_all(plain, chats, clients=1)
    assert pair.metric("lockstep_resumed_requests_total") >= 3


@pytest.mark.stress
@pytest.mark.parametrize(
    "family", [each if each == "gemma3" else pytest.param(each, marks=pytest.mark.soak) for each in WRITERS]
)
def test_no_combination_changes_a_bit_in_any_family(tmp_path, family):
    rng, model = random.Random(family), WRITERS[family](tmp_path)
    deciding = choose(rng, {"--quantize": [None, "fp8", "int8"], "--kv-cache-dtype": [None, "fp8_e4m3fn"]})
    drafter = "mtp" if "qwen3_5" in family else rng.choice(["model", "self"])
    if drafter == "mtp":
        add_mtp_head(model, STACK)
    # Gemma's steps have room for an image and nothing beside it.
    step_sizes = [36] if family == "gemma3" else [70] if "gemma" in family else [5, 16, 47]
    neutral = choose(rng, {"--num-shard": [2, 3], "--max-batch-prefill-tokens": step_sizes, "--speculate": [2, 6]})
    neutral |= {"--max-batch-total-tokens": 512, "--draft-model": model if drafter == "model" else drafter}
    chats = random_chats(family)
    with Server(model, *PLAIN, *words(deciding), env={"PREFIX_CACHING": 0}) as server:
        alone, outgrown, drafted = chat_all(server, chats, 1), outgrow(server), draft_after_an_image(server, None)
    with Server(model, *FLAGS, *words(deciding | neutral)) as server:
        assert draft_after_an_image(server, drafter) == drafted, neutral
        for clients in (12, 2):
            assert chat_all(server, chats, clients) == alone, neutral
        assert outgrow(server) == outgrown, neutral
        assert server.metric(PREEMPTED) and server.metric("lockstep_cached_prompt_tokens_total")
