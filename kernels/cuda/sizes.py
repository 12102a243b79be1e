"""The sizes that decide the GPU's bits, and the memory that its ops take."""

import math

import torch

from lockstep.kernels.layouts import Extent, WeightFormat

# Changing any of these three changes results. Nothing that follows the batch or the shard count may touch them.
PANEL = 64  # weights are stored as squares of this side, and a product takes one square's inputs at a time
PRODUCT_SPLIT = 2048  # inputs that are summed on their own before the sums are added in order
ATTENTION_SPLIT = 512  # likewise for positions

# These only bound how much work is spread over more programs, which needs room for the parts.
PRODUCT_PARTIALS = 8 * 2**20
PRODUCT_TICKETS = 1024
SPREAD_TOKENS = 256
ATTENTION_PARTIALS = 64 * 2**20
SAMPLER_PROGRAMS = 128


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def packed_bytes(out_features: int, in_features: int, format: WeightFormat) -> int:
    elements = ceil_div(out_features, PANEL) * ceil_div(in_features, PANEL) * PANEL**2
    return elements * format.dtype.itemsize + 4 * out_features * format.scales_per_row(in_features)


def attention_splits(extent: Extent) -> int:
    return ceil_div(extent.positions, ATTENTION_SPLIT)


def spread_tokens(extent: Extent) -> int:
    """Sequences that end within this many tokens of a step's start have their splits attended to in parallel."""
    token_floats = extent.heads.query * attention_splits(extent) * (extent.heads.dim + 2)
    return min(extent.tokens, SPREAD_TOKENS, max(1, ATTENTION_PARTIALS // token_floats))


def scratch_layout(extent: Extent) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    parts = spread_tokens(extent) * extent.heads.query * attention_splits(extent)
    routed_rows = max(extent.tokens, extent.logit_rows) * max(extent.experts_per_token, 1)
    return {
        "product_partials": ((PRODUCT_PARTIALS,), torch.float32),
        "product_tickets": ((PRODUCT_TICKETS,), torch.int32),
        "gate_up": ((routed_rows * extent.features,), torch.float32),
        "attention_sums": ((parts, extent.heads.dim), torch.float32),
        "attention_stats": ((parts, 2), torch.float32),
        "expert_members": ((extent.num_experts, max(extent.tokens, extent.logit_rows)), torch.int32),
        "expert_counts": ((extent.num_experts,), torch.int32),
        "sampler_rows": ((min(extent.logit_rows, SAMPLER_PROGRAMS), 2, extent.vocab_size), torch.float32),
    }


def scratch_bytes(extent: Extent) -> int:
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in scratch_layout(extent).values())
