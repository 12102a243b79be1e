"""Tiny checkpoints that read images, pictures for them, and their logprobs from our runner and from transformers."""

import base64
import io
import json
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import torch
from PIL import Image

from lockstep.kernels.cpu.ops import CpuOps
from lockstep.kernels.testing.checked import CheckedOps
from lockstep.proto.sampling import Sampling, blocks_for
from lockstep.proto.settings import BatchLimits, ModelSettings
from lockstep.proto.shard_pb2 import Encode
from lockstep.shard.devices.cpu import HostDevice
from lockstep.shard.execution.synthetic import SyntheticChunk, build_step
from lockstep.shard.warmup import build_runner
from tests.golden.models import integers
from tests.shard.harness import Loaded, settings_for
from tests.support.checkpoints import SPECIAL_TOKENS, write_tokenizer
from tests.support.families import write_saved
from tests.support.local_model import ThreadGather, their_model

LIMITS = BatchLimits(max_total_tokens=512, max_batch_total_tokens=1024, max_batch_size=2)
IDEFICS3_TOKENS = (
    *("<image>", "<fake_token_around_image>", "<global-img>"),
    *(f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)),
)
FIRST_SPECIAL_ID = len(SPECIAL_TOKENS)  # of those that a family adds
TILE = 24  # of the tiny Idefics3, which gives 9 rows


def write_vision_model(folder, config, special_tokens, marker, image_processor, processor=None):
    """From a config of transformers. The ChatML template writes `marker` for an image. The dicts are the two files."""
    from transformers import AutoModelForImageTextToText

    write_saved(folder, AutoModelForImageTextToText.from_config(config))
    write_tokenizer(folder, "byte-level", config.text_config.vocab_size, [*SPECIAL_TOKENS, *special_tokens])
    (folder / "chat_template.jinja").write_text(
        "{% for message in messages %}<|im_start|>{{ message.role }}\n"
        "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
        "{% if part.type == 'text' %}{{ part.text }}{% else %}" + marker + "{% endif %}{% endfor %}{% endif %}"
        "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    (folder / "preprocessor_config.json").write_text(json.dumps(image_processor))
    if processor:
        (folder / "processor_config.json").write_text(json.dumps(processor))
    return folder


def write_idefics3(folder, kind="idefics3", **text):
    """An image is up to 2 x 2 tiles and the whole. Three shards split neither stack's heads evenly."""
    from transformers import AutoConfig

    sizes = {"hidden_size": 64, "intermediate_size": 104, "num_hidden_layers": 2, "num_attention_heads": 4}
    ids = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    config = AutoConfig.for_model(
        kind,
        text_config={"model_type": "llama", "vocab_size": 400, "num_key_value_heads": 2, **sizes, **ids, **text},
        vision_config=sizes | {"hidden_size": 48, "image_size": TILE, "patch_size": 4},
        scale_factor=2,
        image_token_id=FIRST_SPECIAL_ID,
        pad_token_id=0,
    )
    image_processor = {
        "image_processor_type": "Idefics3ImageProcessor",
        "size": {"longest_edge": 2 * TILE},
        "max_image_size": {"longest_edge": TILE},
        "image_mean": [0.48, 0.46, 0.41],
        "image_std": [0.27, 0.26, 0.28],
    }
    return write_vision_model(folder, config, IDEFICS3_TOKENS, "<image>", image_processor, {"image_seq_len": 9})


def draw(height, width, name="picture"):
    """uint8 [height, width, 3]: blotches and noise, which are the same on every machine."""
    blotches = integers(f"{name} blotches", height // 5 + 1, width // 7 + 1, 3)
    blotches = blotches.repeat_interleave(5, 0).repeat_interleave(7, 1)[:height, :width]
    return (blotches * 0.75 + integers(name, height, width, 3) * 0.25).to(torch.uint8).numpy()


def data_url(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def image_part(pixels):
    return {"type": "image_url", "image_url": {"url": data_url(pixels)}}


def their_logprobs(folder, ids, **inputs):
    """[tokens, vocab]. `inputs` are the model's, such as `pixel_values`."""
    with torch.inference_mode():
        return their_model(folder)(input_ids=torch.tensor([ids]), **inputs).logits[0].log_softmax(-1)


def our_logprobs(folder, ids, units, shards=1, cuts=(), stages_at_once=None, lookaheads=(), shifts=(), **settings):
    """Of each id but the first, from runners in this process whose ops check their arguments.

    `units` are pixels as the tower takes them, and their rows go to the placeholders in order. Chunks end at `cuts`.
    """
    model, gather = ModelSettings(model_id="tiny", path=str(folder), **settings), ThreadGather(shards)
    ranks = [
        Loaded(
            settings_for(model, limits=LIMITS, rank=rank, world_size=shards), HostDevice(CheckedOps(CpuOps()), "cpu")
        )
        for rank in range(shards)
    ]
    spec, capacity = ranks[0].planner.config.tower, ranks[0].capacity
    steps, taken = [], []
    for pixels in units:
        count = spec.grid(*pixels.shape[:2]).num_rows
        taken += (rows := [capacity.stored_rows - 1 - len(taken) - index for index in range(count)])
        bounds = [*range(0, capacity.tower_stages, stages_at_once or capacity.tower_stages), capacity.tower_stages]
        steps += [build_step([], encodes=[encode(pixels, rows, *each)]) for each in pairwise(bounds)]
    stored = [taken.pop(0) if token == spec.processor.placeholder_id else 0 for token in ids]
    assert not taken, "too few placeholders"
    for start, stop in pairwise([0, *cuts, len(ids) - 1]):
        chunk = SyntheticChunk(
            ids[start:stop],
            range(1, 1 + blocks_for(stop)),
            start,
            sampled_rows=0,
            sampling=Sampling(),
            targets=ids[start + 1 : stop + 1],
            source=int(start > 0),
            saves={stop: 1},
            stored_rows=stored[start:stop],
            lookaheads=lookaheads[start:stop],
            shifts=shifts[start:stop],
        )
        steps.append(build_step([chunk]))

    def run(rank):
        try:
            rank.device.ops.reserve(rank.planner.scratch_extent(rank.settings.rank, capacity))
            runner = build_runner(rank.planner, rank.device, rank.weights, None, capacity, gather)
            return b"".join(runner.run(step, replay=False).logprobs for step in steps)
        except BaseException:
            gather.barrier.abort()
            raise

    with ThreadPoolExecutor(shards) as pool:
        (found,) = set(pool.map(run, ranks))
    return torch.tensor(np.frombuffer(found, np.float32))


def encode(pixels, rows, first_stage, stop_stage):
    height, width, _ = pixels.shape
    fields = {"height": height, "width": width, "pixels": pixels.tobytes(), "rows": np.int32(rows).tobytes()}
    return Encode(first_stage=first_stage, stop_stage=stop_stage, **fields)


def chosen(logprobs, ids):
    """What `our_logprobs` gives, from those of `their_logprobs`."""
    return logprobs[:-1].gather(1, torch.tensor(ids[1:])[:, None])[:, 0]
