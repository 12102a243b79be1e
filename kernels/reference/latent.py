"""Latent attention."""

import math

import torch
from torch import Tensor

from lockstep.kernels.latent import LatentCache, LatentHeads
from lockstep.kernels.layouts import BLOCK_TOKENS, KV_CODES, Batch, Weight
from lockstep.kernels.ops import Ops
from lockstep.kernels.reference.attention import rotate, to_codes
from lockstep.kernels.reference.shared import own_slots, rms_norm, slots_of


class LatentOps(Ops):
    def store_latent(
        self,
        q: Tensor,
        kv: Tensor,
        gains: Tensor,
        eps: float,
        rotary: Tensor,
        heads: LatentHeads,
        batch: Batch,
        cache: LatentCache,
        interleaved: bool = False,
    ) -> None:
        n, dtype = int(batch.num_tokens), cache.data.dtype
        angles, turned = rotary[batch.positions[:n]], _rope_part(q[:n], heads)
        equalizers = 1 if cache.equalizers is None else cache.equalizers
        turned.copy_(rotate(turned.double(), angles[:, None], interleaved) / equalizers)

        latent, rope = kv[:n].double().split([heads.latent, heads.rope], 1)
        rows = torch.cat([rms_norm(latent, eps) * gains, rotate(rope, angles, interleaved) * equalizers], 1).float()
        fits = (rows if dtype in KV_CODES else rows.to(dtype)).isfinite().all(1, keepdim=True)
        parts = list(torch.where(fits, rows, 0).split([heads.latent, heads.rope], 1))
        marks, (blocks, offsets) = torch.where(fits, 1, torch.tensor([1, math.nan])), own_slots(batch)
        for index, part in enumerate(parts):
            if cache.scales is None:
                parts[index] = part * marks[:, index, None]
            else:
                parts[index], scales = to_codes(part, dtype)
                cache.scales[blocks, index, offsets] = scales * marks[:, index]
        cache.data.unflatten(1, (BLOCK_TOKENS, -1))[blocks, offsets] = torch.cat(parts, 1).to(dtype)

    def head_matmul(self, x: Tensor, weight: Weight, out: Tensor, live: Tensor) -> None:
        n = int(live)
        inputs = x[:n].double().unflatten(1, (len(weight.data), -1))[..., : weight.in_features]
        out[:n] = torch.einsum("thi,hoi->tho", inputs, weight.data).flatten(1)

    def latent_attention(
        self,
        absorbed: Tensor,
        q: Tensor,
        heads: LatentHeads,
        batch: Batch,
        cache: LatentCache,
        out: Tensor,
        scale: float,
    ) -> None:
        for sequence in range(int(batch.num_sequences)):
            rows = slice(*batch.query_starts[sequence : sequence + 2].tolist())
            positions = batch.positions[rows]
            if not len(positions):
                continue
            context = torch.arange(int(positions[-1]) + 1)
            blocks, offsets = slots_of(batch, sequence, context)
            keys = cache.data.unflatten(1, (BLOCK_TOKENS, -1))[blocks, offsets].double()
            if cache.scales is not None:
                keys = keys * cache.scales[blocks, :, offsets][:, (torch.arange(heads.row) >= heads.latent).long()]

            queries = torch.cat([absorbed[rows].unflatten(1, (heads.query, -1)), _rope_part(q[rows], heads)], 2)
            scores = (queries.double() @ keys.T * scale).masked_fill(positions[:, None, None] < context, -math.inf)
            out[rows] = (scores.softmax(-1) @ keys[:, : heads.latent]).flatten(1)


def _rope_part(q: Tensor, heads: LatentHeads) -> Tensor:
    return q.unflatten(1, (heads.query, heads.dim))[..., heads.plain :]
