"""Rules: how a trait's value follows from a config. `families.py` gives each trait a rule or a constant."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from lockstep.kernels.layouts import Activation
from lockstep.shard.config_fields import Fields
from lockstep.shard.model.rope import Rope, read_rope

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
_GATED = {"silu": Activation.SWIGLU, "swish": Activation.SWIGLU, "gelu": Activation.GEGLU}
_GATED |= dict.fromkeys(("gelu_pytorch_tanh", "gelu_new", "gelu_fast"), Activation.GEGLU_TANH)
_UNGATED = {"relu": Activation.RELU, "gelu": Activation.GELU}
_UNGATED |= dict.fromkeys(("gelu_pytorch_tanh", "gelu_new", "gelu_fast"), Activation.GELU_TANH)


class Config(Fields):
    """A config as transformers has completed it, while one layer's traits are read."""

    def __init__(self, values: Mapping[str, Any], max_total_tokens: int | None) -> None:
        super().__init__(values)
        self.max_total_tokens = max_total_tokens
        self.layer = 0

    @property
    def layer_type(self) -> str:
        return self.by_layer("layer_types", str)

    def by_layer(self, key: str, kind: type) -> Any:
        if len(values := self.items(key, kind)) <= self.layer:
            raise self.invalid(key, "a list with a value for each layer")
        return values[self.layer]


Rule = Callable[[Config], Any]


def flag(key: str) -> Rule:
    return lambda config: config.flag(key)


def integer(key: str) -> Rule:
    return lambda config: config.integer(key)


def number(key: str) -> Rule:
    return lambda config: config.number(key)


def optional(key: str) -> Callable[[Fields], float | None]:
    return lambda config: config.number(key) if config.has(key) else None


def inverse_root(key: str) -> Rule:
    return lambda config: 1 / math.sqrt(config.number(key))


def activation(key: str, gated: bool = True) -> Rule:
    known = _GATED if gated else _UNGATED

    def read(config: Config) -> Activation:
        if config.text(key) not in known:
            raise config.invalid(key, " or ".join(known))
        return known[config.text(key)]

    return read


def head_dim(config: Config) -> int:
    return config.integer("head_dim", config.integer("hidden_size") // config.integer("num_attention_heads"))


def window_everywhere(config: Config) -> int | None:
    return config.integer("sliding_window") if config.has("sliding_window") else None


def window_by_type(config: Config) -> int | None:
    if config.layer_type not in (FULL, SLIDING):
        raise config.invalid("layer_types", f"{FULL} or {SLIDING} for each layer")
    return window_everywhere(config) if config.layer_type == SLIDING else None


def rope(config: Config, partial: bool = False, dim: int | None = None) -> Rope:
    """The layer's, for heads of `dim` if they are not the model's usual ones."""
    parameters, dim = config.child("rope_scaling"), dim or head_dim(config)
    if parameters.has(FULL):
        parameters = parameters.child(config.layer_type)
    found, _ = read_rope(parameters, config.integer("max_position_embeddings"), config.max_total_tokens)
    share = parameters.number("partial_rotary_factor", 1.0)
    if share != 1 and found.kind != "proportional":
        dim = int(dim * share)
        if not partial or share > 1 or dim % 2 or not dim:
            raise parameters.invalid(
                "partial_rotary_factor", "a share that is whole pairs of a head" if partial else "1"
            )
    found.check(dim, parameters)
    return found if dim == head_dim(config) else replace(found, dim=dim)


def partial_rope(config: Config) -> Rope:
    return rope(config, partial=True)


def rope_positions(config: Config) -> int:
    """Where layers differ in their rope, the shortest limit holds."""
    parameters, positions = config.child("rope_scaling"), config.integer("max_position_embeddings")
    kinds = map(parameters.child, config.items("layer_types", str)) if parameters.has(FULL) else [parameters]
    return min(read_rope(each, positions, config.max_total_tokens)[1] for each in kinds)
