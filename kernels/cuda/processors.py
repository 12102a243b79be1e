"""Steps 1 to 5 of `kernels/sampling.py`: from logits to the scores that a token is drawn from.

A row's scores are whole slices of the vocabulary, filled up with -inf, and one slice more for `truncate` to work in.
A pass reads what other threads wrote in the one before, so each that writes ends with a barrier.
"""

# Triton reads an annotation as an order to specialize, so kernels annotate only their constants.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs, disable-error-code="annotation-unchecked"

import triton
import triton.language as tl

from lockstep.kernels import sampling
from lockstep.kernels.cuda import sizes
from lockstep.kernels.cuda.overlap import wait_for_inputs
from lockstep.kernels.cuda.record import RECORD_WORDS, noise_key, setting, uniform
from lockstep.kernels.cuda.rowwise import BLOCK_TOKENS

SLICE = tl.constexpr(sizes.VOCABULARY_SLICE)
LIST_BLOCK = tl.constexpr(1024)
INF = tl.constexpr(float("inf"))
INF_BITS = tl.constexpr(0x7F800000)
LOGIT_LIMIT = tl.constexpr(sampling.LOGIT_LIMIT)
WATERMARK_SEED = tl.constexpr(sampling.WATERMARK_SEED)


@triton.jit
def _count_history(work, first_id, slot_tokens, table, start, stop):
    """How often each id of the slice is at positions `start` to `stop`."""
    tl.store(work + tl.arange(0, SLICE), 0.0)
    tl.debug_barrier()
    for first in range(start, stop, LIST_BLOCK):
        positions = first + tl.arange(0, LIST_BLOCK)
        blocks = tl.load(table + positions // BLOCK_TOKENS, mask=positions < stop, other=0).to(tl.int64)
        ids = tl.load(slot_tokens + blocks * BLOCK_TOKENS + positions % BLOCK_TOKENS, mask=positions < stop, other=-1)
        # Sums of ones are exact, so their order cannot show.
        tl.atomic_add(work + ids - first_id, 1.0, mask=(ids >= first_id) & (ids < first_id + SLICE), sem="relaxed")
    tl.debug_barrier()
    counts = tl.load(work + tl.arange(0, SLICE), cache_modifier=".cg")
    tl.debug_barrier()
    return counts


@triton.jit
def _penalize(scores, work, first_id, record, slot_tokens, table, length):
    repetition, frequency = setting(record, "repetition_penalty"), setting(record, "frequency_penalty")
    count, presence = setting(record, "count_penalty"), setting(record, "presence_penalty")
    if (repetition != 1) | (frequency != 0):
        seen = _count_history(work, first_id, slot_tokens, table, 0, length)
        repeated = tl.where(scores < 0, scores * repetition, scores / repetition)
        scores = tl.where(seen > 0, repeated - frequency * seen / length, scores)
    if (count != 0) | (presence != 0):
        generated = _count_history(work, first_id, slot_tokens, table, setting(record, "prompt_length"), length)
        scores = tl.where(generated > 0, scores - (count * generated + presence), scores)
    return scores


@triton.jit
def _spread_biases(work, first_id, bias_ids, bias_values, start, stop):
    tl.store(work + tl.arange(0, SLICE), 0.0)
    tl.debug_barrier()
    for first in range(start, stop, LIST_BLOCK):
        pairs = first + tl.arange(0, LIST_BLOCK)
        places = tl.load(bias_ids + pairs, mask=pairs < stop, other=-1) - first_id
        mine = (places >= 0) & (places < SLICE)
        tl.store(work + places, tl.load(bias_values + pairs, mask=mine), mask=mine)
    tl.debug_barrier()
    biases = tl.load(work + tl.arange(0, SLICE))
    tl.debug_barrier()
    return biases


@triton.jit(do_not_specialize=["masks_stride"])
def adjust(
    logits, all_scores, peaks, count, row_tokens, targets, masked, masks, records, bias_starts, bias_ids, bias_values,
    token_ids, positions, sequences, block_tables, table_starts, slot_tokens, logits_stride, masks_stride, vocab_size,
    SLICES: tl.constexpr,
):  # fmt: skip
    """Steps 1 to 4, for one slice of one row."""
    wait_for_inputs()
    row, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    if row >= tl.load(count):
        return
    if tl.load(targets + row) >= 0:
        return
    token = tl.load(row_tokens + row)
    sequence = tl.load(sequences + token)
    record, first_id = records + sequence * RECORD_WORDS, part * SLICE
    ids, work = first_id + tl.arange(0, SLICE), all_scores + row * (SLICES + 1) * SLICE + first_id
    scores = tl.load(logits + row * logits_stride + ids, mask=ids < vocab_size, other=0.0)

    delta = setting(record, "watermark_delta")
    if delta != 0:
        green = uniform(noise_key(WATERMARK_SEED, tl.load(token_ids + token)), ids) < setting(record, "watermark_gamma")
        scores = tl.where(green, scores + delta, scores)
    table = block_tables + tl.load(table_starts + sequence)
    scores = _penalize(scores, work, first_id, record, slot_tokens, table, tl.load(positions + token) + 1)
    bias_start, bias_stop = tl.load(bias_starts + sequence), tl.load(bias_starts + sequence + 1)
    if bias_start < bias_stop:
        scores += _spread_biases(work, first_id, bias_ids, bias_values, bias_start, bias_stop)
    scores = tl.where(scores > -LOGIT_LIMIT, tl.minimum(scores, LOGIT_LIMIT), -LOGIT_LIMIT)
    scores = tl.where(ids < vocab_size, scores, -INF)
    mask = tl.load(masked + row)
    if mask != 0:
        words = tl.load(masks + (mask - 1) * masks_stride + ids // 32, mask=ids < vocab_size, other=0)
        scores = tl.where((words >> (ids % 32)) & 1 != 0, scores, -INF)
    tl.store(work + tl.arange(0, SLICE), scores)
    tl.store(peaks + row * SLICES + part, tl.max(scores, 0))


@triton.jit
def is_truncated(record, vocab_size):
    top_k = setting(record, "top_k")
    by_mass = (setting(record, "top_p") < 1) | (setting(record, "typical_p") < 1)
    return (setting(record, "min_p") > 0) | ((top_k > 0) & (top_k < vocab_size)) | by_mass


@triton.jit
def find_peak(peaks, row, SLICES: tl.constexpr, SLICES_BLOCK: tl.constexpr):
    parts = tl.arange(0, SLICES_BLOCK)
    return tl.max(tl.load(peaks + row * SLICES + parts, mask=parts < SLICES, other=-INF), 0)


@triton.jit
def apply_temperature(scores, peak, temperature):
    return tl.where(scores == peak, 0.0, (scores - peak) / temperature)


@triton.jit
def _moments(scores, SLICES: tl.constexpr):
    """The sum of exp(score), and the mean score under that distribution."""
    mass, moment = tl.zeros((SLICE,), tl.float32), tl.zeros((SLICE,), tl.float32)
    for part in tl.range(SLICES, loop_unroll_factor=4):
        block = tl.load(scores + part * SLICE + tl.arange(0, SLICE))
        weights = tl.exp(block)
        mass += weights
        moment += tl.where(weights > 0, weights * block, 0.0)
    total = tl.sum(mass, 0)
    return total, tl.sum(moment, 0) / total


@triton.jit
def _load_distances(scores, part, center):
    """A slice's scores, and the bits of their distances from `center`, which order as the distances do."""
    block = tl.load(scores + part * SLICE + tl.arange(0, SLICE))
    return block, tl.abs(block - center).to(tl.int32, bitcast=True)


@triton.jit
def _shortlist(scores, center, low, high, SLICES: tl.constexpr):
    """Copy the scores at those distances, in order, to the spare slice."""
    shortlist, listed = scores + SLICES * SLICE, 0
    tl.store(shortlist + tl.arange(0, SLICE), -INF)
    tl.debug_barrier()
    for part in range(SLICES):
        block, distances = _load_distances(scores, part, center)
        wanted = ((distances >= low) & (distances <= high)).to(tl.int32)
        tl.store(shortlist + listed + tl.cumsum(wanted, 0) - 1, block, mask=wanted != 0)
        listed += tl.sum(wanted, 0)
    tl.debug_barrier()


@triton.jit
def _keep_nearest(scores, center, limit, by_mass, SLICES: tl.constexpr):
    """Drop the ids whose betters, those nearer to `center`, hold `limit` or more in mass or in number.

    It bisects the distances, and each bound snaps to one that occurs. After a few passes the ids that are still in
    question fit in one slice, and the other passes read only that.
    """
    low, high, held_below, in_question = 0, INF_BITS, 0.0, SLICES * SLICE
    first, stop = 0, SLICES
    while low < high:
        # The constant test drops the branch early: Triton 3.6 crashes on one that it finds dead later.
        if SLICES > 1 and (in_question <= SLICE) & (stop - first > 1):
            _shortlist(scores, center, low, high, SLICES)
            first, stop = SLICES, SLICES + 1
        middle = low + (high - low) // 2
        held, nearer = tl.zeros((SLICE,), tl.float32), tl.zeros((SLICE,), tl.int32)
        below, above = tl.zeros((SLICE,), tl.int32), tl.full((SLICE,), INF_BITS, tl.int32)
        for part in tl.range(first, stop, loop_unroll_factor=4):
            block, distances = _load_distances(scores, part, center)
            near = (distances >= low) & (distances <= middle)
            held += tl.where(near, tl.where(by_mass, tl.exp(block), 1.0), 0.0)
            nearer += near.to(tl.int32)
            below = tl.where(near, tl.maximum(below, distances), below)
            above = tl.where(distances > middle, tl.minimum(above, distances), above)
        total = held_below + tl.sum(held, 0)
        if (total >= limit) & (total > 0):
            high, in_question = tl.max(below, 0), tl.sum(nearer, 0)
        else:
            low, held_below, in_question = tl.min(above, 0), total, in_question - tl.sum(nearer, 0)
    for part in tl.range(SLICES, loop_unroll_factor=4):
        _, distances = _load_distances(scores, part, center)
        tl.store(scores + part * SLICE + tl.arange(0, SLICE), -INF, mask=distances > high)
    tl.debug_barrier()


@triton.jit
def truncate(
    all_scores, peaks, count, row_tokens, targets, records, sequences, vocab_size,
    SLICES: tl.constexpr, SLICES_BLOCK: tl.constexpr,
):  # fmt: skip
    """Step 5 for one row, if it has a filter. For any other row, `choose` applies the temperature."""
    wait_for_inputs()
    row = tl.program_id(0).to(tl.int64)
    if row >= tl.load(count):
        return
    record = records + tl.load(sequences + tl.load(row_tokens + row)) * RECORD_WORDS
    temperature = setting(record, "temperature")
    if (tl.load(targets + row) >= 0) | (temperature == 0) | ~is_truncated(record, vocab_size):
        return
    scores, peak = all_scores + row * (SLICES + 1) * SLICE, find_peak(peaks, row, SLICES, SLICES_BLOCK)
    min_p, top_k = setting(record, "min_p"), setting(record, "top_k")
    for part in tl.range(SLICES, loop_unroll_factor=4):
        places = scores + part * SLICE + tl.arange(0, SLICE)
        block = apply_temperature(tl.load(places), peak, temperature)
        tl.store(places, tl.where(tl.exp(block) >= min_p, block, -INF))
    tl.debug_barrier()

    # The best score is now 0, so top-k and top-p keep what is nearest to 0. A surprise is as far from the entropy
    # as its score is from the mean score, so typical-p keeps what is nearest to that.
    for turn in range(3):
        by_mass = turn > 0
        share = tl.where(turn == 1, setting(record, "top_p"), setting(record, "typical_p"))
        if tl.where(by_mass, share < 1, (top_k > 0) & (top_k < vocab_size)):
            center, limit = 0.0, top_k.to(tl.float32)
            if by_mass:
                mass, mean = _moments(scores, SLICES)
                center, limit = tl.where(turn == 2, mean, 0.0), share * mass
            _keep_nearest(scores, center, limit, by_mass, SLICES)
