"""The keys and tensors that most architectures share."""

from collections.abc import Callable
from dataclasses import dataclass
from decimal import Context, Decimal
from functools import lru_cache

import numpy as np

from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.source.gguf.architectures.reading import Layer, Reader
from lockstep.proto.source.interface import STACKED_EXPERTS, Json

MAX_ROWS = 1 << 18  # of a matrix whose rows are reordered, which takes a number for each
FULL, SLIDING = "full_attention", "sliding_attention"
NORMS = {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}
QK_NORMS = {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}
OUTPUT = {"attn_output": "self_attn.o_proj"}

Undo = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Heads:
    queries: int
    keys: int
    dim: int

    @property
    def config(self) -> Json:
        return {"num_attention_heads": self.queries, "num_key_value_heads": self.keys, "head_dim": self.dim}


def model(r: Reader, undo_norm: Undo | None = None) -> Json:
    """Takes what lies outside the layers."""
    config = {
        "vocab_size": r.rows("token_embd.weight"),
        "hidden_size": r.keys.integer("embedding_length"),
        "num_hidden_layers": r.num_layers,
        "max_position_embeddings": r.keys.integer("context_length"),
        "rms_norm_eps": r.keys.number("attention.layer_norm_rms_epsilon"),
        "tie_word_embeddings": not r.has("output.weight"),
    }
    r.take("token_embd.weight", "model.embed_tokens.weight")
    r.take("output_norm.weight", "model.norm.weight", undo=undo_norm)
    if r.has("output.weight"):
        r.take("output.weight", "lm_head.weight")
    return config


def read_heads(r: Reader, layers: list[int] | None = None, suffix: str = "") -> Heads:
    """Of these layers, or of all."""
    queries = r.size("attention.head_count", layers=layers)
    dim = r.keys.integer(f"attention.key_length{suffix}", r.keys.integer("embedding_length") // queries)
    r.require(f"attention.value_length{suffix}", dim)
    if queries * dim > MAX_ROWS or dim % 2:
        raise r.keys.invalid(f"attention.key_length{suffix}", f"even, and at most {MAX_ROWS:,} over all heads")
    if queries % (keys := r.size("attention.head_count_kv", queries, layers)):
        raise r.keys.invalid("attention.head_count_kv", f"a divisor of the {queries} heads")
    return Heads(queries, keys, dim)


def read_experts(r: Reader) -> tuple[int, int]:
    """How many there are, and how many a token takes."""
    count = r.keys.integer("expert_count", 0, minimum=0)
    r.keys.asked.add("expert_used_count")  # some dense models have it
    return count, r.size("expert_used_count") if count else 0


def read_windows(r: Reader, period: int) -> Json:
    """Unless the file lists them, the last layer of each period attends to everything."""
    key, window = "attention.sliding_window_pattern", r.keys.integer("attention.sliding_window", 0, minimum=0)
    if isinstance(r.keys.values.get(key), list):
        slides = r.by_layer(key, int)
    else:
        period = r.keys.integer(key, period, minimum=0)
        slides = [not period or (layer + 1) % period for layer in range(r.num_layers)]
    types = [SLIDING if window and each else FULL for each in slides]
    return {"layer_types": types} | ({"sliding_window": window} if window else {})


def has_bias(r: Reader, *modules: str) -> bool:
    return any(r.has(f"blk.0.{module}.bias") for module in modules)


def attention(layer: Layer, heads: Heads, bias: bool = False, paired: bool = False, gated: bool = False) -> None:
    """Takes the queries, keys and values. If `paired`, the converter put the rows that rope pairs side by side."""
    heights = {"attn_q": (1 + gated) * heads.queries * heads.dim}
    heights |= dict.fromkeys(("attn_k", "attn_v"), heads.keys * heads.dim)
    layer.cut("attn_qkv", heights)
    for name, height in heights.items():
        if layer.rows(name) != height:
            raise layer.reader.misshapen(f"{layer.stored}{name}.weight")
        order = transposed(height, 2, heads.dim // 2) if paired and name != "attn_v" else None
        layer.modules({name: f"self_attn.{name[-1]}_proj"}, bias, row_order=order)


def mlp(layer: Layer, module: str = "mlp", bias: bool = False, suffix: str = "") -> None:
    layer.modules({f"ffn_{each}{suffix}": f"{module}.{each}_proj" for each in ("gate", "up", "down")}, bias)


def experts(layer: Layer, router: str, gate_up: str | None = None, bias: bool = False) -> int:
    """Takes the router and the routed experts, and returns their width. `gate_up` names the two, if they may be one."""
    width = layer.reader.find(f"{layer.stored}ffn_down_exps.weight").shape[-1]
    layer.modules({"ffn_gate_inp": router}, bias)
    if gate_up and layer.has("ffn_gate_up_exps.weight"):
        layer.modules({"ffn_gate_up_exps": gate_up, "ffn_down_exps": f"{STACKED_EXPERTS}.down_proj"})
    else:
        mlp(layer, STACKED_EXPERTS, bias, "_exps")
    return width


def less_one(values: np.ndarray) -> np.ndarray:
    """Where a norm multiplies by one plus its weight, the converter stores the sum."""
    return values - 1


def log_of_negated(values: np.ndarray) -> np.ndarray:
    """In software, since libm's last bit differs from one platform to the next."""
    if not (values < 0).all():
        raise StartupError("a tensor ssm_a holds decay rates that are not negative; download the file again")
    logs = [float(Decimal(-value).ln(Context(prec=20))) for value in values.ravel().tolist()]
    return np.array(logs, np.float32).reshape(values.shape)


@lru_cache(maxsize=32)
def transposed(count: int, outer: int, inner: int, run: int = 1, after: int = 0) -> tuple[int, ...]:
    """Where rows are, if each [outer, inner] of runs is stored as [inner, outer]. The first `after` rows stay."""
    moved = np.arange(after, count).reshape(-1, inner, outer, run).swapaxes(1, 2)
    return (*range(after), *moved.ravel().tolist())
