"""A tiny checkpoint of each LFM that reads images, and transformers' inputs for it."""

import json

import numpy as np
import torch
from PIL import Image

from tests.support import qwen_vision
from tests.support.families import FULL, MODELS, SIZES
from tests.support.vision import FIRST_SPECIAL_ID, write_vision_model

PATCH, CELL, TILE = 4, 8, 16
IMAGE = FIRST_SPECIAL_ID  # the placeholder of both
LFM2_TOKENS = ("<image>", "<|image_start|>", "<|image_end|>", "<|img_thumbnail|>")
LFM2_TOKENS += tuple(f"<|img_row_{row}_col_{column}|>" for row in range(1, 5) for column in range(1, 5))
LFM3_TOKENS = ("<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>")

TOWER = {"hidden_size": 48, "intermediate_size": 52, "num_attention_heads": 4, "patch_size": PATCH}
SIGLIP2 = TOWER | {"model_type": "siglip2_vision_model", "num_hidden_layers": 2, "num_patches": 49}
SIGLIP2 |= {"vision_use_head": False}
HYBRID = TOWER | {"num_hidden_layers": 3, "layer_types": ["conv", FULL, "conv"], "num_key_value_heads": 2}
HYBRID |= {"rope_parameters": {"rope_type": "axial", "rope_theta": 20.0}}
LFM3_IDS = {"vision_start_token_id": IMAGE + 1, "vision_end_token_id": IMAGE + 2, "video_token_id": IMAGE + 3}
# The part of a name before any dash is the `model_type`. Then come its text's family, its tower and its other keys.
KINDS = {
    "lfm2_vl": ("lfm2", SIGLIP2, {}),
    "lfm2_vl-bare": ("lfm2", SIGLIP2, {"projector_use_layernorm": False, "projector_bias": False}),
    "lfm3_vl": ("lfm3", HYBRID, LFM3_IDS),
}
LFM2_PROCESSOR = {"image_processor_type": "Lfm2VlImageProcessorFast", "encoder_patch_size": PATCH, "tile_size": TILE}
LFM2_PROCESSOR |= {"min_image_tokens": 2, "max_image_tokens": 16, "max_tiles": 4, "resample": 3}
LFM3_PROCESSOR = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": PATCH, "merge_size": 2}
LFM3_PROCESSOR |= {"size": {"shortest_edge": 4 * CELL**2, "longest_edge": 40 * CELL**2}}


def write_lfm(folder, name):
    from transformers import AutoConfig

    family, tower, others = json.loads(json.dumps(KINDS[name]))
    text = json.loads(json.dumps(SIZES | MODELS[family] | {"model_type": family}))
    others |= {"image_token_id": IMAGE, "projector_hidden_size": 72}
    config = AutoConfig.for_model(name.partition("-")[0], text_config=text, vision_config=tower, **others)
    if family == "lfm2":
        return write_vision_model(folder, config, LFM2_TOKENS, "<image>", LFM2_PROCESSOR)
    marker = "<|vision_start|><|image_pad|><|vision_end|>"
    return write_vision_model(folder, config, LFM3_TOKENS, marker, LFM3_PROCESSOR)


def their_inputs(folder, name, pictures):
    """transformers' processor of LFM2-VL needs torchvision, so its `pictures` are the units, already cut."""
    if name == "lfm3_vl":
        inputs = qwen_vision.their_inputs(folder, [], pictures)
        return {key: inputs[key] for key in ("pixel_values", "image_grid_thw")}
    shapes = torch.tensor([each.shape[:2] for each in pictures]) // PATCH
    squares = (torch.tensor(each).unfold(0, PATCH, PATCH).unfold(1, PATCH, PATCH) for each in pictures)
    patches = [each.permute(0, 1, 3, 4, 2).flatten(2).flatten(0, 1) / 127.5 - 1 for each in squares]
    padded = torch.nn.utils.rnn.pad_sequence(patches, batch_first=True)
    mask = torch.arange(padded.shape[1]) < shapes.prod(1, keepdim=True)
    return {"pixel_values": padded, "pixel_attention_mask": mask.int(), "spatial_shapes": shapes}


def resized(pixels, height, width):
    return np.array(Image.fromarray(pixels).resize((width, height), Image.BICUBIC))
