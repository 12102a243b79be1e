"""The flags that change a model, from the command line to the logprobs."""

import torch

from tests.support.checkpoints import edit_config, read_tensors, write_checkpoint, write_tensors
from tests.support.local_model import random_ids, their_logits
from tests.support.server import Server


def test_experts_on_two_shards_with_an_overridden_rope(tmp_path):
    folder = write_checkpoint(tmp_path, "qwen3_moe", vocab_size=300, max_position_embeddings=64, files=2)
    ids = random_ids(100)
    body = {"prompt": ids.tolist(), "echo": True, "logprobs": 0, "max_tokens": 0}
    with Server(folder, "--num-shard", 2, "--rope-factor", 2, "--config-override", "rope_theta=500") as server:
        assert server.get("/info").json()["max_total_tokens"] == 128
        (choice,) = server.post("/v1/completions", body).json()["choices"]

    edit_config(folder, rope_theta=500, rope_scaling={"type": "linear", "factor": 2.0})
    theirs = their_logits(folder, ids).log_softmax(-1)[range(len(ids) - 1), ids[1:]]
    torch.testing.assert_close(torch.tensor(choice["logprobs"]["token_logprobs"][1:]), theirs, atol=0.02, rtol=0)


def test_an_overridden_end_token_ends_answers(tiny, tiny_model):
    ids = [token["id"] for token in tiny.generate("Hello", max_new_tokens=8)["details"]["tokens"]]
    with Server(tiny_model, "--config-override", f"eos_token_id={ids[3]}") as server:
        details = server.generate("Hello", max_new_tokens=8)["details"]
        assert server.get("/info").json()["system_fingerprint"] != tiny.get("/info").json()["system_fingerprint"]
    assert (details["finish_reason"], details["generated_tokens"]) == ("eos_token", ids.index(ids[3]) + 1)


def test_logits_that_overflow_fail_their_own_request_and_no_other(tmp_path):
    folder = write_checkpoint(tmp_path, vocab_size=300)
    tensors = read_tensors(folder)
    tensors["model.embed_tokens.weight"][:, 0] = 0
    for name in tensors:
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            tensors[name][0] = 0
    # Only token 7 has anything in the first hidden column, which the head multiplies past float32's range.
    tensors["model.embed_tokens.weight"][7, 0] = 100
    tensors["lm_head.weight"][9, 0] = 3e38
    write_tensors(folder, tensors)
    with Server(folder) as server:
        broken, sound = (server.post("/v1/completions", {"prompt": [5, last], "max_tokens": 1}) for last in (7, 8))
    assert (broken.status_code, sound.status_code) == (424, 200) and "not finite" in broken.text
