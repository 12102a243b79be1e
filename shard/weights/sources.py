"""What a weight is made of: rows of the checkpoint's tensors. This is all that the loader and the planner are told."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Self

import torch

from lockstep.kernels.layouts import Activation, NormKind, WeightFormat

PackedBytes = Callable[[int, int, WeightFormat], int]


@dataclass(frozen=True)
class Rows:
    """Some of the outputs of one of the checkpoint's modules.

    For experts, the module has `{expert}` in its name, or else it holds them all, along its first dimension.
    """

    module: str
    total: int
    taken: range
    transposed: bool = False  # stored as [in, out]; only then may `taken` have a step
    either_way: bool = False  # it is transposed if its tensor's shape says so
    fallbacks: tuple["Rows", ...] = ()  # what stands in if the checkpoint lacks the module
    bias_module: str | None = None  # where the bias is, if not beside the weight
    tied: tuple[str, ...] = ()  # modules that it serves as too, so the checkpoint may hold them only as copies
    if_missing: str | None = field(default=None, compare=False)  # the remedy, where there is a likelier one than usual
    packed: bool = field(default=False, compare=False)  # stored in 4 bits, so the whole module is read at once
    sensitive: bool = field(default=False, compare=False)  # rounding it costs the most for its size

    @property
    def choices(self) -> tuple["Rows", ...]:
        return self, *self.fallbacks

    def of_expert(self, expert: int) -> str:
        return self.module.format(expert=expert)

    @property
    def rows(self) -> slice:
        return slice(self.taken.start, self.taken.stop, self.taken.step)


@dataclass(frozen=True)
class VectorSource:
    """Small tensors, each flattened, as float32 `(value + offset) * scale`. Several are stacked."""

    tensors: tuple[str, ...]
    shape: tuple[int, ...]  # as stored
    taken: tuple[range, ...] | None = None  # along the first dimension, end to end; None is all
    offset: float = 0.0
    scale: float = 1.0
    transposed: bool = False  # the first dimension goes last

    @property
    def size(self) -> int:
        return (sum(map(len, self.taken)) if self.taken else self.shape[0]) * math.prod(self.shape[1:])

    def num_bytes(self, packed_bytes: PackedBytes) -> int:
        return 4 * len(self.tensors) * self.size


@dataclass(frozen=True)
class NormSource:
    kind: NormKind
    eps: float
    weight: VectorSource
    bias: VectorSource | None = None

    def num_bytes(self, packed_bytes: PackedBytes) -> int:
        return sum(vector.num_bytes(packed_bytes) for vector in (self.weight, self.bias) if vector)


@dataclass(frozen=True)
class BoundsSource:
    """The scalars `{name}_min` and `{name}_max`, as `Ops.clamp` takes them."""

    name: str
    width: int

    def num_bytes(self, packed_bytes: PackedBytes) -> int:
        return 4 * 2 * self.width


@dataclass(frozen=True)
class NgramSource:
    """A table of n-gram embeddings, and the numbers of its hash. It is mapped, and takes no planned memory."""

    module: str
    longest: int  # n-gram
    heads: int
    width: int  # of a head
    head_rows: int  # roughly

    def num_bytes(self, packed_bytes: PackedBytes) -> int:
        return 0


@dataclass(frozen=True)
class MatrixSource:
    """Rows of several modules, end to end. With experts, each has these parts."""

    parts: tuple[Rows, ...]
    stored_width: int
    columns: range
    format: WeightFormat
    published: bool = False  # the checkpoint holds it in that format
    bias: bool = False
    activation: Activation = Activation.NONE
    num_experts: int | None = None

    @property
    def height(self) -> int:
        return (self.num_experts or 1) * sum(len(part.taken) for part in self.parts)

    @property
    def sensitive(self) -> bool:
        return any(part.sensitive for part in self.parts)

    def host_layout(self) -> dict[str, tuple[tuple[int, int], torch.dtype]]:
        """The tensors of its `Matrix` that a loader fills, with the experts' rows end to end."""
        format, width, groups = self.format, len(self.columns), self.format.groups
        layout = {
            "values": ((self.height, format.row_length(width)), format.dtype),
            "scales": ((self.height, format.scales_per_row(width)), torch.float32),
            "group_scales": ((self.height, format.groups_per_row(width)), torch.float16),
            "zeros": ((self.height, 0 if groups and groups.fp4 else format.groups_per_row(width)), torch.uint8),
        }
        return {name: (shape, dtype) for name, (shape, dtype) in layout.items() if shape[1]}

    def pieces(self) -> Iterator[tuple[Rows, int]]:
        """Each part of each expert, in order."""
        return ((part, expert) for expert in range(self.num_experts or 1) for part in self.parts)

    def num_bytes(self, packed_bytes: PackedBytes) -> int:
        copies = self.num_experts or 1
        packed = packed_bytes(self.height // copies, len(self.columns), self.format)
        return copies * (packed + len(self.columns) * self.format.bytes_per_input()) + 4 * self.height * self.bias


@dataclass(frozen=True, kw_only=True)
class HeadsSource(MatrixSource):
    """Its experts are heads, each cut from its own run of a module's rows. A published format does not survive that."""

    whole: MatrixSource  # those runs, end to end
    cut: range  # the rows that are taken of each
    turned: bool  # they become its columns
    equalizers: "LatentEqualizerSource | None" = None  # which divide the module's columns

    @classmethod
    def of(cls, whole: MatrixSource, heads: int, cut: range, turned: bool, format: WeightFormat) -> Self:
        height, width = (whole.stored_width, len(cut)) if turned else (len(cut), whole.stored_width)
        rows = Rows(whole.parts[0].module, height, range(height))
        return cls((rows,), width, range(width), format, num_experts=heads, whole=whole, cut=cut, turned=turned)


@dataclass(frozen=True)
class KvEqualizerSource:
    """What writes and reads a rank's keys and values: see `kv_equalizers.py`."""

    queries: MatrixSource  # the whole groups of its KV heads, whichever ranks hold them
    keys: MatrixSource
    values: MatrixSource
    output: MatrixSource  # whole
    query_gains: VectorSource | None  # these two, of norms after the projections: for one head, or for all
    key_gains: VectorSource | None
    dim: int
    rotary_dim: int
    interleaved: bool
    heads: range  # the rank's KV heads

    @property
    def matrices(self) -> tuple[MatrixSource, ...]:
        return self.queries, self.keys, self.values, self.output

    def num_bytes(self, packed_bytes: PackedBytes) -> int:
        return 4 * len(self.heads) * 2 * self.dim


@dataclass(frozen=True)
class LatentEqualizerSource:
    """Likewise for one part of a latent cache's row. The rotary key's loads as its equalizers.

    The latent's loads as its norm's gains times them. The heads' matrices are divided by them, so they cost nothing.
    """

    writer: MatrixSource
    reader: MatrixSource  # of all heads: the latent's columns, or else queries that end in the rotary dimensions
    num_heads: int
    gains: VectorSource | None = None  # only the latent has them
    interleaved: bool = False

    @property
    def matrices(self) -> tuple[MatrixSource, ...]:
        return self.writer, self.reader

    def num_bytes(self, packed_bytes: PackedBytes) -> int:
        return 4 * self.writer.height


EqualizerSource = KvEqualizerSource | LatentEqualizerSource
Source = VectorSource | NormSource | BoundsSource | NgramSource | MatrixSource | EqualizerSource
