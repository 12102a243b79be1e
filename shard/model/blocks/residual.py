"""The residual stream, and what a layer asks of the blocks that it adds to it."""

from typing import Protocol

import torch
from torch import Tensor

from lockstep.shard.model.arena import Buffer
from lockstep.shard.model.builder import Builder
from lockstep.shard.model.parts import Normalization, Projection
from lockstep.shard.model.step import Step


class Residual:
    """In float32. A block reads `normed` and writes `update`, which is added in the same op as the next norm."""

    def __init__(self, b: Builder) -> None:
        self.columns = b.partition.columns(b.hidden_size)
        self.normed, self.update = b.scratch(b.hidden_size), b.scratch(self.columns)
        self.tokens = b.scratch(b.hidden_size, dtype=torch.float32)
        self.picked = b.scratch(b.hidden_size, dtype=torch.float32, length="logit_rows")

    def __call__(self, step: Step) -> Tensor:
        return (self.tokens if step.picked is None else self.picked)(step)

    def pick(self, step: Step) -> None:
        self.picked.pick(self.tokens.tensor, step)

    def add_and_norm(self, x: Tensor, norm: Normalization, step: Step, first: bool = False) -> Tensor:
        step.ops.add_norm(x, self(step), norm.value, self.normed(step), step.live, first)
        return self.normed(step)

    def add_and_renew(self, x: Tensor, norm: Normalization, step: Step, first: bool = False) -> Tensor:
        """The normed sum becomes the residual, which blocks read directly if their activations are float32."""
        out = self(step) if self.normed.dtype == torch.float32 else self.normed(step)
        step.ops.add_norm(x, self(step), norm.value, out, step.live, first, post=True)
        return out

    def norm(self, norm: Normalization, step: Step) -> Tensor:
        step.ops.norm(self(step), norm.value, self.normed(step), step.live)
        return self.normed(step)


class Block(Protocol):
    def __call__(self, x: Tensor, step: Step) -> Tensor: ...


class Mixer(Block, Protocol):
    """A block that lets a token see earlier ones. It stops before its `output`, which works on each row alone."""

    mixed: Buffer  # what a call returns
    output: Projection


class MixerSpec(Protocol):
    def build(self, b: Builder, residual: Residual) -> Mixer: ...


class FeedForwardSpec(Protocol):
    def build(self, b: Builder, residual: Residual) -> Block: ...
