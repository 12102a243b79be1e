"""The sampler of `kernels/sampling.py`. One program takes a row through as many passes as its settings need.

A pass reads what other threads wrote in the one before, so each that writes ends with a barrier.
"""

# Triton reads an annotation as an order to specialize, so kernels annotate only their constants.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from lockstep.kernels import sampling
from lockstep.kernels.cuda.rowwise import BLOCK_TOKENS, find_blocks

WARPS = 16
BLOCK = tl.constexpr(8192)
THREADS = tl.constexpr(32 * WARPS)
INF = tl.constexpr(float("inf"))
INF_BITS = tl.constexpr(0x7F800000)
NO_ID = tl.constexpr(2**31 - 1)
LOGIT_LIMIT = tl.constexpr(sampling.LOGIT_LIMIT)
WATERMARK_SEED = tl.constexpr(sampling.WATERMARK_SEED)
MIX64 = tl.constexpr(sampling.MIX64)
MIX32 = tl.constexpr(sampling.MIX32)
RECORD_WORDS = tl.constexpr(sampling.RECORD_WORDS)


def _word(field: str) -> tl.constexpr:
    fields = dict(sampling.RECORD.fields or ())
    return tl.constexpr(fields[field][1] // 4)


SEED, TEMPERATURE, TOP_K, TOP_P, TYPICAL_P = map(_word, ("seed", "temperature", "top_k", "top_p", "typical_p"))
REPETITION, FREQUENCY = _word("repetition_penalty"), _word("frequency_penalty")
COUNT, PRESENCE, PROMPT_LENGTH = _word("count_penalty"), _word("presence_penalty"), _word("prompt_length")
GAMMA, DELTA, TOP_N, RAW = map(_word, ("watermark_gamma", "watermark_delta", "top_n", "raw_logprobs"))


@triton.jit
def _float(pointer):
    return tl.load(pointer).to(tl.float32, bitcast=True)


@triton.jit
def _mix(x, MIX: tl.constexpr):
    x = (x ^ (x >> MIX[0])) * MIX[1]
    x = (x ^ (x >> MIX[2])) * MIX[3]
    return x ^ (x >> MIX[4])


@triton.jit
def _noise_key(seed, counter):
    return _mix(_mix((counter + 1).to(tl.uint64), MIX64) ^ seed, MIX64)


@triton.jit
def _uniform(key, ids):
    bits = _mix(_mix(ids.to(tl.uint32) ^ key.to(tl.uint32), MIX32) + (key >> 32).to(tl.uint32), MIX32)
    return ((bits >> 9).to(tl.float32) + 0.5) * (1.0 / 8388608)


@triton.jit
def _load_block(scores, start, vocab_size):
    ids = start + tl.arange(0, BLOCK)
    return ids, tl.load(scores + ids, mask=ids < vocab_size, other=-INF)


@triton.jit
def _count_history(work, vocab_size, slot_tokens, table, position, prompt_length):
    """Count each id: the prompt's in the first row of `work`, the output's in the second."""
    for start in range(0, 2 * vocab_size, BLOCK):
        places = start + tl.arange(0, BLOCK)
        tl.store(work + places, 0.0, mask=places < 2 * vocab_size)
    tl.debug_barrier()
    for start in range(0, position + 1, THREADS):
        positions = start + tl.arange(0, THREADS)
        mask = positions <= position
        blocks = find_blocks(table, 0, 0, positions, mask)
        ids = tl.load(slot_tokens + blocks * BLOCK_TOKENS + positions % BLOCK_TOKENS, mask=mask, other=0)
        # Sums of ones are exact, so their order cannot show.
        tl.atomic_add(work + tl.where(positions < prompt_length, 0, vocab_size) + ids, 1.0, mask=mask, sem="relaxed")
    tl.debug_barrier()


@triton.jit
def _watermark_and_penalize(logits, work, vocab_size, record, penalized, input_token, position):
    key = _noise_key(WATERMARK_SEED, input_token)
    gamma, delta = _float(record + GAMMA), _float(record + DELTA)
    repetition, frequency = _float(record + REPETITION), _float(record + FREQUENCY)
    count, presence = _float(record + COUNT), _float(record + PRESENCE)
    for start in range(0, vocab_size, BLOCK):
        ids, scores = _load_block(logits, start, vocab_size)
        mask = ids < vocab_size
        if delta != 0:
            scores = tl.where(_uniform(key, ids) < gamma, scores + delta, scores)
        if penalized:
            generated = tl.load(work + vocab_size + ids, mask=mask, other=0.0, cache_modifier=".cg")
            seen = generated + tl.load(work + ids, mask=mask, other=0.0, cache_modifier=".cg")
            repeated = tl.where(scores < 0, scores * repetition, scores / repetition)
            scores = tl.where(seen > 0, repeated - frequency * seen / (position + 1), scores)
            scores = tl.where(generated > 0, scores - (count * generated + presence), scores)
        tl.store(work + ids, scores, mask=mask)
    tl.debug_barrier()


@triton.jit
def _add_biases(work, bias_ids, bias_values, start, stop):
    for first in range(start, stop, THREADS):
        pairs = first + tl.arange(0, THREADS)
        mask = pairs < stop
        places = work + tl.load(bias_ids + pairs, mask=mask, other=0)
        tl.store(places, tl.load(places, mask=mask) + tl.load(bias_values + pairs, mask=mask), mask=mask)
    tl.debug_barrier()


@triton.jit
def _clamp_and_mask(source, work, vocab_size, masked, allowed):
    """Returns the best score."""
    best = tl.full((BLOCK,), -INF, tl.float32)
    for start in range(0, vocab_size, BLOCK):
        ids, scores = _load_block(source, start, vocab_size)
        mask = ids < vocab_size
        scores = tl.where(scores > -LOGIT_LIMIT, tl.minimum(scores, LOGIT_LIMIT), -LOGIT_LIMIT)
        if masked:
            words = tl.load(allowed + ids // 32, mask=mask, other=0)
            scores = tl.where((words >> (ids % 32)) & 1 != 0, scores, -INF)
        best = tl.maximum(best, tl.where(mask, scores, -INF))
        tl.store(work + ids, scores, mask=mask)
    tl.debug_barrier()
    return tl.max(best, 0)


@triton.jit
def _moments(scores, vocab_size, best):
    """The sum of exp(score - best), and the mean score under that distribution."""
    mass, moment = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, vocab_size, BLOCK):
        _, block = _load_block(scores, start, vocab_size)
        weights = tl.exp(block - best)
        mass += weights
        moment += tl.where(weights > 0, weights * block, 0.0)
    total = tl.sum(mass, 0)
    return total, tl.sum(moment, 0) / total


@triton.jit
def _keep_nearest(work, vocab_size, center, limit, by_mass):
    """Drop the ids whose betters, those nearer to `center`, hold `limit` or more in mass or in number.

    It bisects the distances' bits, which order as the distances do. Each bound snaps to a distance that occurs, so
    the search takes about as many passes as the logarithm of the number of ids near the cut.
    """
    low, high = 0, INF_BITS
    while low < high:
        middle = low + (high - low) // 2
        held, below, above = (
            tl.zeros((BLOCK,), tl.float32),
            tl.zeros((BLOCK,), tl.int32),
            tl.full((BLOCK,), INF_BITS, tl.int32),
        )
        for start in range(0, vocab_size, BLOCK):
            _, scores = _load_block(work, start, vocab_size)
            distances = tl.abs(scores - center).to(tl.int32, bitcast=True)
            near = distances <= middle
            held += tl.where(near, tl.where(by_mass, tl.exp(scores), 1.0), 0.0)
            below = tl.where(near, tl.maximum(below, distances), below)
            above = tl.where(near, above, tl.minimum(above, distances))
        total = tl.sum(held, 0)
        if (total >= limit) & (total > 0):
            high = tl.max(below, 0)
        else:
            low = tl.min(above, 0)
    for start in range(0, vocab_size, BLOCK):
        ids, scores = _load_block(work, start, vocab_size)
        near = tl.abs(scores - center).to(tl.int32, bitcast=True) <= high
        tl.store(work + ids, tl.where(near, scores, -INF), mask=ids < vocab_size)
    tl.debug_barrier()


@triton.jit
def _warp(work, vocab_size, record, best):
    temperature = _float(record + TEMPERATURE)
    for start in range(0, vocab_size, BLOCK):
        ids, scores = _load_block(work, start, vocab_size)
        tl.store(work + ids, tl.where(scores == best, 0.0, (scores - best) / temperature), mask=ids < vocab_size)
    tl.debug_barrier()

    # The best score is now 0, so top-k and top-p keep what is nearest to 0. A surprise is as far from the entropy
    # as its score is from the mean score, so typical-p keeps what is nearest to that.
    top_k = tl.load(record + TOP_K)
    for word in range(TOP_K, TYPICAL_P + 1):
        by_mass = word != TOP_K
        limit = tl.where(by_mass, _float(record + word), top_k.to(tl.float32))
        if tl.where(by_mass, limit < 1, (top_k > 0) & (top_k < vocab_size)):
            center = 0.0
            if by_mass:
                mass, mean = _moments(work, vocab_size, 0.0)
                limit *= mass
                center = tl.where(word == TYPICAL_P, mean, 0.0)
            _keep_nearest(work, vocab_size, center, limit, by_mass)


@triton.jit
def _best(scores, vocab_size, after_score, after_id, key):
    """The best score and its lowest id among those that rank after the given pair. A `key` adds Gumbel noise."""
    best, best_ids = tl.full((BLOCK,), -INF, tl.float32), tl.zeros((BLOCK,), tl.int32)
    for start in range(0, vocab_size, BLOCK):
        ids, block = _load_block(scores, start, vocab_size)
        if key is not None:
            block -= tl.log(-tl.log(_uniform(key, ids)))
        better = (block > best) & ((block < after_score) | ((block == after_score) & (ids > after_id)))
        best, best_ids = tl.where(better, block, best), tl.where(better, ids, best_ids)
    score = tl.max(best, 0)
    return score, tl.min(tl.where(best == score, best_ids, NO_ID), 0)


@triton.jit(do_not_specialize=["table_stride", "masks_stride", "top_width"])
def sample(
    logits, scratch, count, row_tokens, targets, masked, masks, records, bias_starts, bias_ids, bias_values,
    token_ids, positions, sequences, query_starts, block_tables, slot_tokens, last_sampled,
    out_ids, out_logprobs, top_ids, top_logprobs, logits_stride, table_stride, masks_stride, vocab_size, top_width,
):  # fmt: skip
    work = scratch + tl.program_id(0).to(tl.int64) * 2 * vocab_size
    for row in range(tl.program_id(0), tl.load(count), tl.num_programs(0)):
        token, target = tl.load(row_tokens + row), tl.load(targets + row)
        sequence, position = tl.load(sequences + token), tl.load(positions + token)
        record = records + sequence * RECORD_WORDS
        raw = logits + tl.cast(row, tl.int64) * logits_stride
        reported, choice = raw, target
        if target < 0:
            source = raw
            penalized = (_float(record + REPETITION) != 1) | (_float(record + FREQUENCY) != 0)
            penalized |= (_float(record + COUNT) != 0) | (_float(record + PRESENCE) != 0)
            if penalized:
                table = block_tables + sequence * table_stride
                _count_history(work, vocab_size, slot_tokens, table, position, tl.load(record + PROMPT_LENGTH))
            bias_start, bias_stop = tl.load(bias_starts + sequence), tl.load(bias_starts + sequence + 1)
            if penalized | (_float(record + DELTA) != 0) | (bias_start < bias_stop):
                _watermark_and_penalize(raw, work, vocab_size, record, penalized, tl.load(token_ids + token), position)
                _add_biases(work, bias_ids, bias_values, bias_start, bias_stop)
                source = work
            peak = _clamp_and_mask(source, work, vocab_size, tl.load(masked + row) != 0, masks + row * masks_stride)

            wants_raw = tl.load(record + RAW) != 0
            if _float(record + TEMPERATURE) > 0:
                _warp(work, vocab_size, record, peak)
                halves = tl.load(record + SEED).to(tl.uint32), tl.load(record + SEED + 1).to(tl.uint32)
                seed = halves[0].to(tl.uint64) | (halves[1].to(tl.uint64) << 32)
                _, choice = _best(work, vocab_size, INF, -1, _noise_key(seed, position))
            elif wants_raw:
                _, choice = _best(work, vocab_size, INF, -1, None)
            if not wants_raw:
                reported = work

        # Scoring and sampling share what follows, so both give a token the same bits.
        best, best_id = _best(reported, vocab_size, INF, -1, None)
        choice = tl.where(choice < 0, best_id, choice)
        log_mass = tl.log(_moments(reported, vocab_size, best)[0])
        tl.store(out_ids + row, choice)
        tl.store(out_logprobs + row, (tl.load(reported + choice) - best) - log_mass)
        if (target < 0) & (token == tl.load(query_starts + sequence + 1) - 1):
            tl.store(last_sampled + sequence, choice)

        top_n, score, score_id = tl.load(record + TOP_N), best, best_id
        for place in range(top_width):
            if (place > 0) & (place < top_n) & (score > -INF):
                score, score_id = _best(reported, vocab_size, score, score_id, None)
            listed = (place < top_n) & (score > -INF)
            tl.store(top_ids + row * top_width + place, tl.where(listed, score_id, -1))
            tl.store(top_logprobs + row * top_width + place, tl.where(listed, (score - best) - log_mass, -INF))
        tl.debug_barrier()
