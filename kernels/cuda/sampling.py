"""Step 6 of `kernels/sampling.py`, and logprobs. Scoring and sampling share it, so both give a token the same bits.

Each slice of a row has a program that sums it up in a few numbers, and the last to finish merges those.
"""

# Triton reads an annotation as an order to specialize, so kernels annotate only their constants.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs, disable-error-code="annotation-unchecked"

import triton
import triton.language as tl

from lockstep.kernels.cuda import sizes
from lockstep.kernels.cuda.overlap import is_last_of, wait_for_inputs
from lockstep.kernels.cuda.processors import INF, SLICE, apply_temperature, find_peak, is_truncated
from lockstep.kernels.cuda.record import RECORD_WORDS, noise_key, setting, uniform

# A summary's fields, which are all float32: ids are below 2**24. From TOP on, a score and its id alternate.
DRAW, DRAW_ID, DRAW_SCORE, BEST, MASS, FAULT, TOP = map(tl.constexpr, range(7))
FIELDS = tl.constexpr(sizes.SUMMARY_FIELDS)
TOP_BLOCK = tl.constexpr(sizes.power_of_two(sizes.MAX_TOP_N))
NO_ID = tl.constexpr(2**24)


@triton.jit
def _argmax(scores, ids):
    best = tl.max(scores)
    return best, tl.min(tl.where(scores == best, ids, NO_ID))


@triton.jit
def _summarize(summary, ids, drawn, reported, fault, top_n, SLICES: tl.constexpr):
    draw, draw_id = _argmax(drawn, ids)
    best = tl.max(reported)
    tl.store(summary + DRAW * SLICES, draw)
    tl.store(summary + DRAW_ID * SLICES, draw_id.to(tl.float32))
    tl.store(summary + DRAW_SCORE * SLICES, tl.max(tl.where(ids == draw_id, reported, -INF)))
    tl.store(summary + BEST * SLICES, best)
    tl.store(summary + MASS * SLICES, tl.sum(tl.where(reported > -INF, tl.exp(reported - best), 0.0)))
    tl.store(summary + FAULT * SLICES, fault)
    for place in range(top_n):
        score, score_id = _argmax(reported, ids)
        tl.store(summary + (TOP + 2 * place) * SLICES, score)
        tl.store(summary + (TOP + 2 * place + 1) * SLICES, score_id.to(tl.float32))
        reported = tl.where(ids == score_id, -INF, reported)


@triton.jit
def _merge(summaries, top_ids, top_logprobs, top_n, top_width, SLICES: tl.constexpr, SLICES_BLOCK: tl.constexpr):
    """Writes the top logprobs, and returns the choice with its logprob."""
    parts = tl.arange(0, SLICES_BLOCK)
    fields, mask = summaries + parts, parts < SLICES
    draw_ids = tl.load(fields + DRAW_ID * SLICES, mask, NO_ID, cache_modifier=".cg").to(tl.int32)
    _, choice = _argmax(tl.load(fields + DRAW * SLICES, mask, -INF, cache_modifier=".cg"), draw_ids)
    chosen = tl.load(summaries + DRAW_SCORE * SLICES + choice // SLICE, cache_modifier=".cg")
    bests = tl.load(fields + BEST * SLICES, mask, -INF, cache_modifier=".cg")
    best = tl.max(bests)
    log_mass = tl.log(tl.sum(tl.load(fields + MASS * SLICES, mask, 0.0, cache_modifier=".cg") * tl.exp(bests - best)))
    fault = tl.sum(tl.load(fields + FAULT * SLICES, mask, 0.0, cache_modifier=".cg"))

    places = tl.arange(0, TOP_BLOCK)
    tl.store(top_ids + places, -1, mask=(places >= top_n) & (places < top_width))
    tl.store(top_logprobs + places, -INF, mask=(places >= top_n) & (places < top_width))
    if top_n > 0:
        lists, listed = (
            fields[None, :] + (TOP + 2 * places[:, None]) * SLICES,
            mask[None, :] & (places[:, None] < top_n),
        )
        scores = tl.load(lists, listed, -INF, cache_modifier=".cg")
        ids = tl.load(lists + SLICES, listed, NO_ID, cache_modifier=".cg").to(tl.int32)
        for place in range(top_n):
            score, score_id = _argmax(scores, ids)
            tl.store(top_ids + place, tl.where(score > -INF, score_id, -1))
            tl.store(top_logprobs + place, (score - best) - log_mass)
            scores = tl.where(ids == score_id, -INF, scores)
    return choice, (chosen - best) - log_mass + fault


@triton.jit(do_not_specialize=["top_width"])
def choose(
    logits, all_scores, peaks, all_summaries, tickets, count, row_tokens, targets, records,
    positions, sequences, query_starts, last_sampled, out_ids, out_logprobs, top_ids, top_logprobs,
    logits_stride, vocab_size, top_width, SLICES: tl.constexpr, SLICES_BLOCK: tl.constexpr,
):  # fmt: skip
    wait_for_inputs()
    row, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    if row >= tl.load(count):
        return
    token, target = tl.load(row_tokens + row), tl.load(targets + row)
    sequence = tl.load(sequences + token)
    record, ids = records + sequence * RECORD_WORDS, part * SLICE + tl.arange(0, SLICE)
    reported = tl.load(logits + row * logits_stride + ids, mask=ids < vocab_size, other=-INF)
    fault = tl.sum(tl.where(ids < vocab_size, reported * 0.0, 0.0))  # NaN unless every logit is finite

    drawn = tl.where(ids == target, 0.0, -INF)
    if target < 0:
        scores, temperature = tl.load(all_scores + row * (SLICES + 1) * SLICE + ids), setting(record, "temperature")
        drawn = scores
        if temperature > 0:
            if not is_truncated(record, vocab_size):
                scores = apply_temperature(scores, find_peak(peaks, row, SLICES, SLICES_BLOCK), temperature)
            key = noise_key(setting(record, "seed"), tl.load(positions + token))
            drawn = scores - tl.log(-tl.log(uniform(key, ids)))
        if setting(record, "raw_logprobs") == 0:
            reported = scores

    summaries, top_n = all_summaries + row * FIELDS * SLICES, tl.minimum(setting(record, "top_n"), top_width)
    _summarize(summaries + part, ids, drawn, reported, fault, top_n, SLICES)
    if is_last_of(SLICES, tickets + row):
        top = row * top_width
        choice, logprob = _merge(summaries, top_ids + top, top_logprobs + top, top_n, top_width, SLICES, SLICES_BLOCK)
        tl.store(out_ids + row, choice)
        tl.store(out_logprobs + row, logprob)
        tl.store(
            last_sampled + sequence, choice, mask=(target < 0) & (token == tl.load(query_starts + sequence + 1) - 1)
        )
