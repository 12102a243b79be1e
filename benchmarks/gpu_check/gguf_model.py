"""A GGUF file of a Llama with seeded random blocks, in the mix of types that a Q4_K_M file has."""

from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch

from benchmarks.checkpoints import vocabulary
from lockstep.kernels.blocks import BlockType
from lockstep.kernels.reference import ReferenceOps
from lockstep.kernels.testing.matmul import random_blocks
from lockstep.kernels.testing.rig import Rig

WIDER = ("token_embd", "attn_v", "ffn_down")  # in Q6_K. The embedding is also the head


def write_q4_k_m(path: Path, config: dict[str, Any]) -> Path:
    hidden, inner = (max(config[key], BlockType.Q4_K.form.size) for key in ("hidden_size", "intermediate_size"))
    writer, rig = gguf.GGUFWriter(path, "llama"), Rig(ReferenceOps(), torch.float32)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(hidden)
    writer.add_feed_forward_length(inner)
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(pieces := vocabulary(config["vocab_size"]))
    writer.add_token_types([gguf.TokenType.CONTROL] + [gguf.TokenType.NORMAL] * (len(pieces) - 1))
    writer.add_eos_token_id(0)

    kv = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    layer = {f"attn_{name}": (kv if name in "kv" else hidden, hidden) for name in ("q", "k", "v", "output")}
    layer |= {"ffn_gate": (inner, hidden), "ffn_up": (inner, hidden), "ffn_down": (hidden, inner)}
    matrices, norms = {"token_embd": (len(pieces), hidden)}, ["output_norm"]
    for index in range(config["num_hidden_layers"]):
        matrices |= {f"blk.{index}.{name}": shape for name, shape in layer.items()}
        norms += [f"blk.{index}.attn_norm", f"blk.{index}.ffn_norm"]
    for name, (rows, inputs) in matrices.items():
        type = BlockType.Q6_K if name.endswith(WIDER) else BlockType.Q4_K
        blocks = random_blocks(rig, type, (rows,), inputs).numpy()
        writer.add_tensor(f"{name}.weight", blocks, raw_dtype=gguf.GGMLQuantizationType(type))
    for name in norms:
        writer.add_tensor(f"{name}.weight", np.ones(hidden, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
