"""The indexer, and attention to the groups that it selects."""

import torch
from torch import Tensor

from lockstep.kernels.layouts import BLOCK_TOKENS, ONE_AXIS, Axes, Batch, Heads, Indexer, KvCache
from lockstep.kernels.ops import Ops
from lockstep.kernels.reference.attention import read_cache
from lockstep.kernels.reference.shared import own_slots, rms_norm, slots_of


class SparseOps(Ops):
    def rope_and_store_index(
        self,
        indexer: Indexer,
        q: Tensor,
        pooled: Tensor,
        qk_norm: Tensor,
        eps: float,
        rotary: Tensor,
        batch: Batch,
        keys: Tensor,
        first_shifts: Tensor,
        axes: Axes = ONE_AXIS,
    ) -> None:
        n, ratio, (blocks, offsets) = int(batch.num_tokens), indexer.ratio, own_slots(batch)
        q[:n] = (rms_norm(q[:n].double().unflatten(1, (-1, indexer.dim)), eps) * qk_norm[0]).flatten(1)
        self.rope(q, indexer.dim, rotary, batch.positions, batch.num_tokens, axes=axes)

        starts, ends, groups = offsets % ratio == 0, offsets % ratio == ratio - 1, offsets // ratio
        if axes.shifts is not None:
            first_shifts[blocks[starts], groups[starts]] = axes.shifts[:n][starts]
            axes = Axes(first_shifts[blocks[ends], groups[ends]], axes.of_pairs)
        if ends.any():
            key = rms_norm(pooled[:n][ends].double(), eps) * qk_norm[1]
            self.rope(key, indexer.dim, rotary, batch.positions[:n][ends] + 1 - ratio, ends.sum(), axes=axes)
            keys[blocks[ends], groups[ends]] = key.to(keys.dtype)

    def select_groups(
        self, indexer: Indexer, q: Tensor, batch: Batch, keys: Tensor, scores: Tensor, out: Tensor
    ) -> None:
        for token, position in enumerate(batch.positions[: int(batch.num_tokens)].tolist()):
            if position >= indexer.dense_positions:
                slots = _slots(batch, token, indexer.ratio)
                complete = keys.flatten(0, 1)[slots[: (position + 1) // indexer.ratio] // indexer.ratio]
                products = q[token].double().view(-1, indexer.dim) @ complete.double().T
                ranked = torch.where(products > 0, products, 0).sum(0).argsort(descending=True, stable=True)
                out[token] = slots[[*sorted(ranked[: indexer.top_k].tolist()), -1]]

    def sparse_attention(
        self, indexer: Indexer, q: Tensor, heads: Heads, batch: Batch, cache: KvCache, selection: Tensor, out: Tensor
    ) -> None:
        for token, position in enumerate(batch.positions[: int(batch.num_tokens)].tolist()):
            slots = _slots(batch, token)
            if position >= indexer.dense_positions:
                slots = (selection[token, :, None] + torch.arange(indexer.ratio)).flatten()
                slots = slots[: indexer.top_k * indexer.ratio + (position + 1) % indexer.ratio]
            keys, values = read_cache(cache, heads, slots // BLOCK_TOKENS, slots % BLOCK_TOKENS)
            scores = torch.einsum("hd,chd->hc", q[token].double().view(-1, heads.dim), keys) * heads.dim**-0.5
            out[token] = torch.einsum("hc,chd->hd", scores.softmax(-1), values).flatten()


def _slots(batch: Batch, token: int, step: int = 1) -> Tensor:
    """Of the positions of a token's sequence, up to its own."""
    blocks, offsets = slots_of(batch, batch.sequences[token], torch.arange(0, int(batch.positions[token]) + 1, step))
    return blocks * BLOCK_TOKENS + offsets
