"""Rope, the KV cache and attention."""

import math

import torch
from torch import Tensor

from lockstep.kernels.layouts import (
    BLOCK_TOKENS,
    KV_CODES,
    ONE_AXIS,
    PLAIN_SCORING,
    Axes,
    Batch,
    Heads,
    KvCache,
    Runs,
    Scoring,
)
from lockstep.kernels.ops import Ops
from lockstep.kernels.reference.shared import bounds_of, own_slots, rms_norm, slots_of, soft_cap


class AttentionOps(Ops):
    def rope_and_store(
        self,
        qkv: Tensor,
        rotary: Tensor | None,
        heads: Heads,
        batch: Batch,
        cache: KvCache,
        qk_norm: Tensor | None = None,
        eps: float = 0.0,
        interleaved: bool = False,
        store: bool = True,
        axes: Axes = ONE_AXIS,
    ) -> None:
        n = int(batch.num_tokens)
        sizes = [heads.query, heads.kv * store, heads.kv * store]
        q, k, v = qkv[:n].double().unflatten(1, (-1, heads.dim)).split(sizes, dim=1)
        if qk_norm is not None:
            q, k = rms_norm(q, eps) * qk_norm[0], rms_norm(k, eps) * qk_norm[1]
        if rotary is not None:
            q, k = (rotate(x, _angles(rotary, batch.positions[:n], axes), interleaved) for x in (q, k))
        equalizers = _equalizers(cache, heads)
        qkv[:n, : heads.query * heads.dim] = (q / equalizers[_kv_heads(heads), 0]).flatten(1)
        if not store:
            return

        blocks, offsets = own_slots(batch)
        kv = (torch.stack([k, v], dim=2) * equalizers).float()  # [tokens, kv heads, 2, dim]
        dtype = cache.data.dtype
        fits = (kv if dtype in KV_CODES else kv.to(dtype)).isfinite().flatten(2).all(2, keepdim=True)
        kv = torch.where(fits[..., None], kv, 0)
        marks = torch.where(fits, 1, torch.tensor([math.nan, 1]))
        if cache.scales is None:
            kv = kv * marks[..., None]
        else:
            kv, scales = to_codes(kv, dtype)
            cache.scales[blocks, :, :, offsets] = scales * marks
        _by_slot(cache)[blocks, :, :, offsets] = kv.to(dtype)

    def attention(
        self,
        q: Tensor,
        heads: Heads,
        batch: Batch,
        cache: KvCache,
        out: Tensor,
        window: int | None = None,
        scoring: Scoring = PLAIN_SCORING,
        ahead: Tensor | None = None,
    ) -> None:
        for sequence in range(int(batch.num_sequences)):
            rows = slice(*batch.query_starts[sequence : sequence + 2].tolist())
            positions = batch.positions[rows]
            if not len(positions):
                continue
            reach = window or int(positions[-1]) + 1
            context = torch.arange(max(0, int(positions[0]) - reach + 1), int(positions[-1]) + 1)
            keys, values = read_cache(cache, heads, *slots_of(batch, sequence, context))

            queries = q[rows].double().unflatten(1, (heads.query, heads.dim))
            scores = torch.einsum("thd,chd->htc", queries, keys) * (scoring.scale or heads.dim**-0.5)
            scores, age = soft_cap(scores, scoring.cap), positions[:, None] - context
            if scoring.slopes is not None:
                scores = scores - scoring.slopes[:, None, None] * age
            youngest = 0 if ahead is None else -ahead[rows, None]
            scores = scores.masked_fill((age < youngest) | (age >= reach), -math.inf)
            log_mass = scores.logsumexp(-1, keepdim=True)
            if scoring.sinks is not None:
                log_mass = log_mass.logaddexp(scoring.sinks[:, None, None])
            out[rows] = torch.einsum("htc,chd->thd", (scores - log_mass).exp(), values).flatten(1)

    def rope(
        self,
        x: Tensor,
        dim: int,
        rotary: Tensor,
        positions: Tensor | None,
        live: Tensor,
        interleaved: bool = False,
        axes: Axes = ONE_AXIS,
        parts: int = 1,
    ) -> None:
        n = int(live)
        angles = _angles(rotary, torch.zeros(n, dtype=torch.int32) if positions is None else positions[:n], axes)
        x[:n] = rotate(x[:n].double().unflatten(1, (-1, dim)), angles, interleaved, parts).flatten(1)

    def bidirectional_attention(
        self,
        qkv: Tensor,
        heads: Heads,
        runs: Runs,
        out: Tensor,
        scale: float | None = None,
        reach: int | None = None,
        bias: Tensor | None = None,
        integer: bool = False,
    ) -> None:
        kv_heads = _kv_heads(heads)
        for start, stop in bounds_of(runs):
            q, k, v = qkv[start:stop].double().unflatten(1, (-1, heads.dim)).split([heads.query, heads.kv, heads.kv], 1)
            scores = torch.einsum("thd,chd->htc", q, k[:, kv_heads]) * (scale or heads.dim**-0.5)
            ahead = torch.arange(len(q)) - torch.arange(len(q))[:, None]
            if bias is not None:
                scores = scores + bias[:, (bias.shape[1] // 2 + ahead).clamp(0, bias.shape[1] - 1)]
            if reach is not None:
                scores = scores.masked_fill(ahead.abs() > reach, -math.inf)
            out[start:stop] = torch.einsum("htc,chd->thd", scores.softmax(-1), v[:, kv_heads]).flatten(1)


def to_codes(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """What a cache of that type stores of each vector along the last dimension, and its scale."""
    scales = x.double().abs().amax(-1, keepdim=True) / KV_CODES[dtype]
    exact = codes = torch.where(scales > 0, x / scales, 0)
    if not dtype.is_floating_point:
        codes = exact.round()
        scales *= (exact * codes).sum(-1, keepdim=True) / codes.square().sum(-1, keepdim=True).clamp(min=1)
    return codes, scales[..., 0].float()


def read_cache(cache: KvCache, heads: Heads, blocks: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """The keys and the values, each [slots, query heads, dim]."""
    kv, kv_heads = _by_slot(cache)[blocks, :, :, offsets].double(), _kv_heads(heads)
    if cache.scales is not None:
        kv = kv * cache.scales[blocks, :, :, offsets, None]
    keys, values = kv[:, kv_heads].unbind(2)
    return keys, values / _equalizers(cache, heads)[kv_heads, 1]


def _angles(rotary: Tensor, positions: Tensor, axes: Axes) -> Tensor:
    """[tokens, 1, R]"""
    if axes.shifts is None or axes.of_pairs is None:
        return rotary[positions, None]
    rows = positions[:, None] + axes.shifts[: len(positions), axes.of_pairs.repeat(2)]
    return rotary.gather(0, rows.long())[:, None]


def rotate(x: Tensor, angles: Tensor, interleaved: bool, parts: int = 1) -> Tensor:
    dims, (cos, sin) = torch.arange(angles.shape[-1]), angles.tensor_split(2, dim=-1)
    lows, highs = dims.view(len(dims) // 2 if interleaved else parts, 2, -1).transpose(0, 1).flatten(1)
    low, high, x = x[..., lows], x[..., highs], x.clone()
    x[..., lows], x[..., highs] = low * cos - high * sin, high * cos + low * sin
    return x


def _kv_heads(heads: Heads) -> Tensor:
    return (torch.arange(heads.query) + heads.offset) // heads.group


def _equalizers(cache: KvCache, heads: Heads) -> Tensor:
    return torch.ones(heads.kv, 2, heads.dim) if cache.equalizers is None else cache.equalizers


def _by_slot(cache: KvCache) -> Tensor:
    return cache.data.unflatten(-1, (BLOCK_TOKENS, -1))
