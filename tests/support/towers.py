"""A tiny checkpoint of each kind of vision tower: `TOWERS[kind](folder, kind)` writes it."""

from tests.support import gemma_and_pixtral
from tests.support.lfm_vision import write_lfm
from tests.support.qwen_vision import write_qwen
from tests.support.vision import write_idefics3

TOWERS = {
    "idefics3": write_idefics3,
    **dict.fromkeys(("qwen2_5_vl", "qwen3_vl", "qwen4_exp"), write_qwen),
    **dict.fromkeys(("lfm2_vl", "lfm3_vl"), write_lfm),
    **dict.fromkeys(gemma_and_pixtral.MODELS, gemma_and_pixtral.write_model),
}
