"""The bundles of tensors and sizes that ops take. `ops/__init__.py` explains the annotations."""

import enum
import math
from dataclasses import dataclass, replace
from typing import Annotated, Any

import torch
from torch import Tensor

from lockstep.kernels.blocks import FP4_VALUES as FP4_VALUES
from lockstep.kernels.blocks import BlockType
from lockstep.proto.sampling import BLOCK_TOKENS as BLOCK_TOKENS

MAX_HEAD_DIM = 512
SWIGLU_ALPHA, SWIGLU_LIMIT = 1.702, 7.0
LEAST_LENGTH = 1e-12
MAX_KEY_DIM, MAX_TAPS = 256, 8  # of a recurrent layer
MAX_INDEX_HEADS, MAX_INDEX_DIM, INDEX_RATIOS, INDEX_AXES = 64, 256, (2, 4, 8), 3  # of an indexer
FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
# The types of KV cache that hold codes, and the largest code of each.
KV_CODES = {torch.int16: 32767.0, **{dtype: torch.finfo(dtype).max for dtype in FP8_DTYPES}}

Count = Annotated[Tensor, "i32[1]"]  # of live rows; the rest are padding


class Activation(enum.IntEnum):
    """What a matmul applies to its product. The gated ones halve its width: its rows are gate, then up."""

    NONE = 0
    RELU = 1
    GELU = 2
    GELU_TANH = 3
    QUICK_GELU = 4  # x * sigmoid(SWIGLU_ALPHA * x)
    RELU_SQUARED = 5
    SWIGLU = 6  # silu(gate) * up
    GEGLU = 7
    GEGLU_TANH = 8
    CLAMPED_SWIGLU = 9  # g * sigmoid(SWIGLU_ALPHA * g) * (u + 1): g is at most SWIGLU_LIMIT, and u within it

    @property
    def gated(self) -> bool:
        return self >= Activation.SWIGLU


@dataclass(frozen=True)
class Grouping:
    """Of 4-bit codes. One stands for (code - its group's zero point) or FP4_VALUES[code], times its group's scale."""

    size: int  # a multiple of 16, as a row's length is; the last group may be shorter
    fp4: bool = False
    reordered: bool = False  # the inputs are permuted first


@dataclass(frozen=True)
class Blocking:
    """Rows of GGML's blocks, byte for byte as a GGUF file has them. `blocks.py` says what they mean."""

    type: BlockType
    reordered: bool = False  # the inputs are permuted first


