"""The sizes that decide the GPU's bits, and the memory that its ops take."""

import math

import torch

from lockstep.kernels.layouts import Extent, WeightFormat
from lockstep.proto.sampling import MAX_TOP_N

# Changing any of these changes results. Nothing that follows the batch or the shard count may touch them.
INPUT_GROUP = 128  # a weight's inputs are padded to a multiple of this. Summing further zeros changes nothing
ATTENTION_SPLIT = 512  # positions that are summed on their own, before the sums are folded in order
VOCABULARY_SLICE = 4096  # likewise for logits
STATE_COLUMNS = 8  # of a recurrent head, that one warp takes

ROW_GROUP = 64  # a weight's rows are padded to a multiple of this
GATE_ROWS = 8
WORD_SPAN = 64  # the inputs among which a word's codes are spread
SPREAD_TOKENS = 256  # a longer run of one sequence's tokens has tiles enough without spreading its splits
ATTENTION_PARTIAL_FLOATS = 32 * 2**20
SUMMARY_FIELDS = 6 + 2 * MAX_TOP_N  # what the sampler keeps of a slice


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def stored_shape(rows: int, inputs: int) -> tuple[int, int]:
    return rows + -rows % ROW_GROUP, inputs + -inputs % INPUT_GROUP


def packed_bytes(rows: int, inputs: int, format: WeightFormat) -> int:
    height, width = stored_shape(rows, inputs)
    scales = 4 * (format.scales_per_row(inputs) + format.groups_per_row(inputs))
    return height * (format.row_length(width) * format.dtype.itemsize + scales)


def attention_partials(extent: Extent) -> int:
    """How many (token, split) pairs of a step can be summed in parallel. A token takes one for each split it has."""
    most = min(extent.tokens, extent.sequences * SPREAD_TOKENS) * ceil_div(extent.positions, ATTENTION_SPLIT)
    return min(most, ATTENTION_PARTIAL_FLOATS // (extent.heads.query * extent.heads.dim))


def scratch_layout(extent: Extent) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    partials, heads, rows = attention_partials(extent), extent.heads, extent.logit_rows
    slices = ceil_div(extent.vocab_size, VOCABULARY_SLICE)
    return {
        "tickets": ((max(partials * heads.kv, rows),), torch.int32),  # zero between kernels
        "attention_sums": ((partials, heads.query, heads.dim), torch.float32),
        "attention_stats": ((partials, heads.query, 2), torch.float32),
        "expert_members": ((extent.num_experts, max(extent.tokens, rows)), torch.int32),
        "expert_counts": ((extent.num_experts,), torch.int32),
        "sampler_scores": ((rows, slices + 1, VOCABULARY_SLICE), torch.float32),
        "sampler_peaks": ((rows, slices), torch.float32),
        "sampler_summaries": ((rows, SUMMARY_FIELDS, slices), torch.float32),
    }


def scratch_bytes(extent: Extent) -> int:
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in scratch_layout(extent).values())
