"""SmolLM2-135M-Instruct through the server at its default settings, against transformers in float32."""

from pydoc_data.topics import topics

import pytest
import torch
from tokenizers import Tokenizer

from tests.support.local_model import their_model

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
