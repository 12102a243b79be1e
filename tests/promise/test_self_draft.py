"""The model's 4-bit copy writes into the model's own KV cache, and must leave no trace there."""

import shutil

import pytest

from tests.promise.answers import (
    SEEDED,
    SMALL_FLAGS,
    ask,
    ask_all,
    ask_together,
    fingerprint,
    kept_drafts,
    random_ids,
    wait_for_drafts,
    write_small_model,
)
from tests.support.server import Server, wait_until

STEM = random_ids(120, 0)
# Prompts share blocks, and end on either side of a block's edge.
REQUESTS = [(STEM[: 30 + 11 * seed], 90, {**SEEDED, "seed": seed} if seed % 2 else {}) for seed in range(8)]
SCHEMA = {"type": "object", "properties": {"story": {"type": "string", "minLength": 60}}, "required": ["story"]}
JSON = {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}
READY = "4-bit copy is ready"


@pytest.mark.stress
@pytest.mark.parametrize("shards", [1, 2])
def test_the_copy_changes_no_bit_under_load_chunking_and_preemption(small_model, plain, shards):
    alone, pair = ask_all(plain, REQUESTS, clients=1), [random_ids(40, seed) for seed in (1, 2)]
    flags = ("--num-shard", shards, "--max-batch-prefill-tokens", 47, "--max-batch-total-tokens", 320)
    with Server(small_model, *SMALL_FLAGS, *flags, "--speculate", 4, "--draft-model", "self") as server:
        wait_for_drafts(server)
        for clients in (1, 2, 8):
            assert ask_all(server, REQUESTS, clients) == alone
        assert ask_together(server, pair, 250, **SEEDED) == ask_together(plain, pair, 250, **SEEDED)
        assert kept_drafts(server, "self") > 5 and server.metric("lockstep_preemptions_total")

        history = REQUESTS[0][0] + ask(server, *REQUESTS[0][:2]).ids  # whose blocks were cached between drafts
        assert (second_turn := ask(server, history, 20)) == ask(plain, history, 20) and second_turn.cached_tokens > 90
        assert fingerprint(server) == fingerprint(plain)

        wait_for_drafts(server, **JSON)
        mixed = [
            (prompt, count, options | JSON if index % 3 else options)
            for index, (prompt, count, options) in enumerate(REQUESTS)
        ]
        assert ask_all(server, mixed, 1) == ask_all(server, mixed, 2) == ask_all(plain, mixed, 1)


def test_the_copy_follows_new_weights(tmp_path):
    first, second = (write_small_model(tmp_path / str(seed), seed=seed) for seed in (0, 1))
    with Server(first, *SMALL_FLAGS, "--speculate", 4, "--draft-model", "self", "--update-dir", tmp_path) as server:
        wait_for_drafts(server)
        assert server.post("/update_weights", {"weight_dir": str(second)}).status_code == 200
        shutil.rmtree(second)
        wait_until(lambda: server.log().count(READY) == 2, "the second copy")
        names = ("lockstep_draft_tokens_total", "lockstep_accepted_draft_tokens_total")
        before = [server.metric(name) for name in names]
        for _ in range(10):
            wait_for_drafts(server, temperature=0.3, presence_penalty=2, frequency_penalty=2)
        drafted, kept = (server.metric(name) - earlier for name, earlier in zip(names, before, strict=True))
        assert kept > 0.4 * drafted
