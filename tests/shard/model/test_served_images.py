"""Gemma and Mistral, from a chat with two images to the logprobs."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from tokenizers import Tokenizer

from tests.support.gemma_and_pixtral import their_inputs, their_scores, write_model
from tests.support.server import Server
from tests.support.vision import chosen, draw, image_part

PICTURES = [draw(37, 90, "wide"), draw(61, 17, "tall")]
LIMITS = ("--max-image-pixels", 100_000, "--payload-limit", "1MB", "--max-total-tokens", 512)


def ask(server, question, **options):
    content = [image_part(PICTURES[0]), {"type": "text", "text": "\n"}, image_part(PICTURES[1])]
    body = {"messages": [{"role": "user", "content": [*content, {"type": "text", "text": question}]}]}
    body |= {"max_tokens": 8, "temperature": 0, "logprobs": True, "return_token_ids": True, "ignore_eos": True}
    response = server.post("/v1/chat/completions", body | options)
    assert response.status_code == 200, response.text
    answer = response.json()
    (choice,) = answer["choices"]
    logprobs = [each["logprob"] for each in choice["logprobs"]["content"]]
    return answer["prompt_token_ids"], choice["token_ids"], logprobs


@pytest.mark.parametrize("name", ["gemma3", "gemma4-standardized", "mistral3"])
def test_a_chat_matches_transformers_and_keeps_its_bits(tmp_path, name):
    folder, ((first, second), inputs) = write_model(tmp_path, name), their_inputs(name, PICTURES)
    with Server(folder, *LIMITS, "--max-batch-total-tokens", 2048, "--max-batch-prefill-tokens", 80) as server:
        prompt, answer, logprobs = alone = ask(server, "Which?")
        with ThreadPoolExecutor(4) as pool:  # one from the cache, and the others apart from it
            assert list(pool.map(lambda salt: ask(server, "Which?", cache_salt=salt), [None, *"abc"])) == [alone] * 4

    text = f"<|im_start|>user\n{first}\n{second}Which?<|im_end|>\n<|im_start|>assistant\n"
    assert prompt == Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
    expected = chosen(their_scores(folder, name, prompt + answer, inputs), prompt + answer)[-len(answer) :]
    torch.testing.assert_close(torch.tensor(logprobs), expected, atol=0.02, rtol=0)
