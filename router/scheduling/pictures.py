"""What a sequence's pictures mean for its tokens: their cache keys, what they attend to, and their rope positions."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import accumulate

from lockstep.router.scheduling.units import Placement


class Pictures:
    """Each method is about the tokens from `start` to `stop`, and takes no time over the placements outside them."""

    def __init__(self, placements: tuple[Placement, ...] = ()) -> None:
        self.placements = placements
        self.whole_tokens = max((each.stop - each.start for each in placements if each.bidirectional), default=0)
        self.has_axes = any(each.grid_width for each in placements)
        self._starts, self._stops = [each.start for each in placements], [each.stop for each in placements]
        self._shifts = list(accumulate(map(_shift_by, placements), initial=0))  # of the text before each, and the last

    def within(self, start: int, stop: int) -> tuple[Placement, ...]:
        if not self.placements or start >= stop:
            return ()
        return self.placements[bisect_right(self._stops, start) : bisect_left(self._starts, stop)]

    def mark(self, start: int, stop: int) -> bytes:
        """What tells them from the same token ids with other pictures, or none."""
        return b"".join([each.unit.digest + each.start.to_bytes(4) for each in self.within(start, stop)])

    def whole_around(self, position: int) -> Placement | None:
        """The bidirectional one that a chunk would cut by ending there."""
        cut = self.within(position, position + 1)
        return cut[0] if cut and cut[0].bidirectional and cut[0].start < position else None

    def lookaheads(self, start: int, stop: int) -> list[int]:
        """How many later tokens each attends to."""
        counts = [0] * (stop - start)
        for each in self.within(start, stop):
            if each.bidirectional:
                first = max(start, each.start)
                counts[first - start : each.stop - start] = reversed(range(each.stop - first))
        return counts

    def shifts(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """Each one's position in time, height and width, less its index."""
        for position in range(start, stop):
            passed = bisect_right(self._stops, position)
            shift = self._shifts[passed]
            ahead = self.placements[passed] if passed < len(self.placements) else None
            if ahead and ahead.grid_width and (row := position - ahead.start) >= 0:
                line, column = divmod(row, ahead.grid_width)
                yield shift - row, shift - row + line, shift - row + column
            else:
                yield shift, shift, shift


def _shift_by(placement: Placement) -> int:
    rows, width = placement.unit.rows, placement.grid_width
    return max(width, rows // width) - rows if width else 0


NO_PICTURES = Pictures()
