"""Features that work one at a time must work together: seeded random combinations, against a plain launch."""

import random
from itertools import product

import pytest

from tests.promise.answers import (
    SMALL_FLAGS,
    add_mtp_head,
    ask,
    ask_all,
    ask_together,
    fingerprint,
    kept_drafts,
    random_ids,
    wait_for_drafts,
    write_small_model,
)
from tests.support.server import Server

DRAFTERS = ("self", "mtp", "model", None, "off")
# For each seed: a family, unless the seed chooses one, and a drafter.
CASES = [
    *((None, drafter) for drafter in DRAFTERS * 4),
    *product(("granitemoehybrid-mamba", "nemotron_h-experts"), (None, "model")),
    ("lfm2_moe", None),
    ("lfm3", "model"),
    *product(("deepseek_v3", "deepseek_v2-lite"), ("self", "model")),
    ("glm4_moe_lite", None),
    *product(("qwen4_moe_text", "qwen4_text"), (None, "model")),
]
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


def random_launch(rng, family, drafter):
    """The family, the flags that decide the bits, those that must not, and whether prefixes are cached."""
    families = ["llama", "mistral", "qwen2", "qwen3", "mixtral", "qwen3_moe", *["lfm2"] * (drafter in (None, "off"))]
    family = family or ("qwen3_5_text" if drafter == "mtp" else rng.choice(families))
    deciding = {"--quantize": [None, "fp8", "int8"], "--kv-cache-dtype": [None, "fp8_e4m3fn", "fp8_e5m2"]}
    neutral = {
        "--speculate": [0] if drafter == "off" else [1, 3, 6] if drafter else [None, 1, 3, 6],
        "--num-shard": [1, 2, 3],
        "--threads": [1, 2],
        "--max-batch-prefill-tokens": [None, 5, 16, 47],
        "--max-batch-total-tokens": [None, 256, 400],
        "--max-batch-size": [None, None, 3],
    }
    deciding, neutral, caching = choose(rng, deciding), choose(rng, neutral), rng.choice([False, True, True])
    return family, deciding, neutral, caching


def expected_events(neutral, caching):
    return {
        "lockstep_accepted_draft_tokens_total": neutral.get("--speculate") != 0,
        "lockstep_preemptions_total": "--max-batch-total-tokens" in neutral,
        "lockstep_cached_prompt_tokens_total": caching,
    }


def provoke(server):
    """Three answers that repeat themselves and together outgrow either small pool; then one of them by itself,
    and one that a grammar forces.
    """
    prompts, options = [random_ids(40, seed) for seed in range(3)], {"logit_bias": {"101": 100}}
    forced = {"type": "json_schema", "json_schema": {"schema": {"const": "the only answer"}}}
    together = ask_together(server, prompts, 200, **options)
    return [*together, ask(server, prompts[0], 40, **options), ask(server, prompts[1], 40, response_format=forced)]


def test_the_quick_seeds_have_drafts_preemptions_and_cache_hits_at_once():
    launches = (random_launch(random.Random(seed), *CASES[seed]) for seed in QUICK_SEEDS)
    assert any(all(expected_events(*launch[2:]).values()) for launch in launches)


@pytest.mark.stress
@pytest.mark.parametrize(
    "seed", [seed if seed in QUICK_SEEDS else pytest.param(seed, marks=pytest.mark.soak) for seed in range(len(CASES))]
)
def test_no_combination_changes_a_bit(tmp_path, seed):
    rng, (given, drafter) = random.Random(seed), CASES[seed]
    family, deciding, neutral, caching = launch = random_launch(rng, given, drafter)
    model = write_small_model(tmp_path / "model", family, seed, own_heads=bool(given))
    if drafter == "mtp":
        add_mtp_head(model)
    if drafts_by_passes := drafter not in (None, "off"):
        small = write_small_model(tmp_path / "draft") if given else model  # recurrent layers cannot draft
        neutral["--draft-model"] = small if drafter == "model" else drafter
    requests = random_requests(rng)
    with Server(model, *SMALL_FLAGS, *words(deciding), "--speculate", 0, env={"PREFIX_CACHING": 0}) as server:
        alone, provoked = ask_all(server, requests, clients=1), provoke(server)
        identity = fingerprint(server)
    with Server(model, *SMALL_FLAGS, *words(deciding | neutral), env={"PREFIX_CACHING": int(caching)}) as server:
        assert fingerprint(server) == identity, launch
        if drafts_by_passes:
            wait_for_drafts(server, drafter, temperature=20)  # where the noise decides, even a random head is right
        for clients in (16, 2):  # a crowd, then few enough for drafts
            assert ask_all(server, requests, clients) == alone, launch
        assert provoke(server) == provoked, launch
        expected = expected_events(neutral, caching)
        assert {name: server.metric(name) > 0 for name in expected} == expected, launch
        assert [kept_drafts(server, source) > 0 for source in ("ngrams", "grammar")] == [drafter != "off"] * 2, launch
