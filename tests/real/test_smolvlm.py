"""SmolVLM-256M-Instruct against transformers in float32, on drawn pictures."""

import base64
import io
import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from PIL import Image, ImageDraw

from tests.support.server import Server

MODEL, REVISION = "HuggingFaceTB/SmolVLM-256M-Instruct", "d039ab0d4b9311b617e8ffec1d06c8464364aeb3"
BOUND = 0.05
QUESTION = "What shape and colour do you see?"


@pytest.fixture(scope="module")
def folder():
    patterns = {"allow_patterns": ["*.json", "model.safetensors"], "ignore_patterns": ["*/*"]}
    return Path(snapshot_download(MODEL, revision=REVISION, **patterns))


def drawn(width, height, shape, colour, format):
    """A shape on grainy paper."""
    grain = np.random.default_rng(0).integers(235, 256, (height, width, 3), dtype=np.uint8)
    picture, x, y, radius = Image.fromarray(grain), width // 2, height // 2, min(width, height) // 3
    getattr(ImageDraw.Draw(picture), shape)((x - radius, y - radius, x + radius, y + radius), fill=colour)
    picture.save(file := io.BytesIO(), format, quality=90)
    return file.getvalue()


def ask(server, files):
    urls = (f"data:image/png;base64,{base64.b64encode(file).decode()}" for file in files)
    content = [*({"type": "image_url", "image_url": {"url": url}} for url in urls), {"type": "text", "text": QUESTION}]
    options = {"temperature": 0, "max_tokens": 24, "logprobs": True, "top_logprobs": 5}
    ids = {"return_token_ids": True, "return_tokens_as_token_ids": True}
    return server.call("/v1/chat/completions", {"messages": [{"role": "user", "content": content}], **options, **ids})


@torch.no_grad()
def compare(folder, files, reply):
    """The prompt's ids, and the logprobs of each token of the answer and of its likeliest alternatives."""
    processor = transformers.Idefics3Processor(
        transformers.Idefics3ImageProcessorPil.from_pretrained(folder),
        transformers.AutoTokenizer.from_pretrained(folder),
        image_seq_len=json.loads((folder / "processor_config.json").read_text())["image_seq_len"],
        chat_template=json.loads((folder / "chat_template.json").read_text())["chat_template"],
    )
    content = [*[{"type": "image"}] * len(files), {"type": "text", "text": QUESTION}]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    inputs = processor(text=text, images=[[Image.open(io.BytesIO(file)) for file in files]], return_tensors="pt")
    assert reply["prompt_token_ids"] == inputs.input_ids[0].tolist()

    [choice] = reply["choices"]
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    ids = torch.tensor([reply["prompt_token_ids"] + choice["token_ids"][:-1]])
    logits = model(ids, pixel_values=inputs.pixel_values, logits_to_keep=len(choice["token_ids"])).logits
    errors = [
        abs(each["logprob"] - row[int(each["token"].removeprefix("token_id:"))].item())
        for token, row in zip(choice["logprobs"]["content"], logits[0].log_softmax(-1), strict=True)
        for each in (token, *token["top_logprobs"])
    ]
    print(f"{len(inputs.input_ids[0])} prompt ids; {len(errors)} logprobs within {max(errors):.4f}:", choice["message"])
    assert max(errors) < BOUND


def test_a_picture_in_a_few_tiles(folder, tmp_path):
    """The model's own setting scales any picture up to five tiles or more, which is slow."""
    for file in folder.iterdir():
        (tmp_path / file.name).symlink_to(file)
    settings = tmp_path / "preprocessor_config.json"
    smaller = json.loads(settings.read_text()) | {"size": {"longest_edge": 1024}}
    settings.unlink()
    settings.write_text(json.dumps(smaller))
    files = [drawn(301, 143, "ellipse", "red", "png")]
    with Server(tmp_path, "--max-total-tokens", 1024, "--max-batch-total-tokens", 1024) as server:
        reply = ask(server, files)
    assert "red" in reply["choices"][0]["message"]["content"].lower()
    compare(tmp_path, files, reply)


@pytest.mark.real
@pytest.mark.parametrize(
    "pictures",
    [
        [(4032, 3024, "ellipse", "blue", "jpeg")],
        [(640, 150, "rectangle", "green", "webp"), (97, 400, "ellipse", "orange", "gif")],
    ],
    ids=["a photo", "two pictures"],
)
def test_at_the_defaults(folder, pictures):
    files = [drawn(*picture) for picture in pictures]
    with Server(folder) as server:
        reply = ask(server, files)
    compare(folder, files, reply)
