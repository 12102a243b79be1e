"""Adapters and new weights beside a vision tower: transformers' answers, and never a row from the weights before."""

import pytest
import torch

from tests.support.adapters import write_adapter
from tests.support.checkpoints import read_tensors, write_tensors
from tests.support.local_model import their_model
from tests.support.server import Server
from tests.support.vision import TILE, draw, image_part, write_idefics3

PICTURE = draw(TILE, 2 * TILE)
FLAGS = ("--max-image-pixels", 100_000, "--payload-limit", "1MB", "--max-batch-total-tokens", 512, "--threads", 1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("towers")


@pytest.fixture(scope="module")
def model(folder):
    return write_idefics3(folder / "model")


@pytest.fixture(scope="module")
def served(folder, model):
    with Server(model, *FLAGS, "--update-dir", folder, "--num-shard", 2) as server:
        yield server


def answer(server, name="tgi"):
    message = {"role": "user", "content": [image_part(PICTURE), {"type": "text", "text": "what is it"}]}
    options = {"max_tokens": 8, "temperature": 0, "ignore_eos": True, "logprobs": True, "return_token_ids": True}
    response = server.post("/v1/chat/completions", {"model": name, "messages": [message], **options})
    assert response.status_code == 200, response.text
    (choice,) = (reply := response.json())["choices"]
    return reply["prompt_token_ids"], choice["token_ids"], [each["logprob"] for each in choice["logprobs"]["content"]]


def error(found, reference, model):
    from transformers import Idefics3ImageProcessorPil

    prompt, tokens, logprobs = found
    pixel_values = Idefics3ImageProcessorPil.from_pretrained(model)([[PICTURE]], return_tensors="pt")["pixel_values"]
    with torch.inference_mode():
        logits = reference(input_ids=torch.tensor([prompt + tokens]), pixel_values=pixel_values).logits
    expected = logits[0, len(prompt) - 1 : -1].log_softmax(1)[range(len(tokens)), tokens]
    return (torch.tensor(logprobs) - expected).abs().max()


@pytest.mark.parametrize(
    ("name", "targets"), [("both", ["q_proj", "v_proj", "down_proj", "fc2"]), ("tower", ["fc1", "out_proj", "proj"])]
)
def test_an_adapter_of_the_tower_matches_peft(served, folder, model, name, targets):
    plain, reference = answer(served), write_adapter(folder / name, model, target_modules=targets, lora_alpha=32)
    assert served.post("/v1/load_lora_adapter", {"lora_name": "tuned", "lora_path": name}).status_code == 200
    assert error(answer(served, "tuned"), reference, model) < 0.02 < 0.1 < error(plain, reference, model)
    assert answer(served) == plain


def test_an_adapter_of_the_patches_convolution_is_refused_by_name(served, folder, model):
    write_adapter(folder / "patches", model, target_modules=["patch_embedding"])
    response = served.post("/v1/load_lora_adapter", {"lora_name": "patches", "lora_path": "patches"})
    assert response.status_code == 422 and "convolution" in response.text and "--no-images" in response.text


def test_new_weights_replace_the_tower_and_those_without_one_get_the_launchs(served, folder, model):
    before, tensors = answer(served), read_tensors(model)
    changed = write_idefics3(folder / "changed")
    write_tensors(
        changed, {name: -each if "vision" in name and "fc2" in name else each for name, each in tensors.items()}
    )
    assert served.post("/update_weights", {"weight_dir": "changed"}).status_code == 200
    reference = their_model(changed)
    assert error(answer(served), reference, model) < 0.02 < 0.1 < error(before, reference, model)

    (text := folder / "text").mkdir()
    write_tensors(text, {name: each for name, each in tensors.items() if "text_model" in name or "lm_head" in name})
    assert served.post("/update_weights", {"weight_dir": "text"}).status_code == 200
    assert answer(served) == before
