"""The bundles of tensors and sizes that ops take."""

from dataclasses import dataclass

import torch
from torch import Tensor

BLOCK_TOKENS = 16
FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)


@dataclass(frozen=True)
class Weight:
    """A matrix, or one for each expert, as `Ops.pack` laid it out. Only that backend reads `data` and `scales`."""

    data: Tensor
    scales: Tensor | None
    out_features: int
    in_features: int
    scale_block: int | None = None
    num_experts: int | None = None


@dataclass(frozen=True)
class Heads:
    """A rank's attention heads. Its query head h reads its KV head (h + offset) // group."""

    query: int
    kv: int
    dim: int  # even, and at most 256
    group: int  # query heads a KV head, in the whole model
    offset: int = 0  # how many heads of the first group belong to earlier ranks


@dataclass(frozen=True)
class KvCache:
    """One layer's keys (index 0 of the third dimension) and values. The order within a block is the backend's.

    An fp8 cache has a scale for each token and head: the largest magnitude over the type's largest value.
    """

    data: Tensor  # [blocks, kv heads, 2, BLOCK_TOKENS * dim]; a 16-bit float, float32 or fp8
    scales: Tensor | None = None  # float32 [blocks, kv heads, 2, BLOCK_TOKENS]


@dataclass(frozen=True)
class Batch:
    """A step's tokens: one run of consecutive positions from each sequence. All int32."""

    num_tokens: Tensor  # [1]; the rest are padding
    num_sequences: Tensor  # [1]; likewise
    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    sequences: Tensor  # [tokens]: the sequence that each belongs to
    query_starts: Tensor  # [sequences + 1]: where each sequence's tokens start, and the last one's end
    block_tables: Tensor  # [sequences, blocks]; entries past a sequence's end may be stale


@dataclass(frozen=True)
class LogitRows:
    """What to do with each row of the logits buffer. All int32 but `bias_values`."""

    count: Tensor  # [1]; the rest are padding
    tokens: Tensor  # [rows]: the batch token that the row follows
    targets: Tensor  # [rows]: the id to score, or -1 to sample
    masked: Tensor  # [rows]: 1 if the same row of `masks` applies
    masks: Tensor  # [rows, ceil(vocab / 32)]: bit id % 32 of word id // 32 allows a token
    records: Tensor  # [sequences, RECORD_WORDS]: see `sampling.RECORD`
    bias_starts: Tensor  # [sequences + 1], into the next two
    bias_ids: Tensor  # distinct within a sequence
    bias_values: Tensor  # float32


@dataclass(frozen=True)
class Choices:
    """The sampler's output. Top lists are best first, ties to the lower id, and filled up with id -1."""

    token_ids: Tensor  # int32 [rows]
    logprobs: Tensor  # float32 [rows]
    top_ids: Tensor  # int32 [rows, n]
    top_logprobs: Tensor  # float32 [rows, n]


@dataclass(frozen=True)
class Extent:
    """The largest step that a rank will run: what a backend sizes its scratch memory by."""

    tokens: int
    sequences: int
    logit_rows: int
    positions: int
    heads: Heads
    features: int  # the widest input or output of a layer's matrix
    vocab_size: int
    num_experts: int = 0
    experts_per_token: int = 0
