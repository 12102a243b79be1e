"""What a weight is made of: rows of the checkpoint's tensors. This is all that the loader and the planner are told."""

from collections.abc import Callable
from dataclasses import dataclass

from lockstep.kernels.layouts import Activation, WeightFormat

PackedBytes = Callable[[int, int, WeightFormat], int]


@dataclass(frozen=True)
class Rows:
    """Some of the outputs of one of the checkpoint's modules."""

    module: str
    total: int
    taken: range
    fallback: str | None = None  # the module that stands in if the checkpoint lacks this one


@dataclass(frozen=True)
class VectorSource:
    """The float32 weights of norms, stacked if there are several."""

    modules: tuple[str, ...]
    size: int

    def num_bytes(self, packed_bytes: PackedBytes) -> int:
        return 4 * len(self.modules) * self.size


@dataclass(frozen=True)
class MatrixSource:
    """Rows of several modules, end to end: for experts, one expert's after another's."""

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
        return sum(len(part.taken) for part in self.parts)

    @property
    def scales_per_row(self) -> int:
        return self.format.scales_per_row(len(self.columns))

    def num_bytes(self, packed_bytes: PackedBytes) -> int:
        copies = self.num_experts or 1
        return (
            copies * packed_bytes(self.height // copies, len(self.columns), self.format) + 4 * self.height * self.bias
        )


Source = VectorSource | MatrixSource
