"""How large each check is: on a GPU, and in the rehearsal that runs the same code on the CPU."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.checkpoints import write_checkpoint
from benchmarks.shapes import (
    DEEPSEEK_V3_SAMPLE,
    LLAMA_8B,
    MIXTRAL,
    NEMOTRON_H_SAMPLE,
    QWEN3_5,
    QWEN4_MOE_SAMPLE,
    SIGLIP_400M,
)


@dataclass(frozen=True)
class Scale:
    large: dict[str, Any]  # the model that speed and memory are measured on
    dense: dict[str, Any]  # these six are compared bit for bit
    experts: dict[str, Any]
    hybrid: dict[str, Any]
    latent: dict[str, Any]
    mamba: dict[str, Any]
    qwen4: dict[str, Any]  # its indexer's budget is shorter than the longer prompts
    tower: dict[str, Any]  # in front of the dense one
    prompt_tokens: int
    new_tokens: int
    longest_prompt: int
    batch: int
    crowd: int  # the requests that a launch admits by default
    bandwidth_bytes: int
    matmul_rows: tuple[int, ...]


_SHALLOW = {"num_hidden_layers": 2, "vocab_size": 32016}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_TINY = {
    **_SHALLOW,
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
_TINY_LATENT = {"num_key_value_heads": 4, "q_lora_rank": 32, "n_routed_experts": 16}
_TINY_DELTA = {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
SCALES = {
    "cuda": Scale(
        large=LLAMA_8B,
        dense=LLAMA_8B | _SHALLOW,
        experts=MIXTRAL | _SHALLOW | {"intermediate_size": 2560},
        hybrid=QWEN3_5 | _SHALLOW | _HYBRID,
        latent=DEEPSEEK_V3_SAMPLE,
        mamba=NEMOTRON_H_SAMPLE,
        qwen4=QWEN4_MOE_SAMPLE | {"indexer_budget": 512},
        tower=SIGLIP_400M | {"num_hidden_layers": 2},
        prompt_tokens=1200,
        new_tokens=256,
        longest_prompt=4000,
        batch=32,
        crowd=128,
        bandwidth_bytes=2**31,
        matmul_rows=(1, 32, 128, 256, 512, 1024, 4096),
    ),
    "cpu": Scale(
        large=LLAMA_8B | _TINY,
        dense=LLAMA_8B | _TINY,
        experts=MIXTRAL | _TINY,
        hybrid=QWEN3_5 | _TINY | _HYBRID | _TINY_DELTA,
        latent=DEEPSEEK_V3_SAMPLE | _TINY | _TINY_LATENT,
        mamba=NEMOTRON_H_SAMPLE | _TINY | {"num_hidden_layers": 4, "mamba_num_heads": 8},
        qwen4=QWEN4_MOE_SAMPLE | _TINY | _TINY_DELTA | {"hc_lowrank": 16, "indexer_budget": 32},
        tower=SIGLIP_400M | _TINY | {"image_size": 56},
        prompt_tokens=120,
        new_tokens=48,
        longest_prompt=200,
        batch=4,
        crowd=16,
        bandwidth_bytes=2**22,
        matmul_rows=(1, 256),
    ),
}


@dataclass(frozen=True)
class Setup:
    device: str
    gpus: int
    folder: Path  # shared by the checks, for checkpoints and compile caches

    @property
    def scale(self) -> Scale:
        return SCALES[self.device]

    @property
    def on_gpu(self) -> bool:
        return self.device == "cuda"

    def checkpoint(self, name: str) -> Path:
        """One of the scale's models."""
        return write_checkpoint(self.folder / name, getattr(self.scale, name), self.device)


@dataclass(frozen=True)
class Finding:
    text: str
    passed: bool | None = None  # None: a figure that has no target
