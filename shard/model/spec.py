"""What a model is: the specs of its input, its layers and its head. Each spec builds its own block."""

import hashlib
import json
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any, Literal, Protocol

import torch
from torch import Tensor

from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.source.task import Task
from lockstep.shard.model.arena import Buffer
from lockstep.shard.model.blocks.residual import Residual
from lockstep.shard.model.builder import Builder, NormSpec
from lockstep.shard.model.decoder import Decoder, LayerSpec
from lockstep.shard.model.step import Step
from lockstep.shard.model.vision.tower import TowerSpec
from lockstep.shard.weights.formats import Formats


class Input(Protocol):
    def __call__(self, step: Step) -> Tensor: ...


class InputSpec(Protocol):
    def build(self, model: "ModelSpec", b: Builder, residual: Residual) -> Input: ...


class Head(Protocol):
    out: Buffer  # what a call returns
    reads_every_token: bool  # and not only the picked ones

    def __call__(self, x: Tensor, step: Step) -> Tensor: ...


class HeadSpec(Protocol):
    def build(self, model: "ModelSpec", b: Builder) -> Head: ...


@dataclass(frozen=True)
class ModelNames:
    embedding: str = "model.embed_tokens"
    layers: str = "model.layers"
    norm: str = "model.norm"
    head: tuple[str, ...] = ("lm_head",)
    transposed: bool = False  # the layers' matrices are [in, out]


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    family: str
    vocab_size: int
    hidden_size: int
    norm: NormSpec  # the kind of all of its norms
    input: InputSpec
    layers: tuple[LayerSpec, ...]
    head: HeadSpec
    decoder: type[Decoder] = field(default=Decoder, compare=False)
    tied: bool
    max_positions: int
    positions: Literal["relative", "dynamic rope", "learned"]  # only the first kind can go past the limit
    formats: Formats
    names: ModelNames = field(compare=False)
    task: Task = field(default_factory=Task, compare=False)  # the fingerprint names it on its own
    mtp_layer: LayerSpec | None = field(default=None, compare=False)  # that the checkpoint has beside the model
    tower: TowerSpec | None = field(default=None, compare=False)  # the fingerprint names it on its own
    extends_target: bool = False  # a drafter in its target's checkpoint, which shares the weights and caches it can
    rounds_target: bool = field(default=False, compare=False)  # a drafter that is its target's 4-bit copy

    @property
    def dtype(self) -> torch.dtype:
        return self.formats.dtype

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def digest(self) -> str:
        """Names all in the config that decides the bits. Key spellings and the position limit do not."""
        return _digest(replace(self, max_positions=0))

    @property
    def tower_digest(self) -> str:
        """Likewise for images, with all that turns them into patches. Empty without a tower."""
        return _digest((self.tower, self.tower.processor.settings)) if self.tower else ""

    @property
    def usual_length(self) -> int:
        """The longest sequence, unless a flag says otherwise."""
        return min(self.task.max_tokens or self.max_positions, self.max_positions)

    def check_length(self, max_total_tokens: int, flag: str = "--max-total-tokens") -> None:
        if max_total_tokens <= self.max_positions:
            return
        if self.positions == "dynamic rope":
            raise StartupError(
                f"{flag} is {max_total_tokens}, but dynamic rope scaling is served only up to the model's "
                f"original {self.max_positions} positions, since beyond them an answer would depend on the batch; "
                "lower it, or use linear or yarn scaling"
            )
        stretch = f", or pass --config-override max_position_embeddings={max_total_tokens}"
        raise StartupError(
            f"{flag} is {max_total_tokens}, but the model has {self.max_positions} positions; "
            f"lower it{stretch if self.positions == 'relative' else ''}"
        )


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(_described(value), sort_keys=True, default=str).encode()).hexdigest()[:16]


def _described(value: Any) -> Any:
    if is_dataclass(value):
        own = {field.name: _described(getattr(value, field.name)) for field in fields(value) if field.compare}
        return {type(value).__name__: own}
    return list(map(_described, value)) if isinstance(value, tuple) else value
