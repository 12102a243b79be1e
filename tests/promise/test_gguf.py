"""A quantized GGUF keeps the promise, with adapters, drafts, schemas and new weights."""

import pytest
import torch

from tests.promise.answers import SEEDED, SMALL_FLAGS, ask, ask_all, fingerprint, random_ids, wait_for_drafts
from tests.promise.test_self_draft import JSON
from tests.support.adapters import write_adapter
from tests.support.gguf_blocks import write_blocks_model
from tests.support.server import Server

# Queries and keys, values, gate and up are each a matmul of their own.
TYPES = {"attn_v|embd": "Q6_K", "0.ffn_up": "Q5_K", "attn_output": "Q5_0", "down": "Q8_0", "": "Q4_K"}
FLAGS = (*SMALL_FLAGS, "--max-batch-total-tokens", 320)
PROMPT = random_ids(60, 0)
KINDS = [{}, SEEDED, {"model": "a"}, SEEDED | {"model": "a"}, SEEDED | JSON]
REQUESTS = [(PROMPT[: 25 + 7 * index], 50, options) for index, options in enumerate(KINDS)]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("gguf")


@pytest.fixture(scope="module")
def peft_model(root):
    return write_adapter(root / "a", write_blocks_model(root / "0", TYPES, tied=True)[1])


@pytest.fixture(scope="module")
def plain(root, peft_model):
    with Server(root / "0/model.gguf", *FLAGS, "--lora-adapters", f"a={root / 'a'}", "--speculate", 0) as server:
        yield server


def test_an_adapter_of_the_original_model_fits(plain, peft_model):
    with torch.inference_mode():
        expected = peft_model(torch.tensor([PROMPT])).logits[0, :-1].log_softmax(1)[range(len(PROMPT) - 1), PROMPT[1:]]
    ours, base = (torch.tensor(ask(plain, PROMPT, 1, echo=True, model=each).logprobs[1:-1]) for each in ("a", "tgi"))
    assert (ours - expected).abs().mean() < 0.1 * (base - expected).abs().mean()


def test_the_same_bits_under_load_on_other_shards_threads_and_instructions_and_after_an_update(root, plain):
    alone = ask_all(plain, REQUESTS, clients=1)
    first, _ = write_blocks_model(root / "1", TYPES, tied=True, seed="other")
    write_blocks_model(root / "2", TYPES | {"down": "Q4_0"}, tied=True)
    flags = ("--num-shard", 2, "--threads", 2, "--cpu-isa", "portable", "--max-batch-prefill-tokens", 23)
    features = ("--speculate", 3, "--draft-model", "self", "--lora-adapters", f"a={root / 'a'}", "--update-dir", root)
    with Server(first, *FLAGS, *flags, *features) as server:
        assert fingerprint(server) != fingerprint(plain)
        refused = server.post("/update_weights", {"weight_dir": "2"})
        assert refused.status_code == 422 and "down_proj in" in refused.text and "not quantized as" in refused.text
        updated = server.post("/update_weights", {"weight_dir": "0"})
        assert updated.status_code == 200, updated.text
        wait_for_drafts(server)
        assert ask_all(server, REQUESTS, len(REQUESTS)) == alone
        assert fingerprint(server) == fingerprint(plain)
