"""Features that work one at a time must work together: seeded random combinations, against a plain launch."""

import random

import pytest

from tests.promise.answers import (
    SMALL_FLAGS,
    ask,
    ask_all,
    ask_together,
    random_ids,
    wait_for_the_copy,
    write_small_model,
)
from tests.support.server import Server

QUICK_SEEDS = (0, 1)
SCHEMA = {"type": "object", "properties": {"items": {"type": "array", "items": {"enum": ["ab", "cd"]}, "minItems": 4}}}
OPTIONS = {
    "repetition_penalty": 1.1,
    "frequency_penalty": 0.3,
    "presence_penalty": -0.5,
    "top_k": 20,
    "top_p": 0.9,
    "typical_p": 0.8,
    "logit_bias": {"101": -2.0, "50": 3.0},
    "echo": True,
    "response_format": {"type": "json_schema", "json_schema": {"schema": {**SCHEMA, "required": ["items"]}}},
}


def choose(rng, choices):
    chosen = {flag: rng.choice(values) for flag, values in choices.items()}
    return {flag: value for flag, value in chosen.items() if value is not None}


def words(flags):
    return [word for pair in flags.items() for word in pair]


def random_requests(rng):
    stems = [random_ids(150, rng.random()) for _ in range(2)]
    requests = []
    for seed in range(16):
        prompt = rng.choice(stems)[: rng.randint(1, 150)] + random_ids(rng.randint(0, 20), seed)
        options = {name: value for name, value in OPTIONS.items() if rng.random() < 0.25}
        requests.append((prompt, rng.randint(1, 80), {"temperature": rng.choice([0, 0.7]), "seed": seed, **options}))
    return requests


def random_launch(rng):
    """The family, the flags that decide the bits, those that must not, and whether prefixes are cached."""
    family = rng.choice(["llama", "mistral", "qwen2", "qwen3", "mixtral", "qwen3_moe", "lfm2"])
    deciding = {"--quantize": [None, "fp8", "int8"], "--kv-cache-dtype": [None, "fp8_e4m3fn", "fp8_e5m2"]}
    neutral = {
        "--speculate": [None, 1, 3, 6, 0],
        "--num-shard": [1, 2, 3],
        "--threads": [1, 2],
        "--max-batch-prefill-tokens": [None, 5, 16, 47],
        "--max-batch-total-tokens": [None, 256, 400],
        "--max-batch-size": [None, None, 3],
    }
    deciding, neutral, caching = choose(rng, deciding), choose(rng, neutral), rng.choice([False, True, True])
    if neutral.get("--speculate") and family != "lfm2":
        neutral |= choose(rng, {"--draft-model": ["self", "self", None]})
    return family, deciding, neutral, caching


def expected_events(neutral, caching):
    return {
        "lockstep_accepted_draft_tokens_total": neutral.get("--speculate") != 0,
        "lockstep_preemptions_total": "--max-batch-total-tokens" in neutral,
        "lockstep_cached_prompt_tokens_total": caching,
    }


def provoke(server):
    """Three answers that repeat themselves and together outgrow either small pool; then one of them by itself."""
    prompts, options = [random_ids(40, seed) for seed in range(3)], {"logit_bias": {"101": 100}}
    return [*ask_together(server, prompts, 200, **options), ask(server, prompts[0], 40, **options)]


def test_the_quick_seeds_have_drafts_preemptions_and_cache_hits_at_once():
    assert any(all(expected_events(*random_launch(random.Random(seed))[2:]).values()) for seed in QUICK_SEEDS)
    assert any("--draft-model" in random_launch(random.Random(seed))[2] for seed in QUICK_SEEDS)


@pytest.mark.parametrize(
    "seed", [seed if seed in QUICK_SEEDS else pytest.param(seed, marks=pytest.mark.soak) for seed in range(20)]
)
def test_no_combination_changes_a_bit(tmp_path, seed):
    rng = random.Random(seed)
    family, deciding, neutral, caching = launch = random_launch(rng)
    model = write_small_model(tmp_path, family, seed)
    requests = random_requests(rng)
    with Server(model, *SMALL_FLAGS, *words(deciding), "--speculate", 0, env={"PREFIX_CACHING": 0}) as server:
        alone, provoked = ask_all(server, requests, clients=1), provoke(server)
    with Server(model, *SMALL_FLAGS, *words(deciding | neutral), env={"PREFIX_CACHING": int(caching)}) as server:
        if "--draft-model" in neutral:
            wait_for_the_copy(server)
        for clients in (16, 2):  # a crowd, then few enough for drafts
            assert ask_all(server, requests, clients) == alone, launch
        assert provoke(server) == provoked, launch
        expected = expected_events(neutral, caching)
        assert {name: server.metric(name) > 0 for name in expected} == expected, launch
