"""The ops that embed n-grams."""

import torch
from torch import Tensor

from lockstep.kernels.layouts import Batch
from lockstep.kernels.ops import Ops
from lockstep.kernels.ops.ngrams import NgramTable
from lockstep.kernels.reference.shared import own_slots, slots_of


class NgramOps(Ops):
    def recent_tokens(self, batch: Batch, cache: Tensor, boundary: int, out: Tensor) -> None:
        n = int(batch.num_tokens)
        cache[own_slots(batch)] = out[:n, 0] = batch.token_ids[:n]
        ended = torch.zeros(n, dtype=torch.bool)
        for back in range(1, out.shape[1]):
            positions = batch.positions[:n] - back
            earlier = cache[slots_of(batch, batch.sequences[:n], positions.clamp(min=0))]
            ended |= (positions < 0) | (earlier == boundary)
            out[:n, back] = earlier.masked_fill(ended, boundary)

    def embed_ngrams(self, tokens: Tensor, table: NgramTable, out: Tensor, live: Tensor) -> None:
        n, heads, dtype = int(live), len(table.heads), table.data.dtype
        terms = tokens[:n] * table.multipliers
        for back in range(1, terms.shape[1]):
            terms[:, back] ^= terms[:, back - 1]
        sizes, firsts = table.heads.T
        rows = terms[:, 1:].repeat_interleave(heads // (terms.shape[1] - 1), dim=1) % sizes + firsts
        starts, places = table.parts.T.contiguous()
        part, row_bytes = torch.searchsorted(starts, rows, right=True) - 1, out.shape[1] // heads * dtype.itemsize
        at = (places[part] + (rows - starts[part]) * row_bytes)[..., None] + torch.arange(row_bytes)
        out[:n] = table.data.view(torch.uint8)[at].view(dtype).float().flatten(1) * table.scale
