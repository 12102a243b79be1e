"""The model's 4-bit copy writes into the model's own KV cache, and must leave no trace there."""

import pytest

from tests.promise.answers import SEEDED, SMALL_FLAGS, ask, ask_all, ask_together, random_ids, wait_for_the_copy
from tests.support.server import Server

STEM = random_ids(120, 0)
# Prompts share blocks, and end on either side of a block's edge.
REQUESTS = [(STEM[: 30 + 11 * seed], 90, {**SEEDED, "seed": seed} if seed % 2 else {}) for seed in range(8)]
KEPT = "lockstep_draft_source_tokens_total"


@pytest.mark.parametrize("shards", [1, 2])
def test_the_copy_changes_no_bit_under_load_chunking_and_preemption(small_model, plain, shards):
    alone, pair = ask_all(plain, REQUESTS, clients=1), [random_ids(40, seed) for seed in (1, 2)]
    flags = ("--num-shard", shards, "--max-batch-prefill-tokens", 47, "--max-batch-total-tokens", 320)
    with Server(small_model, *SMALL_FLAGS, *flags, "--speculate", 4, "--draft-model", "self") as server:
        wait_for_the_copy(server)
        for clients in (1, 2, 8):
            assert ask_all(server, REQUESTS, clients) == alone
        assert ask_together(server, pair, 250, **SEEDED) == ask_together(plain, pair, 250, **SEEDED)
        assert server.metric(KEPT, source="self") > 5 and server.metric("lockstep_preemptions_total")

        history = REQUESTS[0][0] + ask(server, *REQUESTS[0][:2]).ids  # whose blocks were cached between drafts
        assert (second_turn := ask(server, history, 20)) == ask(plain, history, 20) and second_turn.cached_tokens > 90
        fingerprints = {
            each.post("/v1/completions", {"prompt": [5], "max_tokens": 1}).json()["system_fingerprint"]
            for each in (server, plain)
        }
        assert len(fingerprints) == 1
