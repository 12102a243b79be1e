"""Real models through the server at its default settings, against transformers in float32."""

import os
import tempfile
from pydoc_data.topics import topics

import pytest
import torch
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.local_model import their_model
from tests.support.server import Server

GPT2, GPT2_REVISION = "openai-community/gpt2", "607a30d783dfa663caf39e06633721c8d4cfcd7e"
MARGIN = 0.02
NEW_TOKENS = 24


@pytest.fixture(scope="module")
def oracle(real_model):
    return their_model(real_model)


@pytest.mark.parametrize(
    ("topic", "length"), [("assert", 5), ("class", 60), ("formatstrings", 500), ("types", 2000)], ids=str
)
def test_logprobs_are_those_of_transformers(real, real_model, oracle, topic, length):
    prompt = Tokenizer.from_file(f"{real_model}/tokenizer.json").encode(topics[topic]).ids[:length]
    assert len(prompt) == length
    body = {"prompt": prompt, "max_tokens": NEW_TOKENS, "ignore_eos": True, "logprobs": 0, "return_token_ids": True}
    (choice,) = real.post("/v1/completions", body | {"temperature": 0}).json()["choices"]
    ids, ours = torch.tensor(choice["token_ids"]), torch.tensor(choice["logprobs"]["token_logprobs"])

    with torch.inference_mode():
        context = torch.cat([torch.tensor(prompt), ids[:-1]])
        logprobs = oracle(context[None], logits_to_keep=NEW_TOKENS).logits[0].log_softmax(-1)
    theirs = logprobs[range(NEW_TOKENS), ids]
    torch.testing.assert_close(ours, theirs, atol=MARGIN, rtol=0)
    assert (logprobs.amax(-1) - theirs).max() <= MARGIN, "greedy passed over a clearly better token"


def test_gpt2_is_within_the_margin_from_its_first_token_with_its_older_tokenizer_files():
    files = ["config.json", "model.safetensors", "vocab.json", "merges.txt", "tokenizer_config.json"]
    folder = snapshot_download(GPT2, revision=GPT2_REVISION, allow_patterns=files)
    with tempfile.TemporaryDirectory() as copy:
        for name in files:
            os.symlink(f"{folder}/{name}", f"{copy}/{name}")
        with Server(copy) as server:
            body = {
                "prompt": topics["class"][:1000],
                "max_tokens": 0,
                "echo": True,
                "logprobs": 0,
                "return_token_ids": True,
            }
            (choice,) = server.post("/v1/completions", body).json()["choices"]
        ids = torch.tensor(AutoTokenizer.from_pretrained(copy).encode(body["prompt"]))
    assert choice["prompt_token_ids"] == ids.tolist()
    with torch.inference_mode():
        theirs = (
            AutoModelForCausalLM.from_pretrained(folder)(ids[None])
            .logits[0]
            .log_softmax(-1)[range(len(ids) - 1), ids[1:]]
        )
    torch.testing.assert_close(torch.tensor(choice["logprobs"]["token_logprobs"][1:]), theirs, atol=MARGIN, rtol=0)


def test_the_first_token_is_as_close_whatever_it_is(real, real_model, oracle):
    """A few of its activations are thousands of times the others."""
    text = " ".join(topics["execmodel"].split())
    pairs = torch.tensor(AutoTokenizer.from_pretrained(real_model)(text)["input_ids"][:120]).view(20, 6)[:, :2]
    bodies = [{"prompt": pair, "echo": True, "logprobs": 0, "max_tokens": 0} for pair in pairs.tolist()]
    replies = [real.post("/v1/completions", body).json()["choices"][0] for body in bodies]
    with torch.inference_mode():
        theirs = oracle(pairs[:, :1]).logits[:, 0].log_softmax(1).gather(1, pairs[:, 1:])[:, 0]
    ours = torch.tensor([reply["logprobs"]["token_logprobs"][1] for reply in replies])
    torch.testing.assert_close(ours, theirs, atol=MARGIN, rtol=0)
