"""Reads the indexer of Qwen4's sparse attention."""

from lockstep.kernels.layouts import INDEX_RATIOS, MAX_INDEX_DIM, MAX_INDEX_HEADS, Indexer
from lockstep.shard.model.blocks.attention import AttentionSpec
from lockstep.shard.model.blocks.sparse import SparseAttentionSpec
from lockstep.shard.model.families.reading import Config


def indexed(c: Config, attention: AttentionSpec) -> SparseAttentionSpec:
    c.require("indexer_kv_heads", 1)
    ratio, budget = c.integer("indexer_compress_ratio"), c.integer("indexer_budget")
    if ratio not in INDEX_RATIOS:
        raise c.invalid("indexer_compress_ratio", " or ".join(map(str, INDEX_RATIOS)))
    if budget % ratio:
        raise c.invalid("indexer_budget", f"a multiple of indexer_compress_ratio, {ratio}")
    heads = c.integer("indexer_n_heads", maximum=MAX_INDEX_HEADS)
    dim = c.integer("indexer_head_dim", minimum=attention.rotary_dim, maximum=MAX_INDEX_DIM)
    return SparseAttentionSpec(**vars(attention), indexer=Indexer(heads, dim, ratio, budget // ratio))
