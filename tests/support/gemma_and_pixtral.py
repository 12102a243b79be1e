"""Tiny Gemma and Mistral checkpoints that read images, and what transformers makes of a prompt for them."""

import json

import torch

from tests.golden.models import integers
from tests.support.checkpoints import read_tensors, write_tensors
from tests.support.families import tiny_config
from tests.support.vision import FIRST_SPECIAL_ID, their_logprobs, write_vision_model

IMAGE, START, END = range(FIRST_SPECIAL_ID, FIRST_SPECIAL_ID + 3)
TOWER = {"hidden_size": 48, "intermediate_size": 72, "num_hidden_layers": 2, "num_attention_heads": 4, "patch_size": 2}
GEMMA4_TOWER = TOWER | {"num_key_value_heads": 4, "head_dim": 12, "position_embedding_size": 256}
GEMMA4_IDS = {"image_token_id": IMAGE, "boi_token_id": START, "eoi_token_id": END}
GEMMA4_FILE = {"patch_size": 2, "max_soft_tokens": 70}
SEES_AHEAD = {"use_bidirectional_attention": "vision"}

# The text model and its changes, the whole model's own keys, and the image processor's file. An image has more rows
# than a window of the text model.
MODELS = {
    "gemma3": (
        ("gemma3_text", {}),
        {"vision_config": TOWER | {"image_size": 24, "vision_use_head": False}, "mm_tokens_per_image": 36}
        | {"image_token_index": IMAGE, "boi_token_index": START, "eoi_token_index": END},
        {"size": {"height": 24, "width": 24}},
    ),
    "gemma4-clipped": (
        ("gemma4_text-shared-kv", {"pad_token_id": 3}),
        {"vision_config": GEMMA4_TOWER | {"use_clipped_linears": True}, **GEMMA4_IDS},
        GEMMA4_FILE,
    ),
    "gemma4-standardized": (
        ("gemma4_text-experts", SEES_AHEAD | {"enable_moe_block": False}),
        {"vision_config": GEMMA4_TOWER | {"standardize": True}, **GEMMA4_IDS},
        GEMMA4_FILE,
    ),
    "gemma4_unified": (
        ("gemma4_unified_text", {}),
        {"vision_config": {"patch_size": 2, "mm_embed_dim": 48, "output_proj_dims": 48, "mm_posemb_size": 80}}
        | GEMMA4_IDS,
        GEMMA4_FILE,
    ),
    "mistral3": (
        ("ministral3", {"rms_norm_eps": 0.05}),
        {"vision_config": TOWER | {"model_type": "pixtral", "hidden_act": "silu"}, "image_token_index": IMAGE},
        {"size": {"longest_edge": 30}, "patch_size": 2},
    ),
}
# Of each: IMAGE, START and END, as they were published. Mistral's START ends a line.
TOKENS = {
    "gemma3": ("<image_soft_token>", "<start_of_image>", "<end_of_image>"),
    "gemma4": ("<|image|>", "<|image>", "<image|>"),
    "mistra": ("[IMG]", "[IMG_BREAK]", "[IMG_END]"),
}


def write_model(folder, name):
    from transformers import AutoConfig

    (text, changes), whole, image_processor = MODELS[name]
    tokens, text_config = TOKENS[name[:6]], tiny_config(text, **changes).to_dict()
    config = AutoConfig.for_model(name.partition("-")[0], text_config=text_config, **json.loads(json.dumps(whole)))
    write_vision_model(folder, config, tokens, tokens[name == "gemma3"], image_processor)

    # The last piece becomes two newlines, so that those around Gemma 3's images merge with the prompt's.
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocab, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    vocab["ĊĊ"], merges[-1] = vocab.pop("".join(merges[-1])), ["Ċ", "Ċ"]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))

    tensors = read_tensors(folder)
    for key in tensors:  # Each module's bounds are its own, and bite. Those of one are open.
        if key.endswith(("_min", "_max")):
            size = torch.inf if "layers.0.mlp.down_proj" in key else 1 + float(integers(key, 1)) / 256
            tensors[key] = torch.tensor(size if key.endswith("_max") else -size, dtype=torch.bfloat16)
    if name == "gemma3":  # as it was published
        tensors = {key.replace("vision_tower.", "vision_tower.vision_model."): each for key, each in tensors.items()}
    write_tensors(folder, tensors)
    return folder


def their_inputs(name, pictures):
    """The text that each picture becomes in the prompt, and the model's inputs for them all."""
    import transformers

    (image, start, end), file = TOKENS[name[:6]], MODELS[name][2]
    options = {"return_tensors": "pt", "input_data_format": "channels_last"}
    if name == "gemma3":
        found = transformers.Gemma3ImageProcessorPil(**file)(pictures, **options)
        return [f"\n\n{start}{image * 36}{end}\n\n"] * len(pictures), {"pixel_values": found["pixel_values"]}
    if name == "mistral3":
        found = transformers.PixtralImageProcessorPil(**file)(pictures, patch_size=4, **options)
        sizes = found["image_sizes"].tolist()
        return [start.join([image * (width // 4)] * (height // 4)) + end for height, width in sizes], dict(found)
    # The unified model's own processor needs torchvision. It is this one, with each 3 x 3 patches joined.
    joined = {"patch_size": 6, "pooling_kernel_size": 1} if name == "gemma4_unified" else {}
    found = dict(transformers.Gemma4ImageProcessorPil(**file | joined)(pictures, **options))
    return [start + image * count + end for count in found.pop("num_soft_tokens_per_image").tolist()], found


def their_scores(folder, name, ids, inputs):
    """[tokens, vocab], with the attention masks of `generate`."""
    kinds = (torch.tensor([ids]) == IMAGE).long()
    if name == "gemma3":
        inputs = inputs | {"token_type_ids": kinds}
    elif name == "gemma4_unified":  # its `forward` would let an image see ahead in every layer, unlike its `generate`
        from transformers import AutoConfig, Gemma4UnifiedForConditionalGeneration

        config = AutoConfig.from_pretrained(folder, attn_implementation="eager")
        masks = Gemma4UnifiedForConditionalGeneration.create_masks_for_generate(
            config, torch.empty(1, len(ids), 1), None, None, None, kinds
        )
        inputs = inputs | {"attention_mask": masks}
    elif name != "mistral3":
        inputs = inputs | {"mm_token_type_ids": kinds}
    return their_logprobs(folder, ids, **inputs)
