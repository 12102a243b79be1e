"""A file's rope, as transformers' `rope_parameters`."""

from lockstep.proto.source.gguf.architectures.reading import Reader
from lockstep.proto.source.interface import Json

ORIGINAL = "original_max_position_embeddings"
_STOPPED = 1e29  # a pair that is slowed this much does not turn


def read_rope(r: Reader, head_dim: int, base: float = 10_000.0, truncate: bool = True) -> Json:
    """`base` and `truncate`, which is YaRN's, are the family's own, for files that do not say."""
    dim = r.keys.integer("rope.dimension_count", head_dim, maximum=head_dim)
    rope: Json = {"rope_theta": r.keys.number("rope.freq_base", base)}
    if dim != head_dim:
        # Readers multiply this by the head's size and round down, which must not lose a dimension.
        share = dim / head_dim
        rope["partial_rotary_factor"] = share if int(share * head_dim) == dim else (dim + 0.5) / head_dim

    kind = r.keys.text("rope.scaling.type", "linear")
    factors = [r.number(key) for key in ("rope.scaling.factor", "rope.scale_linear")]
    factor = 1.0 if kind == "none" else factors[0] or factors[1] or 1.0
    if r.has("rope_factors_long.weight") or kind == "longrope":
        return rope | _longrope(r, dim)
    r.require("rope.scaling.type", "none", "linear", "yarn")
    r.require("rope.scaling.attn_factor", 1)
    if r.has("rope_freqs.weight") and factor == 1:
        return rope | _by_pair(r, dim)
    if kind == "yarn":
        return rope | _yarn(r, factor, truncate)
    return rope | ({"rope_type": "linear", "factor": factor} if factor != 1 else {"rope_type": "default"})


def original_positions(r: Reader) -> int:
    return r.keys.integer("rope.scaling.original_context_length", r.keys.integer("context_length"))


def _yarn(r: Reader, factor: float, truncate: bool) -> Json:
    r.require("rope.scaling.yarn_ext_factor", 1, -1)
    weight = r.number("rope.scaling.yarn_log_multiplier")
    stated = {
        "beta_fast": r.number("rope.scaling.yarn_beta_fast"),
        "beta_slow": r.number("rope.scaling.yarn_beta_slow"),
        "attention_factor": r.number("rope.scaling.yarn_attn_factor"),
        "mscale": weight and 1.0,
        "mscale_all_dim": weight,
    }
    yarn = {"rope_type": "yarn", "factor": factor, "truncate": r.keys.flag("rope.scaling.yarn_truncate", truncate)}
    return yarn | {ORIGINAL: original_positions(r)} | {key: value for key, value in stated.items() if value}


def _longrope(r: Reader, dim: int) -> Json:
    r.require("rope.scaling.factor", 0, 1)
    rope = {f"{each}_factor": r.factors(f"rope_factors_{each}.weight", dim // 2) for each in ("long", "short")}
    amplitude = {"attention_factor": r.number("rope.scaling.attn_factor") or 1.0}
    return rope | amplitude | {"rope_type": "longrope", ORIGINAL: original_positions(r)}


def _by_pair(r: Reader, dim: int) -> Json:
    """Llama 3's scaling and Gemma 4's are stored as how much each pair is slowed."""
    factors = r.factors("rope_freqs.weight", dim // 2)
    turning = factors.count(1.0)
    if 0 < turning < len(factors) and min(factors[turning:]) > _STOPPED:
        share = turning / len(factors)
        share = share if share * dim // 2 == turning else (turning + 0.5) / len(factors)
        return {"rope_type": "proportional", "partial_rotary_factor": share}
    rope = {"rope_type": "longrope", "long_factor": factors, "short_factor": factors, "attention_factor": 1.0}
    return rope | {ORIGINAL: r.keys.integer("context_length")}
