"""Qwen4 reads the tokens before each one, wherever they came from: another chunk, the cache, or a draft."""

import pytest

from tests.promise.answers import SMALL_FLAGS, ask, ask_all
from tests.promise.test_adapters import assert_matches, listing
from tests.promise.test_partial_caches import DRAFTED, KEPT, REPEATING, REQUESTS
from tests.support.adapters import write_adapter
from tests.support.families import write_family
from tests.support.server import Server


@pytest.mark.soak
def test_load_chunks_the_cache_preemption_drafts_shards_and_an_adapter_beside_it_change_no_bit(tmp_path):
    model = write_family(tmp_path / "model", "qwen4_moe_text", max_position_embeddings=2048)
    targets = ["input_mix_weight_down", "input_mix_weight_up", "block_inject_weight", "key_proj", "in_proj_z", "q_proj"]
    peft_model = write_adapter(tmp_path / "tuned", model, target_modules=targets)
    requests = [*REQUESTS, REPEATING]
    with Server(model, *SMALL_FLAGS, "--speculate", 0, env={"PREFIX_CACHING": 0}) as server:
        alone = ask_all(server, requests, clients=1)
    flags = ("--num-shard", 2, "--speculate", 3, "--max-batch-prefill-tokens", 47, "--max-batch-total-tokens", 400)
    flags += ("--draft-model", write_family(tmp_path / "draft", "gemma", max_position_embeddings=2048))
    with Server(model, *SMALL_FLAGS, *flags, *listing(tmp_path, ["tuned"])) as server:
        assert_matches(server, "tuned", peft_model)
        assert ask(server, *REPEATING[:2], **REPEATING[2]) == alone[-1]
        adapted = [(prompt, count, {**options, "model": "tuned"}) for prompt, count, options in requests[:2]]
        assert ask_all(server, adapted + requests * 2, clients=16)[2:] == alone * 2
        assert server.metric(DRAFTED) > server.metric(KEPT) > 0
        assert server.metric("lockstep_preemptions_total") and server.metric("lockstep_cached_prompt_tokens_total")
