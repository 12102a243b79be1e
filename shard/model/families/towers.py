"""The vision towers that are served, by the `model_type` of the whole model."""

from collections.abc import Callable

from lockstep.shard.model.families import gemma_vision, lfm_vision, pixtral, qwen_vision, siglip
from lockstep.shard.model.families.reading import Vision
from lockstep.shard.model.vision.tower import TowerSpec

TOWERS: dict[str, Callable[[Vision], TowerSpec]] = {
    "idefics3": siglip.idefics3,
    "smolvlm": siglip.idefics3,
    "lfm2_vl": lfm_vision.lfm2_vl,
    "lfm3_vl": lfm_vision.lfm3_vl,
    "gemma3": gemma_vision.gemma3,
    "gemma4": gemma_vision.gemma4,
    "gemma4_unified": gemma_vision.gemma4_unified,
    "mistral3": pixtral.mistral3,
    "qwen2_vl": qwen_vision.qwen2_vl,
    "qwen2_5_vl": qwen_vision.qwen2_5_vl,
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe"), qwen_vision.qwen3_vl),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_moe", "qwen4_exp"), qwen_vision.qwen3_5),
}
