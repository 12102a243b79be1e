"""Several residual streams (hyper-connections). A block reads a gated blend of them, and adds to each by a gate.

Every rank computes all of a connection: splitting its small matrices would cost two more gathers.
"""

from dataclasses import replace

import torch
from torch import Tensor

from lockstep.kernels.testing.catalogue import WIDE_INPUTS, accuracy
from lockstep.kernels.testing.streams import connected, squeezed
from lockstep.shard.model.blocks.residual import Residual
from lockstep.shard.model.builder import Builder
from lockstep.shard.model.parts import Normalization
from lockstep.shard.model.step import Step
from lockstep.shard.weights.sources import MatrixSource

ROW_STEP = 16  # a GPU reads rows in bulk only if they start at multiples of this


class Streams:
    """In float32, with the gates by which they will gain the output of the block that is running."""

    def __init__(self, b: Builder, count: int, rank: int) -> None:
        self.count, self.rank, self.width = count, rank, count * b.hidden_size
        low_width = rank + count + -(rank + count) % ROW_STEP
        self.tokens, self.low = b.scratch(self.width, dtype=torch.float32), b.scratch(low_width)
        self.picked = b.scratch(self.width, dtype=torch.float32, length="logit_rows")
        self.picked_low = b.scratch(low_width, length="logit_rows")
        b.needs.cases += [
            accuracy(connected, count, b.hidden_size),
            accuracy(squeezed, (1, 520), rank, rank + count, min(self.width, WIDE_INPUTS)),
        ]

    def __call__(self, step: Step) -> Tensor:
        return (self.tokens if step.picked is None else self.picked)(step)

    def bottleneck(self, step: Step) -> Tensor:
        """A connection's `rank` inner values, and then the gates."""
        return (self.low if step.picked is None else self.picked_low)(step)[:, : self.rank + self.count]

    def pick(self, step: Step) -> None:
        self.picked.pick(self.tokens.tensor, step)
        self.picked_low.pick(self.low.tensor, step)

    def norm(self, b: Builder, name: str, scale: float = 1.0) -> Normalization:
        source = b.norm_source(name, (self.width,))
        return b.declare(Normalization(replace(source, weight=replace(source.weight, scale=scale))))

    def add_and_norm(self, x: Tensor | None, norm: Normalization, out: Tensor, step: Step, first: bool) -> Tensor:
        if x is None:
            step.ops.norm(self(step), norm.value, out, step.live, self.width // self.count)
        else:
            gates = None if first else self.bottleneck(step)[:, self.rank :]
            step.ops.add_to_streams(x, gates, self(step), norm.value, out, step.live)
        return out


class Connection:
    """Adds the last block's output to the streams, and gives the next one's input."""

    def __init__(self, b: Builder, streams: Streams, residual: Residual, last: bool = False) -> None:
        """The `last` one feeds the head, so it has no gates for an output and runs only on picked rows."""
        self.streams, self.out = streams, residual.normed
        # All three uses of the normed streams divide by their number, so the norm's weight does it for them.
        self.norm = streams.norm(b, "hc_norm", 1 / streams.count)
        self.normed, gates = (b.scratch(streams.width, length="logit_rows" if last else "tokens") for _ in range(2))
        # Neither matrix has under 8 bits, since its error would reach every channel. A GPU's first is not quantized.
        format, inner = b.formats.head, b.rows("input_mix_weight_down", streams.rank)
        parts = (inner,) if last else (inner, b.rows("block_inject_weight", streams.count))
        down = MatrixSource(parts, streams.width, range(streams.width), format if format.codes else b.formats.plain)
        up = MatrixSource((b.rows("input_mix_weight_up", streams.width),), streams.rank, range(streams.rank), format)
        self.down, self.up = b.projection(down, streams.low), b.projection(up, gates)

    def __call__(self, x: Tensor | None, step: Step, first: bool = False) -> Tensor:
        ops, rank, down = step.ops, self.streams.rank, self.down
        normed = self.streams.add_and_norm(x, self.norm, self.normed(step), step, first)
        low = self.streams.bottleneck(step)[:, : down.source.height]
        ops.squeeze_streams(normed, down.value.weight, rank, low, step.live, down.addend(normed, step))
        ops.blend_streams(normed, self.up(low[:, :rank], step), self.out(step), step.live)
        return self.out(step)
