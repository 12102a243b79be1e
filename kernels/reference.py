"""Every op in plain PyTorch, written to be read: what the tests and the GPU self-test compare a backend with.

Sums are taken in float64, so that the reference's own rounding is negligible beside a backend's. It never serves.
"""

import math
from collections.abc import Callable
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import gelu

from lockstep.kernels.layouts import (
    BLOCK_TOKENS,
    FP4_VALUES,
    KV_CODES,
    LEAST_LENGTH,
    ONE_AXIS,
    PLAIN_SCORING,
    SWIGLU_ALPHA,
    SWIGLU_LIMIT,
    Activation,
    Axes,
    Batch,
    Choices,
    DeltaHeads,
    Extent,
    Heads,
    KvCache,
    LogitRows,
    Matrix,
    Norm,
    NormKind,
    Pooling,
    Runs,
    Scoring,
    StateSlots,
    Weight,
)
from lockstep.kernels.ops import Ops
from lockstep.kernels.sampling import LOGIT_LIMIT, MIX32, MIX64, RECORD, WATERMARK_SEED


class ReferenceOps(Ops):
    """`kernels/ops.py` documents each op. On `meta`, wrap it in `CheckedOps`."""

    activation_dtype = torch.float32
    skips_padding = True

    def __init__(self, device: torch.device | str = "cpu") -> None:
        self.device = torch.device(device)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def reserve(self, extent: Extent) -> None:
        """The reference keeps no scratch memory."""

    def pack(self, matrix: Matrix, activation: Activation = Activation.NONE, into: Weight | None = None) -> Weight:
        values = dequantize(matrix)
        data = into.data.copy_(values) if into else values.to(self.device)
        return Weight.holding(matrix, activation, data)

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        return step

    def load_tokens(self, batch: Batch, last_sampled: Tensor, slot_tokens: Tensor) -> None:
        ids = batch.token_ids[: int(batch.num_tokens)]
        pending = ids < 0
        ids[pending] = last_sampled[-1 - ids[pending]]
        slot_tokens[_own_slots(batch)] = ids

    def embed(self, token_ids: Tensor, table: Weight, out: Tensor, live: Tensor) -> None:
        n = int(live)
        out[:n] = table.data[token_ids[:n]]

    def add_norm(
        self,
        x: Tensor,
        residual: Tensor,
        norm: Norm,
        out: Tensor,
        live: Tensor,
        first: bool = False,
        post: bool = False,
    ) -> None:
        n = int(live)
        residual[:n] = x[:n] if first else residual[:n] + x[:n]
        self.norm(residual, norm, out, live)
        if post:
            residual[:n] = out[:n]

    def norm(self, x: Tensor, norm: Norm, out: Tensor, live: Tensor, group: int | None = None) -> None:
        n = int(live)
        groups = x[:n].double().unflatten(1, (-1, group or x.shape[1]))
        if norm.kind == NormKind.LAYER:
            groups = groups - groups.mean(-1, keepdim=True)
        rows = (_rms_norm(groups, norm.eps) if norm.kind else groups).flatten(1)
        out[:n] = rows * (1 if norm.weight is None else norm.weight) + (0 if norm.bias is None else norm.bias)

    def add(self, x: Tensor, y: Tensor, live: Tensor, scale: float = 1.0) -> None:
        n = int(live)
        x[:n] = x[:n].double() * scale + y[:n]

    def multiply(self, x: Tensor, y: Tensor, live: Tensor, sigmoid: bool = False) -> None:
        n = int(live)
        x[:n] *= y[:n].sigmoid() if sigmoid else y[:n]

    def rescale(self, x: Tensor, scale: float, live: Tensor, cap: float | None = None, hard: bool = False) -> None:
        n = int(live)
        scaled = x[:n].double() * scale
        x[:n] = scaled.clamp(-cap, cap) if cap and hard else _soft_cap(scaled, cap)

    def clamp(self, x: Tensor, bounds: Tensor, out: Tensor, live: Tensor) -> None:
        n = int(live)
        out[:n] = x[:n].clamp(bounds[0], bounds[1])

    def activate(self, x: Tensor, activation: Activation, live: Tensor, up: Tensor | None = None) -> None:
        n = int(live)
        x[:n] = _activate((x if up is None else torch.cat([x, up], 1))[:n].double(), activation)

    def normalize(self, x: Tensor, live: Tensor) -> None:
        n = int(live)
        x[:n] = torch.nn.functional.normalize(x[:n].double(), eps=LEAST_LENGTH)

    def matmul(
        self,
        x: Tensor,
        weight: Weight,
        out: Tensor,
        live: Tensor,
        bias: Tensor | None = None,
        addend: Tensor | None = None,
    ) -> None:
        n = int(live)
        product = x[:n].double() @ weight.data.T + (0 if bias is None else bias)
        out[:n] = _activate(product if addend is None else product + addend[:n], weight.activation)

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
            q, k = _rms_norm(q, eps) * qk_norm[0], _rms_norm(k, eps) * qk_norm[1]
        if rotary is not None:
            q, k = (_rotate(x, _angles(rotary, batch.positions[:n], axes), interleaved) for x in (q, k))
        equalizers = _equalizers(cache, heads)
        qkv[:n, : heads.query * heads.dim] = (q / equalizers[_kv_heads(heads), 0]).flatten(1)
        if not store:
            return

        blocks, offsets = _own_slots(batch)
        kv = (torch.stack([k, v], dim=2) * equalizers).float()  # [tokens, kv heads, 2, dim]
        dtype = cache.data.dtype
        fits = (kv if dtype in KV_CODES else kv.to(dtype)).isfinite().flatten(2).all(2, keepdim=True)
        kv = torch.where(fits[..., None], kv, 0)
        marks = torch.where(fits, 1, torch.tensor([math.nan, 1]))
        if cache.scales is None:
            kv = kv * marks[..., None]
        else:
            scales = kv.double().abs().amax(-1, keepdim=True) / KV_CODES[dtype]
            exact = kv = torch.where(scales > 0, kv / scales, 0)
            if not dtype.is_floating_point:
                kv = exact.round()
                scales *= (exact * kv).sum(-1, keepdim=True) / kv.square().sum(-1, keepdim=True).clamp(min=1)
            cache.scales[blocks, :, :, offsets] = scales[..., 0].float() * marks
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
        kv_heads = _kv_heads(heads)
        for sequence in range(int(batch.num_sequences)):
            rows = slice(*batch.query_starts[sequence : sequence + 2].tolist())
            positions = batch.positions[rows]
            if not len(positions):
                continue
            reach = window or int(positions[-1]) + 1
            context = torch.arange(max(0, int(positions[0]) - reach + 1), int(positions[-1]) + 1)
            blocks, offsets = _slots(batch, sequence, context)
            kv = _by_slot(cache)[blocks, :, :, offsets].double()
            if cache.scales is not None:
                kv = kv * cache.scales[blocks, :, :, offsets, None]
            keys, values = kv[:, kv_heads].unbind(2)  # [context, query heads, dim]
            values = values / _equalizers(cache, heads)[kv_heads, 1]

            queries = q[rows].double().unflatten(1, (heads.query, heads.dim))
            scores = torch.einsum("thd,chd->htc", queries, keys) * (scoring.scale or heads.dim**-0.5)
            scores, age = _soft_cap(scores, scoring.cap), positions[:, None] - context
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
        x[:n] = _rotate(x[:n].double().unflatten(1, (-1, dim)), angles, interleaved, parts).flatten(1)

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
        for start, stop in _bounds(runs):
            q, k, v = qkv[start:stop].double().unflatten(1, (-1, heads.dim)).split([heads.query, heads.kv, heads.kv], 1)
            scores = torch.einsum("thd,chd->htc", q, k[:, kv_heads]) * (scale or heads.dim**-0.5)
            ahead = torch.arange(len(q)) - torch.arange(len(q))[:, None]
            if bias is not None:
                scores = scores + bias[:, (bias.shape[1] // 2 + ahead).clamp(0, bias.shape[1] - 1)]
            if reach is not None:
                scores = scores.masked_fill(ahead.abs() > reach, -math.inf)
            out[start:stop] = torch.einsum("htc,chd->thd", scores.softmax(-1), v[:, kv_heads]).flatten(1)

    def pool(self, x: Tensor, runs: Runs, pooling: Pooling, out: Tensor, skips: Tensor | None = None) -> None:
        for run, (start, stop) in enumerate(_bounds(runs)):
            skipped = 0 if skips is None else int(skips[run])
            rows = x[start + skipped : stop].double()
            out[run] = _pooled(rows, pooling, skipped) if len(rows) else 0

    def convolve(
        self,
        x: Tensor,
        weight: Tensor,
        batch: Batch,
        slots: StateSlots,
        history: Tensor,
        out: Tensor,
        silu: bool = True,
    ) -> None:
        def advance(earlier: Tensor, token: int) -> Tensor:
            inputs = torch.cat([earlier, x[token, None]])
            total = (inputs.double() * weight).sum(0)
            out[token] = torch.nn.functional.silu(total) if silu else total
            return inputs[1:]

        _recur(advance, batch, slots, history)

    def delta_rule(
        self,
        qkv: Tensor,
        gates: Tensor,
        rates: Tensor,
        heads: DeltaHeads,
        batch: Batch,
        slots: StateSlots,
        states: Tensor,
        out: Tensor,
    ) -> None:
        key_heads, split = (torch.arange(heads.value) + heads.offset) // heads.group, 2 * heads.key * heads.key_dim

        def advance(state: Tensor, token: int) -> Tensor:
            qk = qkv[token, :split].double().view(2, heads.key, 1, heads.key_dim)[:, key_heads]
            q, k = qk * (qk.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
            v, (b, a) = qkv[token, split:].view(heads.value, 1, -1), gates[token].double().view(2, -1)
            state = state * (-rates[0].exp() * torch.nn.functional.softplus(a + rates[1])).exp()[:, None, None]
            state = state + k.mT * b.sigmoid()[:, None, None] * (v - k @ state)
            out[token] = (q @ state).flatten() * heads.key_dim**-0.5
            return state.float()

        _recur(advance, batch, slots, states.unflatten(2, (heads.key_dim, heads.value_dim)))

    def route(
        self,
        logits: Tensor,
        normalize: bool,
        expert_ids: Tensor,
        shares: Tensor,
        live: Tensor,
        bias: Tensor | None = None,
        scales: Tensor | None = None,
    ) -> None:
        n = int(live)
        weights = logits[:n].double().softmax(-1) if bias is None else logits[:n].double().sigmoid()
        ranks = logits[:n] if bias is None else weights + bias
        best = ranks.argsort(dim=-1, descending=True, stable=True)[:, : expert_ids.shape[1]]
        chosen = weights.gather(1, best)
        if normalize:
            chosen = chosen / chosen.sum(-1, keepdim=True)
        expert_ids[:n], shares[:n] = best, chosen if scales is None else chosen * scales[best]

    def expert_matmul(
        self, x: Tensor, weight: Weight, expert_ids: Tensor, out: Tensor, live: Tensor, bias: Tensor | None = None
    ) -> None:
        for expert, matrix in enumerate(weight.data):
            tokens, choices = (expert_ids[: int(live)] == expert).nonzero(as_tuple=True)
            inputs = x[tokens, choices] if x.dim() == 3 else x[tokens]
            product = inputs.double() @ matrix.T + (0 if bias is None else bias[expert])
            out[tokens, choices] = _activate(product, weight.activation).to(out.dtype)

    def combine_experts(self, x: Tensor, shares: Tensor, out: Tensor, live: Tensor) -> None:
        n = int(live)
        out[:n] = (x[:n].double() * shares[:n, :, None]).sum(1)

    def take_rows(self, x: Tensor, rows: Tensor, out: Tensor, live: Tensor) -> None:
        n = int(live)
        out[:n] = x[rows[:n]]

    def put_rows(self, x: Tensor, rows: Tensor, out: Tensor, live: Tensor) -> None:
        n = int(live)
        out[rows[:n]] = x[:n]

    def place_rows(self, store: Tensor, rows: Tensor, out: Tensor, live: Tensor, add: bool = False) -> None:
        (named,) = rows[: int(live)].nonzero(as_tuple=True)
        out[named] = store[rows[named] - 1] + out[named] if add else store[rows[named] - 1]

    def mix_rows(self, x: Tensor, rows: Tensor, weights: Tensor, out: Tensor, live: Tensor, add: bool = False) -> None:
        n = int(live)
        out[:n] = (x[rows[:n]].double() * weights[:n, :, None]).sum(1) + (out[:n] if add else 0)

    def patchify(
        self,
        pixels: Tensor,
        size: int,
        levels: Tensor,
        patches: Tensor,
        out: Tensor,
        live: Tensor,
        frames: int = 1,
        channels_last: bool = False,
    ) -> None:
        n = int(live)
        values = levels[torch.arange(3), pixels.long()]
        squares = values.unfold(0, size, size).unfold(1, size, size).flatten(0, 1)[patches[:n]]
        squares = squares[:, :, None].expand(n, 3, frames, size, size)
        out[:n] = (squares.movedim(1, -1) if channels_last else squares).flatten(1)

    def sample(
        self, logits: Tensor, rows: LogitRows, batch: Batch, slot_tokens: Tensor, last_sampled: Tensor, out: Choices
    ) -> None:
        for row in range(int(rows.count)):
            token = int(rows.tokens[row])
            sequence, position = int(batch.sequences[token]), int(batch.positions[token])
            record = rows.records[sequence].numpy().view(RECORD)[0]
            reported, choice = logits[row], int(rows.targets[row])
            if choice < 0:
                history = slot_tokens[_slots(batch, sequence, torch.arange(position + 1))]
                scores = _penalize(_watermark(logits[row], record, int(batch.token_ids[token])), record, history)
                scores = _constrain(scores, rows, row, sequence)
                noise = torch.zeros(())
                if record["temperature"] > 0:
                    scores = _warp(scores, record)
                    noise = -(-uniform(int(record["seed"]), position, len(scores)).double().log()).log()
                choice = int((scores + noise).argmax())
                if not record["raw_logprobs"]:
                    reported = scores
                if token == int(batch.query_starts[sequence + 1]) - 1:
                    last_sampled[sequence] = choice
            _report(reported, choice, int(record["top_n"]), out, row)
            if not logits[row].isfinite().all():
                out.logprobs[row] = math.nan


def uniform(seed: int, counter: int, vocab_size: int) -> Tensor:
    """The sampler's noise for every token id."""
    key = _mix(np.array([seed], np.uint64) ^ _mix(np.array([counter + 1], np.uint64), MIX64), MIX64)
    low, high = key.astype(np.uint32), (key >> np.uint64(32)).astype(np.uint32)
    bits = _mix(_mix(np.arange(vocab_size, dtype=np.uint32) ^ low, MIX32) + high, MIX32)
    return torch.from_numpy(((bits >> 9) + 0.5) / 2**23).float()


def _mix(x: np.ndarray, constants: tuple[int, ...]) -> np.ndarray:
    a, b, c, d, e = np.array(constants, x.dtype)
    x = (x ^ (x >> a)) * b
    x = (x ^ (x >> c)) * d
    return x ^ (x >> e)


def dequantize(matrix: Matrix) -> Tensor:
    """As float64."""
    format, inputs = matrix.format, torch.arange(matrix.in_features)
    if format.groups and matrix.group_scales is not None:
        codes, groups = matrix.nibbles().long(), inputs // format.groups.size
        levels = torch.tensor(FP4_VALUES)[codes] if matrix.zeros is None else codes - matrix.zeros[..., groups]
        values = levels.double() * matrix.group_scales[..., groups]
    else:
        values = matrix.values.double()
    if matrix.scales is not None:
        values = values * matrix.scales[..., inputs // (format.scale_block or len(inputs))]
    return values if matrix.order is None else values.take_along_dim(matrix.order.argsort()[..., None, :], -1)


def _activate(product: Tensor, activation: Activation) -> Tensor:
    x, up = product.tensor_split(2, dim=-1) if activation.gated else (product, torch.ones(()))
    match activation:
        case Activation.RELU:
            return x.relu()
        case Activation.GELU | Activation.GEGLU:
            return gelu(x) * up
        case Activation.GELU_TANH | Activation.GEGLU_TANH:
            return gelu(x, approximate="tanh") * up
        case Activation.QUICK_GELU:
            return x * (SWIGLU_ALPHA * x).sigmoid()
        case Activation.SWIGLU:
            return x * x.sigmoid() * up
        case Activation.CLAMPED_SWIGLU:
            x = x.clamp(max=SWIGLU_LIMIT)
            return x * (SWIGLU_ALPHA * x).sigmoid() * (up.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT) + 1)
    return x


def _rms_norm(x: Tensor, eps: float) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()


def _soft_cap(x: Tensor, cap: float | None) -> Tensor:
    return cap * (x / cap).tanh() if cap else x


def _angles(rotary: Tensor, positions: Tensor, axes: Axes) -> Tensor:
    """[tokens, 1, R]"""
    if axes.shifts is None or axes.of_pairs is None:
        return rotary[positions, None]
    rows = positions[:, None] + axes.shifts[: len(positions), axes.of_pairs.repeat(2)]
    return rotary.gather(0, rows.long())[:, None]


def _rotate(x: Tensor, angles: Tensor, interleaved: bool, parts: int = 1) -> Tensor:
    dims, (cos, sin) = torch.arange(angles.shape[-1]), angles.tensor_split(2, dim=-1)
    lows, highs = dims.view(len(dims) // 2 if interleaved else parts, 2, -1).transpose(0, 1).flatten(1)
    low, high, x = x[..., lows], x[..., highs], x.clone()
    x[..., lows], x[..., highs] = low * cos - high * sin, high * cos + low * sin
    return x


def _bounds(runs: Runs) -> list[tuple[int, int]]:
    return list(pairwise(runs.starts[: int(runs.count) + 1].tolist()))


def _pooled(rows: Tensor, pooling: Pooling, skipped: int) -> Tensor:
    places = torch.arange(len(rows)).double() + skipped + 1
    return {
        Pooling.FIRST: rows[0],
        Pooling.LAST: rows[-1],
        Pooling.MEAN: rows.mean(0),
        Pooling.MAX: rows.amax(0),
        Pooling.MEAN_SQRT_LENGTH: rows.sum(0) / len(rows) ** 0.5,
        Pooling.WEIGHTED_MEAN: places @ rows / places.sum(),
    }[pooling]


def _kv_heads(heads: Heads) -> Tensor:
    return (torch.arange(heads.query) + heads.offset) // heads.group


def _equalizers(cache: KvCache, heads: Heads) -> Tensor:
    return torch.ones(heads.kv, 2, heads.dim) if cache.equalizers is None else cache.equalizers


def _by_slot(cache: KvCache) -> Tensor:
    return cache.data.unflatten(-1, (BLOCK_TOKENS, -1))


def _slots(batch: Batch, sequences: Tensor | int, positions: Tensor) -> tuple[Tensor, Tensor]:
    return batch.block_tables[batch.table_starts[sequences] + positions // BLOCK_TOKENS], positions % BLOCK_TOKENS


def _own_slots(batch: Batch) -> tuple[Tensor, Tensor]:
    n = int(batch.num_tokens)
    return _slots(batch, batch.sequences[:n], batch.positions[:n])


def _recur(advance: Callable[[Tensor, int], Tensor], batch: Batch, slots: StateSlots, pool: Tensor) -> None:
    for sequence in range(int(batch.num_sequences)):
        source = int(slots.sources[sequence])
        state = pool[source - 1] if source else torch.zeros_like(pool[0])
        for token in range(*batch.query_starts[sequence : sequence + 2].tolist()):
            state = advance(state, token)
            if target := int(slots.targets[token]):
                pool[target - 1] = state


def _watermark(scores: Tensor, record: np.void, input_token: int) -> Tensor:
    green = uniform(WATERMARK_SEED, input_token, len(scores)) < float(record["watermark_gamma"])
    return torch.where(green, scores + float(record["watermark_delta"]), scores)


def _penalize(scores: Tensor, record: np.void, history: Tensor) -> Tensor:
    seen = history.bincount(minlength=len(scores))
    repetition = float(record["repetition_penalty"])
    penalized = torch.where(scores < 0, scores * repetition, scores / repetition)
    scores = torch.where(seen > 0, penalized - float(record["frequency_penalty"]) * seen / len(history), scores)
    generated = history[int(record["prompt_length"]) :].bincount(minlength=len(scores))
    penalty = float(record["count_penalty"]) * generated + float(record["presence_penalty"])
    return torch.where(generated > 0, scores - penalty, scores)


def _constrain(scores: Tensor, rows: LogitRows, row: int, sequence: int) -> Tensor:
    biases = slice(*rows.bias_starts[sequence : sequence + 2].tolist())
    scores = scores.index_add(0, rows.bias_ids[biases], rows.bias_values[biases])
    scores = scores.nan_to_num(-LOGIT_LIMIT).clamp(-LOGIT_LIMIT, LOGIT_LIMIT)
    if rows.masked[row]:
        ids = torch.arange(len(scores))
        scores = scores.masked_fill(rows.masks[rows.masked[row] - 1, ids // 32] >> ids % 32 & 1 == 0, -math.inf)
    return scores


def _warp(scores: Tensor, record: np.void) -> Tensor:
    scores = (scores - scores.max()) / float(record["temperature"])
    scores = scores.masked_fill(scores.double().exp() < float(record["min_p"]), -math.inf)
    if record["top_k"] > 0:
        scores = _keep_best(scores, -scores, torch.ones_like(scores), int(record["top_k"]))
    if record["top_p"] < 1:
        scores = _keep_best(scores, -scores, scores.double().softmax(0), float(record["top_p"]))
    if record["typical_p"] < 1:
        shares = scores.double().softmax(0)
        distance = (-shares.log() - torch.special.entr(shares).sum()).abs()
        scores = _keep_best(scores, distance, shares, float(record["typical_p"]))
    return scores


def _keep_best(scores: Tensor, rank: Tensor, weights: Tensor, limit: float) -> Tensor:
    """Drop each id whose betters, those of a strictly lower `rank`, weigh `limit` or more together."""
    ranks, order = rank.sort()
    before = torch.cat([torch.zeros(1), weights[order].double().cumsum(0)])
    return scores.masked_fill(before[torch.searchsorted(ranks, rank)] >= limit, -math.inf)


def _report(scores: Tensor, choice: int, top_n: int, out: Choices, row: int) -> None:
    logprobs = scores.double().log_softmax(0)
    out.token_ids[row], out.logprobs[row] = choice, logprobs[choice]
    out.top_ids[row], out.top_logprobs[row] = -1, -math.inf
    if top_n:
        top = scores.argsort(descending=True, stable=True)[: min(top_n, out.top_ids.shape[1])]
        top = top[scores[top] > -math.inf]
        out.top_ids[row, : len(top)], out.top_logprobs[row, : len(top)] = top, logprobs[top]
