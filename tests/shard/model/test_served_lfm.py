"""LFM2-VL and LFM3-VL, from a chat with two images to the logprobs."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from tokenizers import Tokenizer

from tests.shard.model.test_served_images import LIMITS, PICTURES, ask
from tests.support.lfm_vision import CELL, TILE, resized, their_inputs, write_lfm
from tests.support.server import Server
from tests.support.vision import chosen, their_logprobs


def lfm2_images(folder):
    """The wide picture is two tiles and a thumbnail of the original. The tall one is small enough to stay whole."""
    wide, tall = PICTURES
    tiles = resized(wide, TILE, 2 * TILE)
    units = [tiles[:, :TILE], tiles[:, TILE:], resized(wide, 2 * CELL, 6 * CELL), resized(tall, 8 * CELL, 2 * CELL)]
    first = f"<|img_row_1_col_1|>{'<image>' * 4}<|img_row_1_col_2|>{'<image>' * 4}<|img_thumbnail|>{'<image>' * 12}"
    texts = [f"<|image_start|>{each}<|image_end|>" for each in (first, "<image>" * 16)]
    return texts, their_inputs(folder, "lfm2_vl", units)


def lfm3_images(folder):
    inputs = their_inputs(folder, "lfm3_vl", PICTURES)
    counts = inputs["image_grid_thw"].prod(1) // 4
    return [f"<|vision_start|>{'<|image_pad|>' * count}<|vision_end|>" for count in counts], inputs


@pytest.mark.parametrize(
    ("name", "images"), [("lfm2_vl", lfm2_images), pytest.param("lfm3_vl", lfm3_images, marks=pytest.mark.soak)]
)
def test_a_chat_matches_transformers_and_keeps_its_bits(tmp_path, name, images):
    (first, second), inputs = images(folder := write_lfm(tmp_path, name))
    with Server(folder, *LIMITS, "--max-batch-total-tokens", 2048, "--max-batch-prefill-tokens", 40) as server:
        prompt, answer, logprobs = alone = ask(server, "Which?")
        with ThreadPoolExecutor(4) as pool:  # one from the cache, and the others apart from it
            assert list(pool.map(lambda salt: ask(server, "Which?", cache_salt=salt), [None, *"abc"])) == [alone] * 4

    text = f"<|im_start|>user\n{first}\n{second}Which?<|im_end|>\n<|im_start|>assistant\n"
    assert prompt == Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
    expected = chosen(their_logprobs(folder, prompt + answer, **inputs), prompt + answer)[-len(answer) :]
    torch.testing.assert_close(torch.tensor(logprobs), expected, atol=0.02, rtol=0)
