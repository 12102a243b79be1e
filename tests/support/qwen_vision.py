"""A tiny checkpoint of each Qwen that reads images, and transformers' inputs for it."""

import json

import torch
from PIL import Image

from tests.support.families import FULL, LINEAR, MODELS, NGRAMS, QWEN4, SHARED, SIZES
from tests.support.local_model import their_model
from tests.support.vision import FIRST_SPECIAL_ID, write_vision_model

TOKENS = ("<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>")
START, PAD, END, VIDEO = range(FIRST_SPECIAL_ID, FIRST_SPECIAL_ID + len(TOKENS))
CELL = 8  # the side of the pixels that give one row

# Low bases, so that every pair turns far enough for a wrong axis to show.
SLOW = {"rope_type": "default", "rope_theta": 20.0}
TOWER = {"depth": 3, "num_heads": 4, "patch_size": CELL // 2}
WIDTHS = {"hidden_size": 48, "intermediate_size": 52, "out_hidden_size": SIZES["hidden_size"]}
TABLE = TOWER | WIDTHS | {"num_position_embeddings": 49}
TAPPED = TABLE | {"depth": 4, "deepstack_visual_indexes": [0, 1, 3]}
SECTIONS = MODELS["qwen2_5_vl_text"] | {"rope_scaling": SLOW | {"mrope_section": [2, 3, 3]}}
INTERLEAVED = {"num_hidden_layers": 4, "rope_scaling": SLOW | {"mrope_section": [5, 4, 3]}}
PARTIAL = {"rope_scaling": SLOW | {"mrope_section": [3, 3, 2], "partial_rotary_factor": 0.5}}
PARTIAL |= {"num_hidden_layers": 3, "layer_types": [LINEAR, FULL, FULL], "partial_rotary_factor": 0.5}
QWEN4_TEXT = {key: value for key, value in QWEN4.items() if key != "rope_parameters"} | PARTIAL
KINDS = {
    "qwen2_vl": (SECTIONS, TOWER | {"embed_dim": 48, "hidden_size": SIZES["hidden_size"], "mlp_ratio": 2}),
    "qwen2_5_vl": (SECTIONS, TOWER | WIDTHS | {"window_size": 2 * CELL, "fullatt_block_indexes": [1]}),
    "qwen3_vl": (MODELS["qwen3_vl_text"] | INTERLEAVED, TAPPED),
    "qwen3_vl_moe": (MODELS["qwen3_vl_moe_text"] | INTERLEAVED, TAPPED),
    "qwen3_5": (MODELS["qwen3_5_text"] | PARTIAL, TABLE),
    # At a width of 40, two experts' logits for one golden token are 4e-5 apart, and rounding picks between them.
    "qwen3_5_moe": (MODELS["qwen3_5_moe_text"] | PARTIAL | {"moe_intermediate_size": 56}, TABLE),
    "qwen4": (QWEN4_TEXT, TABLE),
    "qwen4_exp": (QWEN4_TEXT | SHARED | NGRAMS | {"ple_layer_ids": [1], "output_gate_type": "sigmoid"}, TABLE),
}


def write_qwen(folder, kind, **changes):
    """An image gives from 4 to about 40 rows."""
    from transformers import AutoConfig

    text, tower = json.loads(json.dumps(KINDS[kind]))
    ids = {"vision_start_token_id": START, "image_token_id": PAD, "vision_end_token_id": END, "video_token_id": VIDEO}
    config = AutoConfig.for_model(kind, text_config=SIZES | text | changes, vision_config=tower, **ids)
    image_processor = {
        "image_processor_type": "Qwen2VLImageProcessor",
        "size": {"shortest_edge": 4 * CELL**2, "longest_edge": 40 * CELL**2},
        "patch_size": CELL // 2,
        "merge_size": 2,
    }
    return write_vision_model(folder, config, TOKENS, "".join(TOKENS[:3]), image_processor)


def their_inputs(folder, ids, pictures):
    from transformers import Qwen2VLImageProcessorPil

    pixels = Qwen2VLImageProcessorPil.from_pretrained(folder)(list(map(Image.fromarray, pictures)), return_tensors="pt")
    return {**pixels, "mm_token_type_ids": (torch.tensor([ids]) == PAD).int()}


def their_shifts(folder, ids, inputs):
    """Each token's position on the three axes, less its index."""
    positions, _ = their_model(folder).model.get_rope_index(torch.tensor([ids]), **inputs)
    return (positions[:, 0] - torch.arange(len(ids))).T.tolist()
