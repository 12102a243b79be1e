"""Routing tokens to experts, and summing what the experts give. A program works on one token."""

# Triton reads an annotation as an order to specialize, so kernels annotate only their constants.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from lockstep.kernels.cuda.overlap import wait_for_inputs


@triton.jit
def _in_kept_groups(ranks, GROUPS: tl.constexpr, KEPT: tl.constexpr, TOP: tl.constexpr, SIGMOID: tl.constexpr):
    """Of [groups, members], both padded with -inf. A padding group has a higher index, and so loses even a tie."""
    scores = tl.max(ranks, 1)
    if TOP == 2:
        members = tl.arange(0, ranks.shape[1])[None, :]
        first = tl.min(tl.where(ranks == scores[:, None], members, ranks.shape[1]), 1)
        second = tl.max(tl.where(members == first[:, None], -float("inf"), ranks), 1)
        if SIGMOID:
            scores += second
        else:
            peak = tl.max(scores, 0)
            scores = tl.exp(scores - peak) + tl.exp(second - peak)
    groups = tl.arange(0, ranks.shape[0])
    scores = tl.where((scores == scores) & (groups < GROUPS), scores, -float("inf"))
    own, other = scores[:, None], scores[None, :]
    ahead = (other > own) | ((other == own) & (groups[None, :] < groups[:, None]))
    return tl.broadcast_to(tl.sum(ahead.to(tl.int32), 1)[:, None], ranks.shape) < KEPT


@triton.jit(do_not_specialize=["logits_stride", "num_experts", "choices", "normalize"])
def route(
    logits, expert_ids, shares, live, logits_stride, num_experts, choices, normalize, bias, scales, eps, scale,
    SIGMOID: tl.constexpr, GROUPS: tl.constexpr, KEPT: tl.constexpr, TOP: tl.constexpr,
    GROUP_BLOCK: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Each group has GROUP_BLOCK of the BLOCK lanes. A lane without an expert has the index BLOCK."""
    wait_for_inputs()
    row = tl.program_id(0)
    if row < tl.load(live):
        experts = tl.arange(0, BLOCK)
        if GROUPS > 1:
            group, member, size = experts // GROUP_BLOCK, experts % GROUP_BLOCK, num_experts // GROUPS
            experts = tl.where((group < GROUPS) & (member < size), group * size + member, BLOCK)
        exists = experts < num_experts
        scores = tl.load(logits + row * logits_stride + experts, mask=exists, other=-float("inf"))
        if SIGMOID:
            weights = 1 / (1 + tl.exp(-scores))
            scores = tl.where(exists, weights, -float("inf"))
            if bias is not None:
                scores += tl.load(bias + experts, mask=exists, other=0.0)
        # Even a row of NaNs must name distinct experts that exist, since later kernels index by them.
        scores = tl.where(scores == scores, scores, -float("inf"))
        free = exists
        if GROUPS > 1:
            by_group = tl.reshape(scores, (BLOCK // GROUP_BLOCK, GROUP_BLOCK))
            free &= tl.reshape(_in_kept_groups(by_group, GROUPS, KEPT, TOP, SIGMOID), (BLOCK,))
        places = tl.full((BLOCK,), -1, tl.int32)
        for place in range(choices):
            best = tl.max(tl.where(free & (places < 0), scores, -float("inf")), 0)
            chosen = tl.min(tl.where(free & (places < 0) & (scores == best), experts, BLOCK), 0)
            places = tl.where(experts == chosen, place, places)
        counted = (places >= 0) | (normalize == 0)
        if not SIGMOID:
            weights = tl.exp(scores - tl.max(tl.where(counted, scores, -float("inf")), 0))
        total = tl.sum(tl.where(counted, weights, 0.0), 0)
        total = tl.where(normalize == 0, 1.0 if SIGMOID else total, total + eps)
        if scales is not None:
            weights *= tl.load(scales + experts, mask=places >= 0, other=0.0)
        tl.store(expert_ids + row * choices + places, experts, mask=places >= 0)
        tl.store(shares + row * choices + places, weights / total * scale, mask=places >= 0)


@triton.jit(do_not_specialize=["choices"])
def combine_experts(x, shares, out, live, x_stride, out_stride, width, choices, BLOCK: tl.constexpr):
    wait_for_inputs()
    row = tl.program_id(0).to(tl.int64)
    if row < tl.load(live):
        columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
        total = tl.zeros((BLOCK,), tl.float32)
        for choice in range(choices):
            pair = row * choices + choice
            total += tl.load(x + pair * x_stride + columns, mask=columns < width).to(tl.float32) * tl.load(
                shares + pair
            )
        tl.store(out + row * out_stride + columns, total, mask=columns < width)
