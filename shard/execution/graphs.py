"""Which step sizes are captured, and which capture serves a step."""

from bisect import bisect_left
from collections.abc import Callable, Iterable

from lockstep.shard.execution.inputs import StepShape


def bucket_sizes(batch_sizes: Iterable[int], speculate: int, shape: StepShape) -> list[int]:
    """Token counts: each batch size that can occur, without drafts and with all of them."""
    sequences = {min(size, shape.sequences) for size in batch_sizes if size > 0}
    return sorted({min(size * rows, shape.tokens) for size in sequences for rows in (1, 1 + speculate)})


class Graphs:
    """Captured steps by their token count. A smaller step replays the next larger one, and the rest is padding."""

    def __init__(self, replays: dict[int, Callable[[], None]]) -> None:
        self.sizes = tuple(sorted(replays))
        self._replays = [*(replays[size] for size in self.sizes), None]

    def find(self, tokens: int) -> Callable[[], None] | None:
        return self._replays[bisect_left(self.sizes, tokens)]
