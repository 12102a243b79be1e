"""Scratch memory. Blocks declare buffers, and the arena lays those that are never live together over one another."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from lockstep.kernels.layouts import Extent
from lockstep.kernels.ops import Ops
from lockstep.shard.model.partition import Split, columns_of
from lockstep.shard.model.step import Step

ALIGNMENT = 128  # bytes: a GPU's cache line
Length = Literal["tokens", "logit_rows", "positions"] | int  # a size of the `Extent`, or a fixed one


@dataclass(eq=False)
class Buffer:
    length: Length
    row: tuple[int, ...]
    dtype: torch.dtype
    split: Split | None = None  # of its last dimension, if each rank computes a part and gathers the rest
    fill: Callable[[Tensor], object] | None = None  # of a table, which is written once
    tensor: Tensor = field(init=False)

    def __call__(self, step: Step) -> Tensor:
        return self.tensor[: step.rows]

    def own(self, step: Step) -> Tensor:
        """The columns that this rank computes."""
        return columns_of(self(step), self.split.own) if self.split else self(step)

    def gather(self, step: Step) -> Tensor:
        if step.gather and self.split:
            step.gather(self(step), self.split, step.live)
        return self(step)

    def pick(self, x: Tensor, step: Step) -> Tensor:
        """The step's rows of `x`, which has one for each token. Picked rows are copied here."""
        if step.picked is None:
            return x[: step.rows]
        step.ops.take_rows(x, step.picked, self(step), step.live)
        return self(step)

    def shape(self, extent: Extent) -> tuple[int, ...]:
        return (getattr(extent, self.length) if isinstance(self.length, str) else self.length, *self.row)

    def num_bytes(self, extent: Extent) -> int:
        return math.prod(self.shape(extent)) * self.dtype.itemsize


@dataclass
class Arena:
    """A scope. Its buffers are live throughout, and its inner scopes run one at a time, so they share what follows."""

    buffers: list[Buffer] = field(default_factory=list)
    inner: list["Arena"] = field(default_factory=list)

    def layout(self, extent: Extent, start: int = 0) -> Iterator[tuple[Buffer, slice]]:
        for buffer in self.buffers:
            size = buffer.num_bytes(extent)
            yield buffer, slice(start, start + size)
            start += size + -size % ALIGNMENT
        for scope in self.inner:
            yield from scope.layout(extent, start)

    def num_bytes(self, extent: Extent) -> int:
        return max(place.stop for _, place in self.layout(extent))

    def allocate(self, extent: Extent, ops: Ops) -> None:
        memory = ops.empty((self.num_bytes(extent),), torch.uint8).zero_()
        for buffer, place in self.layout(extent):
            buffer.tensor = memory[place].view(buffer.dtype).view(buffer.shape(extent))
            if buffer.fill:
                buffer.fill(buffer.tensor)
