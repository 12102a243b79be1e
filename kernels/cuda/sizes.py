"""The sizes that decide the GPU's bits, and the memory that its ops take."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

import torch

from lockstep.kernels.blocks import BlockType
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


@dataclass(frozen=True)
class BlockLayout:
    """A block type, as `block_packing.py` lays it out. Kernels take it as a constant."""

    bits: int  # of a code, in the weight's `data`
    high_bits: int
    zero: int
    table: int  # 16 levels, each plus 128 in a byte; or 0
    group: int
    offsets: bool
    bfloat16: bool  # the scales' type, if not float16
    spans: int  # that have `scale_words` between them
    scale_words: int

    @staticmethod
    @cache
    def of(type: BlockType) -> "BlockLayout":
        form = type.form
        spans = ceil_div(form.size, WORD_SPAN)
        return BlockLayout(
            bits=form.bits // 4 * 4,
            high_bits=form.bits % 4,
            zero=form.zero,
            table=int.from_bytes([level + 128 for level in form.table or ()], "little"),
            group=form.group,
            offsets=form.offsets,
            bfloat16=type == BlockType.MXFP4,
            spans=spans,
            scale_words=spans + (form.two_level or form.offsets),
        )

    def tensors(self, rows: int, inputs: int, padded_inputs: int) -> list[tuple[tuple[int, ...], torch.dtype]]:
        """The codes, their high bits and the scales."""
        spans = ceil_div(inputs, WORD_SPAN)
        return [
            ((rows, padded_inputs * self.bits // 32), torch.int32),
            ((spans * bool(self.high_bits), rows, WORD_SPAN // 8), torch.int16 if self.high_bits == 2 else torch.uint8),
            ((spans // self.spans * self.scale_words, rows), torch.int32),
        ]


def packed_bytes(rows: int, inputs: int, format: WeightFormat) -> int:
    height, width = stored_shape(rows, inputs)
    if format.blocks:
        return _total_bytes(BlockLayout.of(format.blocks.type).tensors(height, inputs, width))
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
    return _total_bytes(scratch_layout(extent).values())


def _total_bytes(tensors: Iterable[tuple[tuple[int, ...], torch.dtype]]) -> int:
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in tensors)
