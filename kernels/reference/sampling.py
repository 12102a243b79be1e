"""The sampler, and the history of tokens that its penalties read."""

import math

import numpy as np
import torch
from torch import Tensor

from lockstep.kernels.layouts import Batch, Choices, LogitRows
from lockstep.kernels.ops import Ops
from lockstep.kernels.reference.shared import own_slots, slots_of
from lockstep.kernels.sampling import LOGIT_LIMIT, MIX32, MIX64, RECORD, WATERMARK_SEED


class SamplingOps(Ops):
    def load_tokens(self, batch: Batch, last_sampled: Tensor, slot_tokens: Tensor) -> None:
        ids = batch.token_ids[: int(batch.num_tokens)]
        pending = ids < 0
        ids[pending] = last_sampled[-1 - ids[pending]]
        slot_tokens[own_slots(batch)] = ids

    def sample(
        self, logits: Tensor, rows: LogitRows, batch: Batch, slot_tokens: Tensor, last_sampled: Tensor, out: Choices
    ) -> None:
        for row in range(int(rows.count)):
            token = int(rows.tokens[row])
            sequence, position = int(batch.sequences[token]), int(batch.positions[token])
            record = rows.records[sequence].numpy().view(RECORD)[0]
            reported, choice = logits[row], int(rows.targets[row])
            if choice < 0:
                history = slot_tokens[slots_of(batch, sequence, torch.arange(position + 1))]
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
