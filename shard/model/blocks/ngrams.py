"""Qwen4's n-gram layer: hashed embeddings of the tokens that lead up to each one, gated into the residual streams.

A model has one or two, so every rank computes all of it.
"""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from lockstep.kernels.layouts import BLOCK_TOKENS
from lockstep.kernels.testing.catalogue import accuracy
from lockstep.kernels.testing.ngrams import embedded
from lockstep.kernels.testing.recurrent import plain_convolution
from lockstep.shard.model.blocks.streams import Streams
from lockstep.shard.model.builder import Builder
from lockstep.shard.model.parts import Cache
from lockstep.shard.model.step import Step
from lockstep.shard.weights.sources import NgramSource


@dataclass(frozen=True, kw_only=True)
class NgramSpec:
    longest: int  # n-gram, and the convolution's dilation
    heads: int  # over all lengths
    width: int  # of all heads
    taps: int
    boundary: int  # the token that no n-gram reaches across
    head_rows: int = field(compare=False)  # roughly: the checkpoint has each head's own number


class Ngrams:
    def __init__(self, spec: NgramSpec, b: Builder, streams: Streams) -> None:
        self.spec, self.streams, wide = spec, streams, streams.width
        self.token_ids = b.cache(Cache("blocks", (((BLOCK_TOKENS,), torch.int32),)))
        self.recent, self.embedded = b.scratch(spec.longest, dtype=torch.int32), b.scratch(spec.width)
        sizes = spec.longest, spec.heads, spec.width // spec.heads, spec.head_rows
        self.table = b.parameter(NgramSource(b.prefix + "ple_embedding", *sizes))
        self.keys = b.linear("key_proj", spec.width, b.scratch(wide))
        self.value = b.linear("value_proj", spec.width, b.scratch(b.hidden_size))
        self.query_norm, self.key_norm, self.input_norm = (
            streams.norm(b, f"norm_{name}") for name in ("query", "key", "conv")
        )
        self.queries, self.offered = b.scratch(wide), b.scratch(wide)
        self.taps = b.parameter(replace(b.vector("conv1d.weight", (wide, 1, spec.taps)), transposed=True))
        self.history = b.cache(Cache("states", ((((spec.taps - 1) * spec.longest, wide), torch.float32),)))
        b.needs.cases += [
            accuracy(embedded, torch.bfloat16, spec.longest, spec.width // spec.heads),
            accuracy(plain_convolution, wide, spec.taps, spec.longest),
        ]

    def __call__(self, x: Tensor, step: Step, first: bool) -> None:
        """Adds `x`, the last block's output, to the streams, and then its own."""
        ops, spec, slots, hidden = step.ops, self.spec, step.extras.state_slots, x.shape[1]
        assert slots
        queries = self.streams.add_and_norm(x, self.query_norm, self.queries(step), step, first)
        ops.recent_tokens(step.batch, self.token_ids.tensors[0], spec.boundary, self.recent(step))
        ops.embed_ngrams(self.recent(step), self.table.value.table, embeddings := self.embedded(step), step.live)
        keys = self.key_norm(self.keys(embeddings, step), step, hidden)
        ops.offer_to_streams(queries, keys, self.value(embeddings, step), offered := self.offered(step), step.live)
        ops.add(self.streams(step), offered, step.live)
        normed, convolved = self.input_norm(offered, step, hidden), queries
        ops.convolve(
            normed, self.taps.value, step.batch, slots, self.history.tensors[0], convolved, dilation=spec.longest
        )
        ops.add(self.streams(step), convolved, step.live)
