"""Tiny quantized GGUF files that are the same on every machine, and what `gguf` dequantizes them to.

That package cannot quantize to most types, so blocks are hashed bytes under scales of a fitting size.
"""

import math
import re

import gguf
import numpy as np
import torch

from tests.golden.models import VOCAB_SIZE, integers
from tests.support.checkpoints import write_checkpoint, write_tensors
from tests.support.gguf_files import write_gguf
from tests.support.gguf_tokenizers import tokenizer_metadata

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
SCALE_BYTES = {"Q2_K": 80, "Q3_K": 108, "Q6_K": 208, "TQ1_0": 52, "TQ2_0": 64}  # the others have theirs first
OFFSETS = {"Q4_1": -7.5, "Q5_1": -15.5, "Q2_K": 1.5, "Q4_K": 7.5, "Q5_K": 15.5}  # in scales: they centre the weights
HEADS, KV_HEADS, EXPERTS = 4, 2, 4


def random_tensor(name, kind, shape, size):
    """As `write_gguf` takes it. Its weights are about that large."""
    if kind in FLOATS:
        values = (integers(name, *shape) - 128 + integers(f"{name} low", *shape) / 256) * _power(size / 74)
        return values.to(FLOATS[kind]).view(torch.uint8).numpy(), kind
    weights, length = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    blocks = integers(name, math.prod(shape) // weights, length).to(torch.uint8).numpy()
    if kind in ("MXFP4", "NVFP4"):
        count, first = (1, 124 + round(math.log2(size))) if kind == "MXFP4" else (4, 6)
        blocks[:, :count] = first + blocks[:, :count] % 3
    else:
        _set_scales(sample := blocks[:64].copy(), kind, np.ones(len(sample)))
        unit = _power(size / math.sqrt(np.square(dequantized((sample, kind)), dtype=np.float64).mean()))
        signed = (integers(f"{name} scales", len(blocks)).numpy() - 127.5) / 256
        _set_scales(blocks, kind, (signed + np.sign(signed) * 0.75) * unit)
    return blocks.reshape(*shape[:-1], -1), kind


def dequantized(tensor):
    blocks, kind = tensor
    return gguf.dequantize(blocks, gguf.GGMLQuantizationType[kind]).astype(np.float32)


def write_blocks_model(folder, types, family="llama", tied=False, hidden=256, seed="", edit=None):
    """Gives a GGUF file, and a checkpoint of its values in float32.

    `types` maps patterns of llama.cpp's names to types, and the first that matches holds. `edit` gets the tensors.
    """
    sizes = {"vocab_size": VOCAB_SIZE, "hidden_size": hidden, "intermediate_size": 256, "tie_word_embeddings": tied}
    twin = write_checkpoint(folder / "dequantized", family, torch_dtype="float32", **sizes)
    stored, originals = {}, {}
    for name, original, shape in _modules(family, tied, hidden):
        kind = next(kind for pattern, kind in ({"gate_inp": "F32"} | types).items() if re.search(pattern, name))
        if len(shape) == 1:
            stored[name] = (1 + (integers(seed + name, *shape) - 128) / 512).view(torch.uint8).numpy(), "F32"
        else:
            stored[name] = random_tensor(seed + name, kind, shape, (1 if "blk" in name else 2) * shape[-1] ** -0.5)
        originals[name] = original
    if edit:
        edit(stored)
    with np.errstate(all="ignore"):
        values = [_as_saved(name, original, stored[name]) for name, original in originals.items()]
    write_tensors(twin, {name: tensor.clone() for each in values for name, tensor in each.items()})
    keys = {
        "block_count": 2,
        "context_length": 2048,
        "embedding_length": hidden,
        "feed_forward_length": 256,
        "attention.head_count": HEADS,
        "attention.head_count_kv": KV_HEADS,
        "attention.layer_norm_rms_epsilon": 1e-5,
    } | ({"expert_count": EXPERTS, "expert_used_count": 2} if family == "mixtral" else {})
    metadata = {f"llama.{key}": value for key, value in keys.items()} | tokenizer_metadata(twin)
    tensors = {f"{name}.weight": tensor for name, tensor in stored.items()}
    return write_gguf(folder / "model.gguf", "llama", metadata, tensors), twin


def _modules(family, tied, hidden):
    yield "token_embd", "model.embed_tokens", (VOCAB_SIZE, hidden)
    yield "output_norm", "model.norm", (hidden,)
    if not tied:
        yield "output", "lm_head", (VOCAB_SIZE, hidden)
    kv = hidden // HEADS * KV_HEADS
    mlp = {"gate": ("w1", 256, hidden), "up": ("w3", 256, hidden), "down": ("w2", hidden, 256)}
    for index in range(2):
        block, layer = f"blk.{index}", f"model.layers.{index}"
        yield f"{block}.attn_norm", f"{layer}.input_layernorm", (hidden,)
        yield f"{block}.ffn_norm", f"{layer}.post_attention_layernorm", (hidden,)
        for name, height in {"q": hidden, "k": kv, "v": kv, "output": hidden}.items():
            yield f"{block}.attn_{name}", f"{layer}.self_attn.{name[0]}_proj", (height, hidden)
        if family == "mixtral":
            yield f"{block}.ffn_gate_inp", f"{layer}.block_sparse_moe.gate", (EXPERTS, hidden)
        for name, (short, *shape) in mlp.items():
            if family == "mixtral":
                yield f"{block}.ffn_{name}_exps", f"{layer}.block_sparse_moe.experts.{{}}.{short}", (EXPERTS, *shape)
            else:
                yield f"{block}.ffn_{name}", f"{layer}.mlp.{name}_proj", shape


def _as_saved(name, original, tensor):
    values = torch.from_numpy(dequantized(tensor))
    if heads := {"attn_q": HEADS, "attn_k": KV_HEADS}.get(name.rpartition(".")[2]):
        values = values.unflatten(0, (heads, -1, 2)).transpose(1, 2).flatten(0, 2)  # llama.cpp pairs them for rope
    return {f"{original.format(i)}.weight": each for i, each in enumerate(values if values.dim() == 3 else [values])}


def _set_scales(blocks, kind, scales):
    halves = np.stack([scales, *([scales * OFFSETS[kind]] if kind in OFFSETS else [])], axis=1).astype(np.float16)
    if kind == "IQ1_M":  # in the top bits of its last four words
        words = blocks.view(np.uint16)[:, -4:]
        words[:] = words & 0xFFF | halves.view(np.uint16) >> np.arange(0, 16, 4, dtype=np.uint16) << 12
    else:
        blocks[:, SCALE_BYTES.get(kind, 0) :][:, : 2 * halves.shape[1]] = halves.view(np.uint8)


def _power(size):
    return 2.0 ** round(math.log2(size))
