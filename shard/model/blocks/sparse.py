"""Sparse attention: an indexer selects the groups of earlier tokens that each token attends to.

Ranks split the attention heads as usual. All heads share one selection, which every rank computes whole.
"""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from lockstep.kernels.layouts import BLOCK_TOKENS, INDEX_AXES, Batch, Indexer, KvCache
from lockstep.kernels.testing.attention import AttentionShape
from lockstep.kernels.testing.catalogue import LONG_CONTEXT, accuracy
from lockstep.kernels.testing.sparse import index_keys, sparse_step
from lockstep.shard.model.blocks.attention import Attention, AttentionSpec, qk_gains
from lockstep.shard.model.blocks.residual import Residual
from lockstep.shard.model.builder import Builder
from lockstep.shard.model.parts import Cache
from lockstep.shard.model.step import Step

SCORES_PER_POSITION = 128  # room to select for `ratio` times as many tokens at once
TESTED_BUDGET = 160  # tokens, in a GPU's self-test. Its kernels are the same at any budget


@dataclass(frozen=True, kw_only=True)
class SparseAttentionSpec(AttentionSpec):
    """It needs rope, and takes no window, no other layer's cache and no options of scoring."""

    indexer: Indexer

    def build(self, b: Builder, residual: Residual) -> "SparseAttention":
        return SparseAttention(self, b.within(self.names.module), residual)


class SparseAttention(Attention):
    """A group's key is the mean of its tokens' keys, which a convolution takes. So only that mean is cached by block,
    and the keys of an open group are a recurrent state."""

    def __init__(self, spec: SparseAttentionSpec, b: Builder, residual: Residual) -> None:
        self.indexer = indexer = spec.indexer
        super().__init__(spec, b, residual)
        qk = b.scratch(b.partition.columns((indexer.num_heads + 1) * indexer.dim, "indexer columns"))
        rows = b.rows("indexer.index_qk_proj", qk.row[-1], qk.split.own if qk.split else None, sensitive=True)
        self.qk = b.projection(b.matrix([rows], b.hidden_size), qk)
        self.gains = b.parameter(qk_gains(b, ("indexer.q_layernorm", "indexer.k_layernorm"), indexer.dim))
        mean = partial(Tensor.fill_, value=1 / indexer.ratio)
        self.taps = b.table(("mean", indexer.ratio), indexer.ratio, indexer.dim, mean)
        self.pooled = b.scratch(indexer.dim)
        self.scores = b.scratch(SCORES_PER_POSITION, dtype=torch.float32, length="positions")
        self.selection = b.scratch(indexer.top_k + 1, dtype=torch.int32)

        groups = BLOCK_TOKENS // indexer.ratio
        entry = ((groups, indexer.dim), b.activation_dtype), ((groups, INDEX_AXES), torch.int32)
        self.groups = b.cache(Cache("blocks", entry))
        self.open_group = b.cache(Cache("states", (((indexer.ratio - 1, indexer.dim), torch.float32),)))

    def declare_cases(self, b: Builder, shape: AttentionShape) -> None:
        tested = replace(self.indexer, top_k=TESTED_BUDGET // self.indexer.ratio)
        b.needs.cases += [accuracy(index_keys, shape, tested), accuracy(sparse_step, shape, tested, LONG_CONTEXT)]

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        self._select(x, step)
        return super().__call__(x, step)

    def kv_cache(self) -> KvCache:
        return replace(super().kv_cache(), key_run=self.indexer.ratio)

    def attend(self, q: Tensor, batch: Batch, step: Step) -> None:
        selection, out = self.selection(step), self.mixed.own(step)
        step.ops.sparse_attention(self.indexer, q, self.heads, batch, self.kv_cache(), selection, out)

    def _select(self, x: Tensor, step: Step) -> None:
        ops, indexer, batch, slots = step.ops, self.indexer, step.batch, step.extras.state_slots
        assert slots
        q, k = self.qk(x, step).tensor_split([indexer.num_heads * indexer.dim], dim=1)
        pooled, (keys, first_shifts), (history,) = self.pooled(step), self.groups.tensors, self.open_group.tensors
        ops.convolve(k, self.taps.tensor, batch, slots, history, pooled, silu=False)
        ops.rope_and_store_index(
            indexer,
            q,
            pooled,
            self.gains.value,
            self.eps,
            self.rotary.tensor,
            batch,
            keys,
            first_shifts,
            self.axes(step),
        )
        room = self.scores.tensor
        rows, groups = SCORES_PER_POSITION * indexer.ratio, len(room) // indexer.ratio
        ops.select_groups(
            indexer, q, batch, keys, room.view(-1)[: rows * groups].view(rows, groups), self.selection(step)
        )