@dataclass(frozen=True)
class WeightFormat:
    """How a matrix is kept: as floats, as codes that float32 scales multiply, or as blocks with their own scales."""

    dtype: torch.dtype  # uint8 holds blocks, or two 4-bit codes, the earlier one in its low half
    scaled: bool = False
    scale_block: int | None = None  # the inputs that share a scale; None is a whole row
    codes: torch.dtype | None = None  # the integers that the CPU turns the floats into: see `integer.py`
    groups: Grouping | None = None
    blocks: Blocking | None = None

    @classmethod
    def of_blocks(cls, type: BlockType, reordered: bool = False) -> "WeightFormat":
        return cls(torch.uint8, blocks=Blocking(type, reordered))

    def row_length(self, in_features: int) -> int:
        if self.blocks:
            return in_features // self.blocks.type.form.size * self.blocks.type.form.bytes
        return in_features // 2 if self.groups else in_features

    def scales_per_row(self, in_features: int) -> int:
        return -(-in_features // (self.scale_block or in_features)) if self.scaled else 0

    def groups_per_row(self, in_features: int) -> int:
        return -(-in_features // self.groups.size) if self.groups else 0

    def group_bytes_per_row(self, in_features: int) -> int:
        return self.groups_per_row(in_features) * (2 if self.groups and self.groups.fp4 else 3)

    def bytes_per_input(self) -> int:
        """For an equalizer or a place in the order."""
        return 4 * bool(self.codes or any(each and each.reordered for each in (self.groups, self.blocks)))


@dataclass(frozen=True)
class Matrix:
    """A weight on the host. With experts, every tensor has one more dimension, in front."""

    values: Tensor  # [out, format.row_length(in)]
    format: WeightFormat
    scales: Tensor | None = None  # float32 [out, format.scales_per_row(in)]
    equalizers: Tensor | None = None  # float32 [in], with `format.codes`
    group_scales: Tensor | None = None  # float16 [out, groups], below 512
    zeros: Tensor | None = None  # uint8 [out, groups], up to 16
    order: Tensor | None = None  # int32 [in]: the input that each column of codes multiplies

    @classmethod
    def of(cls, values: Tensor, scales: Tensor | None = None, scale_block: int | None = None) -> "Matrix":
        return cls(values, WeightFormat(values.dtype, scales is not None, scale_block), scales)

    @property
    def num_experts(self) -> int | None:
        return len(self.values) if self.values.dim() == 3 else None

    @property
    def rows(self) -> int:
        return self.values.shape[-2]

    @property
    def in_features(self) -> int:
        if blocks := self.format.blocks:
            return self.values.shape[-1] // blocks.type.form.bytes * blocks.type.form.size
        return self.values.shape[-1] * (2 if self.format.groups else 1)

    def nibbles(self) -> Tensor:
        """[..., out, in]: a byte for each 4-bit code."""
        return torch.stack([self.values & 15, self.values >> 4], dim=-1).flatten(-2)


@dataclass(frozen=True)
class Weight:
    """A matrix, or one for each expert, as `Ops.pack` laid it out. Only that backend reads its tensors."""

    data: Tensor
    scales: Tensor | None
    out_features: int  # the width that a matmul writes
    in_features: int
    scale_block: int | None = None
    num_experts: int | None = None
    activation: Activation = Activation.NONE
    equalizers: Tensor | None = None
    group_size: int | None = None
    fp4: bool = False
    order: Tensor | None = None
    groups: Tensor | None = None  # their scales and zero points, unless the backend keeps those among the codes
    block_type: BlockType | None = None

    @classmethod
    def holding(cls, matrix: Matrix, activation: Activation, data: Tensor, **tensors: Any) -> "Weight":
        groups = matrix.format.groups
        return cls(
            data,
            out_features=matrix.rows // (1 + activation.gated),
            in_features=matrix.in_features,
            scale_block=matrix.format.scale_block,
            num_experts=matrix.num_experts,
            activation=activation,
            group_size=groups.size if groups else None,
            fp4=bool(groups and groups.fp4),
            block_type=matrix.format.blocks.type if matrix.format.blocks else None,
            **{"scales": None} | tensors,
        )

    def of_expert(self, index: int) -> "Weight":
        """A view of one expert of an unquantized weight."""
        return replace(self, data=self.data.chunk(self.num_experts or 1)[index], num_experts=1)

    @property
    def gated(self) -> bool:
        return self.activation.gated

    @property
    def rows(self) -> int:
        return self.out_features * (1 + self.gated)


class NormKind(enum.IntEnum):
    NONE = 0
    RMS = 1
    LAYER = 2  # subtracts the mean first


@dataclass(frozen=True)
class Norm:
    """Normalizes, then applies its weight and bias. The default one only copies."""

    kind: NormKind = NormKind.NONE
    eps: float = 0.0
    weight: Annotated[Tensor | None, "f32[N]"] = None
    bias: Annotated[Tensor | None, "f32[N]"] = None


@dataclass(frozen=True)
class Heads:
    """A rank's attention heads. Its query head h reads its KV head (h + offset) // group."""

    query: int
    kv: Annotated[int, "kv == (query - 1 + offset) // group + 1"]
    dim: Annotated[int, "dim % 2 == 0 and 0 < dim <= MAX_HEAD_DIM"]
    group: int  # query heads a KV head, in the whole model
    offset: Annotated[int, "0 <= offset < group"] = 0  # how many heads of the first group belong to earlier ranks


@dataclass(frozen=True)
class Scoring:
    """How a query's dot product with a key becomes a score, in the order of the fields."""

    scale: Annotated[float | None, "scale > 0"] = None  # None is dim ** -0.5
    cap: Annotated[float | None, "cap > 0"] = None  # cap * tanh(score / cap)
    slopes: Annotated[Tensor | None, "f32[heads.query]"] = None  # ALiBi: lost for each position that the key lies back
    sinks: Annotated[Tensor | None, "f32[heads.query]"] = None  # one more score in the softmax, which has no value


PLAIN_SCORING = Scoring()


@dataclass(frozen=True)
class Axes:
    """Rope on several axes: a token has a position on each, and each pair of a head's dimensions turns by one of them.

    Pair i of token t takes its cosine and sine from the rotary table's row `position + shifts[t, of_pairs[i]]`. Shifts
    of zero give the bits of plain rope.
    """

    shifts: Annotated[Tensor | None, "i32[T, A]", "of_pairs is not None"] = None
    of_pairs: Annotated[Tensor | None, "i32[R // 2]", "shifts is not None"] = None  # each below A


ONE_AXIS = Axes()


@dataclass(frozen=True)
class KvCache:
    """One layer's keys (index 0 of the third dimension) and values. The order within a block is the backend's.

    A cache of codes has a scale for each token and head: the largest magnitude over the largest code. An int16
    scale is then refitted to its codes by least squares, which leaves no error along the vector itself. That is where
    error costs most, since the queries that give a key weight point its way.

    Equalizers are powers of two that bring a head's channels to like sizes. Keys and values are stored times them.
    `rope_and_store` divides the queries by those of the keys, and `attention` its output by those of the values.

    The CPU takes codes or float32. A GPU takes floats or fp8, and no equalizers.
    """

    data: Annotated[
        Tensor, "kv[B, heads.kv, 2, BLOCK_TOKENS * heads.dim]", "(scales is not None) == (data.dtype in KV_CODES)"
    ]
    scales: Annotated[Tensor | None, "f32[B, heads.kv, 2, BLOCK_TOKENS]"] = None
    equalizers: Annotated[Tensor | None, "f32[heads.kv, 2, heads.dim]"] = None
    key_run: Annotated[int, "BLOCK_TOKENS % key_run == 0"] = BLOCK_TOKENS  # the tokens that are always read together


@dataclass(frozen=True)
class Indexer:
    """Of sparse attention. Its query heads score one key for each `ratio` tokens, and `top_k` such groups are read."""

    num_heads: Annotated[int, "0 < num_heads <= MAX_INDEX_HEADS"]
    dim: Annotated[int, "0 < dim <= MAX_INDEX_DIM"]
    ratio: Annotated[int, "ratio in INDEX_RATIOS"]
    top_k: Annotated[int, "top_k > 0"]

    @property
    def dense_positions(self) -> int:
        """So many of a sequence's first tokens attend to all before them."""
        return (self.top_k + 1) * self.ratio - 1


@dataclass(frozen=True)
class DeltaHeads:
    """A rank's heads of a Gated DeltaNet layer. Its value head h reads its query and key head (h + offset) // group."""

    value: int
    key: Annotated[int, "key == (value - 1 + offset) // group + 1"]
    key_dim: Annotated[int, "0 < key_dim <= MAX_KEY_DIM"]
    value_dim: int
    group: int
    offset: Annotated[int, "0 <= offset < group"] = 0

    @property
    def channels(self) -> int:
        """The query heads, the key heads, then the value heads."""
        return 2 * self.key * self.key_dim + self.value * self.value_dim


@dataclass(frozen=True)
class MambaHeads:
    """A rank's heads of a Mamba-2 layer. Its head h reads the B and C of its group (h + offset) // group."""

    count: int
    num_groups: Annotated[int, "num_groups == (count - 1 + offset) // group + 1"]
    dim: Annotated[int, "0 < dim <= MAX_KEY_DIM"]
    state_dim: Annotated[int, "0 < state_dim <= MAX_KEY_DIM"]
    group: int
    offset: Annotated[int, "0 <= offset < group"] = 0
    min_step: float = 0.0
    max_step: Annotated[float, "0 <= min_step <= max_step"] = math.inf

    @property
    def width(self) -> int:
        return self.count * self.dim

    @property
    def channels(self) -> int:
        """The heads, each group's B, then each group's C."""
        return self.width + 2 * self.num_groups * self.state_dim


@dataclass(frozen=True)
class StateSlots:
    """The entries of a pool of recurrent states that a step uses, counting from 1.

    A sequence may write the slot that it reads. It writes no slot twice, and none that another sequence uses.
    """

    sources: Annotated[Tensor, "i32[_]"]  # for each sequence, its state before the step; 0 is all zeros
    targets: Annotated[Tensor, "i32[_]"]  # for each token, what gets the state after it; 0 is nothing


@dataclass(frozen=True, kw_only=True)
class Batch:
    """A step's tokens: one run of consecutive positions from each sequence."""

    token_ids: Annotated[Tensor, "i32[T]"]
    positions: Annotated[Tensor, "i32[T]"]
    sequences: Annotated[Tensor, "i32[T]"]  # the one that each token belongs to
    block_tables: Annotated[Tensor, "i32[_]"]  # every sequence's, end to end
    table_starts: Annotated[Tensor, "i32[S]"]
    query_starts: Annotated[Tensor, "i32[S + 1]"]  # where each sequence's tokens start, and the last one's end
    num_tokens: Count
    num_sequences: Count


@dataclass(frozen=True)
class Runs:
    """An encoder's inputs: each is a run of rows, which may be empty. Rows past the last run are padding."""

    starts: Annotated[Tensor, "i32[_]"]  # where each run starts, and the last one's end
    count: Count


class Pooling(enum.IntEnum):
    FIRST = 0
    LAST = 1
    MEAN = 2
    MAX = 3
    MEAN_SQRT_LENGTH = 4  # the sum over the square root of the number of rows
    WEIGHTED_MEAN = 5  # a row weighs its place in the run, counting from 1


@dataclass(frozen=True)
class LogitRows:
    """What to do with each row of the logits buffer."""

    tokens: Annotated[Tensor, "i32[R]"]  # the batch token that the row follows
    targets: Annotated[Tensor, "i32[R]"]  # the id to score, or -1 to sample
    masked: Annotated[Tensor, "i32[R]"]  # which of `masks` applies, counting from 1; or 0
    masks: Annotated[Tensor, "i32[_, (V + 31) // 32]"]  # bit id % 32 of word id // 32 allows a token
    records: Annotated[Tensor, "i32[Q, RECORD_WORDS]"]  # one per sequence: see `sampling.RECORD`
    bias_starts: Annotated[Tensor, "i32[Q + 1]"]  # into the next two
    bias_ids: Annotated[Tensor, "i32[B]"]  # distinct within a sequence
    bias_values: Annotated[Tensor, "f32[B]"]
    count: Count


@dataclass(frozen=True)
class Choices:
    """The sampler's output. Top logprobs are best first, ties to the lower id, and filled up with id -1."""

    token_ids: Annotated[Tensor, "i32[R]"]
    logprobs: Annotated[Tensor, "f32[R]"]
    top_ids: Annotated[Tensor, "i32[R, N]"]
    top_logprobs: Annotated[Tensor, "f32[R, N]"]


@dataclass(frozen=True)
class Extent:
    """The largest step that a rank will run: what a backend sizes its scratch memory by."""

    tokens: int
    sequences: int
    logit_rows: int
    positions: int
    heads: Heads
    features: int  # the widest input of a matrix, or the most experts
    vocab_size: int
    num_experts: int = 0
    experts_per_token: int = 0
