"""A config as transformers has completed it, and the readings that many families share."""

import json
from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, Self, cast

from lockstep.kernels.layouts import Activation
from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.source.fields import Fields
from lockstep.proto.source.images.processor import ImageProcessor
from lockstep.shard.model.rope import Rope, read_rope
from lockstep.shard.model.spec import ModelSpec
from lockstep.shard.weights.formats import Formats

FULL, SLIDING = "full_attention", "sliding_attention"
_GATED = {"silu": Activation.SWIGLU, "swish": Activation.SWIGLU, "gelu": Activation.GEGLU}
_GATED |= dict.fromkeys(("gelu_pytorch_tanh", "gelu_new", "gelu_fast"), Activation.GEGLU_TANH)
_UNGATED = {"relu": Activation.RELU, "gelu": Activation.GELU, "quick_gelu": Activation.QUICK_GELU}
_UNGATED |= dict.fromkeys(("gelu_pytorch_tanh", "gelu_new", "gelu_fast"), Activation.GELU_TANH)
_UNGATED |= {"relu2": Activation.RELU_SQUARED}


class Config(Fields):
    def __init__(
        self,
        values: Mapping[str, Any],
        formats: Formats,
        max_total_tokens: int | None,
        num_labels: int = 0,
        prefix: str = "",
    ) -> None:
        super().__init__(values, prefix)
        self.family = self.text("model_type", "").removesuffix("_text")
        self.formats, self.max_total_tokens, self.layer = formats, max_total_tokens, 0
        self.num_labels = num_labels  # that the checkpoint's own head scores

    def at(self, layer: int) -> Self:
        """The config as that layer sees it."""
        view = copy(self)
        view.layer = layer
        return view

    def require(self, key: str, *served: object) -> None:
        """Refuses any other value of a dotted key."""
        *parents, last = key.split(".")
        fields = reduce(Fields.child, parents, cast(Fields, self))
        if fields.has(last) and fields.values[last] not in served:
            raise unsupported(
                f"{key} is {json.dumps(fields.values[last])[:80]} in the model's config",
                f"a {self.family} model in which it is {json.dumps(served[0])}",
            )

    @property
    def layer_type(self) -> str:
        return str(self.by_layer("layer_types", str))

    def by_layer(self, key: str, kind: type) -> Any:
        if len(values := self.items(key, kind)) <= self.layer:
            raise self.invalid(key, "a list with a value for each layer")
        return values[self.layer]

    def is_recurrent(self, layer_type: str) -> bool:
        """Whether the layer has this type. Some other must attend."""
        if set(self.items("layer_types", str)[: self.integer("num_hidden_layers")]) == {layer_type}:
            raise self.invalid("layer_types", f"a list with at least one {FULL}")
        return self.layer_type == layer_type

    def activation(self, key: str = "hidden_act", gated: bool = True) -> Activation:
        known = _GATED if gated else _UNGATED
        if self.text(key) not in known:
            raise self.invalid(key, " or ".join(known))
        return known[self.text(key)]

    def window(self) -> int | None:
        return self.integer("sliding_window") if self.has("sliding_window") else None

    def window_by_type(self) -> int | None:
        if self.layer_type not in (FULL, SLIDING):
            raise self.invalid("layer_types", f"{FULL} or {SLIDING} for each layer")
        return self.window() if self.layer_type == SLIDING else None

    def rope(self, head_dim: int, partial: bool = False) -> Rope:
        """The layer's."""
        parameters, dim = self._rope_parameters(), head_dim
        found, _ = self.rope_and_positions()
        share = parameters.number("partial_rotary_factor", 1.0)
        if share != 1 and found.kind != "proportional":
            dim = int(dim * share)
            if not partial or share > 1 or dim % 2 or not dim:
                raise parameters.invalid(
                    "partial_rotary_factor", "a share that is whole pairs of a head" if partial else "1"
                )
        found.check(dim, parameters)
        return found if dim == head_dim else replace(found, dim=dim)

    def rope_and_positions(self) -> tuple[Rope, int]:
        return read_rope(self._rope_parameters(), self.integer("max_position_embeddings"), self.max_total_tokens)

    def _rope_parameters(self) -> Fields:
        """A layer that does not attend has none of its own."""
        parameters = self.child("rope_scaling")
        return parameters.child(SLIDING if self.layer_type == SLIDING else FULL) if parameters.has(FULL) else parameters


@dataclass(frozen=True)
class Vision:
    """What a tower is read from."""

    config: Config  # the `vision_config`
    whole: Fields  # the config that holds it
    processor: ImageProcessor
    text: ModelSpec

    @property
    def output_size(self) -> int:
        return self.text.hidden_size


def optional(config: Fields, key: str) -> float | None:
    return config.number(key) if config.has(key) else None


def unsupported(found: str, choice: str) -> StartupError:
    return StartupError(f"{found}, which is not supported yet; choose {choice}")
