"""Which output columns each rank computes. Every weight is split by output, so no sum crosses ranks."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

from torch import Tensor

from lockstep.proto.runtime.errors import StartupError

PANEL_COLUMNS = 32  # the kernels' tiles are whole on multiples of this


@dataclass(frozen=True)
class Split:
    """Heads or columns, dealt to the ranks in order."""

    cuts: tuple[int, ...]  # where each rank's part starts, and the last one's ends
    rank: int

    @property
    def total(self) -> int:
        return self.cuts[-1]

    @property
    def own(self) -> range:
        return range(self.cuts[self.rank], self.cuts[self.rank + 1])

    @property
    def widest(self) -> int:
        return max(stop - start for start, stop in pairwise(self.cuts))

    def times(self, size: int) -> "Split":
        return Split(tuple(cut * size for cut in self.cuts), self.rank)


Gather = Callable[[Tensor, Split, Tensor], None]  # (buffer, split, live): see `devices/collectives.py`


@dataclass(frozen=True)
class Partition:
    rank: int = 0
    world_size: int = 1

    def evenly(self, count: int, what: str) -> Split:
        if self.world_size > count:
            raise StartupError(
                f"the model has {count} {what}, too few for {self.world_size} shards; "
                f"pass --num-shard {count} or less, or use --num-replicas"
            )
        return Split(even_cuts(count, self.world_size), self.rank)

    def columns(self, width: int, what: str = "hidden columns") -> Split:
        """Cut between whole panels where there are enough to go round."""
        unit = PANEL_COLUMNS
        while unit > 1 and width // unit < self.world_size:
            unit //= 2
        panels = self.evenly(-(-width // unit), what)
        return Split(tuple(min(cut * unit, width) for cut in panels.cuts), self.rank)


def even_cuts(count: int, parts: int) -> tuple[int, ...]:
    """The earlier parts take the remainder."""
    size, extra = divmod(count, parts)
    return tuple(index * size + min(index, extra) for index in range(parts + 1))


def groups_of(heads: range, size: int) -> range:
    """The groups that these heads belong to. A group that is cut is held by each rank that has a part."""
    return range(heads.start // size, (heads.stop - 1) // size + 1)


def scaled(indices: range, size: int, offset: int = 0) -> range:
    """The columns of these heads, in a row where the first head starts at `offset`."""
    return range(offset + indices.start * size, offset + indices.stop * size)


def columns_of(x: Tensor, columns: range) -> Tensor:
    return x[..., columns.start : columns.stop]
