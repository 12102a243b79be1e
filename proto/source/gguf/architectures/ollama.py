"""Ollama has a converter of its own. This spells what it wrote as llama.cpp's would have."""

import re
from dataclasses import replace

from lockstep.proto.source.gguf.header import Header
from lockstep.proto.source.interface import Json, TensorLocation

_KEYS = {
    "attention.head_dim": "attention.key_length",
    "norm_top_k_prob": "expert_weights_norm",
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.extrapolation_factor": "rope.scaling.yarn_ext_factor",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
}
_TENSORS = {
    "attn_out.weight": "attn_output.weight",
    "attn_out.bias": "attn_output.bias",
    "attn_sinks": "attn_sinks.weight",
    "ffn_gate_inp.per_expert_scale": "ffn_down_exps.scale",
    "ssm_dt": "ssm_dt.bias",
}
# It keeps these in the model's own file: towers, and a head that could only draft.
_LEFT_OUT = ("v.", "a.", "mm.", "model.vision_tower.", "mtp.")
_IMAGE_KEYS = re.compile(
    r"(vision|audio|mm)\..*|(image|video|vision)_\w+|spatial_merge_size|(rope\.)?mrope_(sections?|interleaved)"
)
_EPSILON = "attention.layer_norm_rms_epsilon"
_GEMMA3_1B_LAYERS, _GEMMA3_LARGER_LAYERS = 26, (34, 48, 62)


def respelled(header: Header, stored: list[TensorLocation]) -> tuple[Header, list[TensorLocation]]:
    """A file of llama.cpp's own stays as it is."""
    architecture, prefix = header.architecture, f"{header.architecture}."
    given = header.fields(prefix).values
    keys = {_KEYS[key]: value for key, value in given.items() if key in _KEYS}
    keys |= {key: value for key, value in given.items() if key not in _KEYS and not _IMAGE_KEYS.fullmatch(key)}
    implied = {
        "rope.scaling.type": ("", "default", "mrope"),
        "rope.scaling.mscale": (1,),
        "ssm.v_head_reordered": (architecture != "qwen3next",),
    }
    keys = {key: value for key, value in keys.items() if value not in implied.get(key, ())}
    names = dict(_TENSORS)
    if "attention.head_dim" in given:  # it then writes the hidden size over the heads here, whatever a head's is
        keys.pop("rope.dimension_count", None)
    if architecture == "gptoss":
        keys.setdefault("rope.scaling.type", "yarn")
        names["ffn_norm.weight"] = "post_attention_norm.weight"
    if architecture == "gemma3" and ("rope.local.freq_base" in given or _EPSILON not in given):
        _mend_gemma3(keys)
    heads = keys.get("attention.head_count_kv")
    if architecture.startswith("qwen") and isinstance(heads, list) and not all(heads):
        keys.setdefault("attention.recurrent_layers", [not each for each in heads])

    values = {key: value for key, value in header.values.items() if not key.startswith(prefix)}
    values |= {prefix + key: value for key, value in keys.items()}
    kept = [_renamed(each, names, header) for each in stored if not each.name.startswith(_LEFT_OUT)]
    return replace(header, values=values), kept


def _mend_gemma3(keys: Json) -> None:
    """Its files lack the larger models' rope scaling, and give the 1B a cap on logits that only Gemma 2 has."""
    keys.setdefault(_EPSILON, 1e-6)
    if keys.get("block_count") in _GEMMA3_LARGER_LAYERS:
        keys.setdefault("rope.scaling.factor", 8.0)
    if keys.get("block_count") == _GEMMA3_1B_LAYERS:
        keys.pop("final_logit_softcapping", None)


def _renamed(tensor: TensorLocation, names: dict[str, str], header: Header) -> TensorLocation:
    if (found := re.fullmatch(r"(blk\.\d+\.)(.*)", tensor.name)) and found[2] in names:
        name = found[1] + names[found[2]]
        return tensor if name in header.tensors else replace(tensor, name=name)
    return tensor
