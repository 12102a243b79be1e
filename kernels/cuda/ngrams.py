"""The kernel that finds each token's n-grams."""

# Triton reads an annotation as an order to specialize, so kernels annotate only their constants.
# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from lockstep.kernels.cuda.overlap import wait_for_inputs
from lockstep.kernels.cuda.rowwise import BLOCK_TOKENS, find_blocks


@triton.jit
def recent_tokens(
    token_ids, positions, sequences, block_tables, table_starts, query_starts, live, cache, out, boundary,
    LONGEST: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Tokens of this step are read from the batch, since other programs may not have stored them yet."""
    wait_for_inputs()
    tokens = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = tokens < tl.load(live)
    ids, position = tl.load(token_ids + tokens, mask=mask, other=0), tl.load(positions + tokens, mask=mask, other=0)
    sequence = tl.load(sequences + tokens, mask=mask, other=0)
    first = tl.load(query_starts + sequence, mask=mask, other=0)
    blocks = find_blocks(block_tables, table_starts, sequence, position, mask)
    tl.store(cache + blocks * BLOCK_TOKENS + position % BLOCK_TOKENS, ids, mask=mask)
    tl.store(out + tokens * LONGEST, ids, mask=mask)
    going = mask
    for back in tl.static_range(1, LONGEST):
        going &= position >= back
        cached = going & (tokens - back < first)
        blocks = find_blocks(block_tables, table_starts, sequence, position - back, cached)
        earlier = tl.load(cache + blocks * BLOCK_TOKENS + (position - back) % BLOCK_TOKENS, mask=cached, other=0)
        earlier += tl.load(token_ids + tokens - back, mask=going & ~cached, other=0)
        going &= earlier != boundary
        tl.store(out + tokens * LONGEST + back, tl.where(going, earlier, boundary), mask=mask)
