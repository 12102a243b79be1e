"""After one of Qwen's images, a token's position is not its index. Decoding, drafts and the cache must all know it."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image

from tests.promise.answers import SMALL_FLAGS, add_mtp_head, kept_drafts
from tests.support.qwen_vision import CELL, PAD, their_inputs, their_shifts, write_qwen
from tests.support.server import Server, wait_until
from tests.support.vision import chosen, draw, image_part, our_logprobs, their_logprobs

PICTURES = [draw(75, 131, "shrunk"), draw(11, 5, "enlarged"), draw(50, 19, "rounded")]
QUESTION = [image_part(PICTURES[0]), {"type": "text", "text": "and these"}, *map(image_part, PICTURES[1:])]
FLAGS = ("--max-image-pixels", 2_000_000, "--payload-limit", "4MB", "--max-batch-total-tokens", 4096)
NEW_TOKENS = 40


def chat(server, content, **options):
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": NEW_TOKENS, "ignore_eos": True}
    body |= {"logprobs": True, "return_token_ids": True, "temperature": 0, **options}
    response = server.post("/v1/chat/completions", body)
    assert response.status_code == 200, response.text
    (choice,) = (reply := response.json())["choices"]
    logprobs = [each["logprob"] for each in choice["logprobs"]["content"]]
    return reply["prompt_token_ids"] + choice["token_ids"], logprobs, reply["usage"]["prompt_tokens_details"]


def resized(picture, grid):
    _, down, across = (grid * CELL // 2).tolist()
    return np.asarray(Image.fromarray(picture).resize((across, down), Image.Resampling.BICUBIC))


@pytest.mark.parametrize(("kind", "drafter", "shards"), [("qwen3_5", "mtp", 2), ("qwen3_vl", "self", 1)])
def test_a_served_answer_is_that_of_one_plain_pass_and_close_to_transformers(tmp_path, kind, drafter, shards):
    folder = write_qwen(tmp_path, kind)
    if drafter == "mtp":
        add_mtp_head(folder, "model.language_model")
    flags = ("--num-shard", shards, "--speculate", 3, "--draft-model", drafter, "--max-batch-prefill-tokens", 32)
    with Server(folder, *SMALL_FLAGS, *FLAGS, *flags) as server:
        text, (ids, logprobs, _) = chat(server, "text"), chat(server, QUESTION)
        wait_until(lambda: chat(server, QUESTION, temperature=20, seed=1) and kept_drafts(server, drafter), "a draft")
        with ThreadPoolExecutor(4) as pool:
            crowd = list(pool.map(lambda content: chat(server, content), ["text", QUESTION, QUESTION[::-1], QUESTION]))
        assert crowd[1][:2] == crowd[3][:2] == (ids, logprobs) and crowd[1][2]["cached_tokens"]
        assert crowd[0][:2] == text[:2]

    assert PAD not in ids[-NEW_TOKENS:], "transformers would take it for a row"
    inputs = their_inputs(folder, ids, PICTURES)
    expected, found = chosen(their_logprobs(folder, ids, **inputs), ids)[-NEW_TOKENS:], torch.tensor(logprobs)
    torch.testing.assert_close(found, expected, atol=2e-2, rtol=0)
    units = list(map(resized, PICTURES, inputs["image_grid_thw"]))
    assert torch.equal(found, our_logprobs(folder, ids, units, shifts=their_shifts(folder, ids, inputs))[-NEW_TOKENS:])
