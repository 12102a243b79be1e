"""A job's pictures: the units that the tower encodes, and where in the prompt their rows go."""

from dataclasses import dataclass, field


@dataclass(frozen=True, eq=False, slots=True, kw_only=True)
class Unit:
    """A tile, or a whole picture where the tower takes any size. It is the tower's unit of work and of caching."""

    pixels: bytes = field(repr=False)  # uint8 RGB [height, width, 3], after the family's own resizing
    height: int
    width: int
    rows: int  # that the tower gives for it, each of which stands in for one token's embedding
    digest: bytes  # SHA-256 of its pixels, its shape and the processor's settings


@dataclass(frozen=True, eq=False, slots=True)
class Placement:
    """One appearance of a unit in a prompt."""

    unit: Unit
    runs: tuple[range, ...]  # the positions that take its rows, in order. Text tokens may lie between two runs
    bidirectional: bool = False  # each token from `start` to `stop` attends to all the others; text follows it
    # Where rope has three axes: its rows form a grid this wide, in one run, and the token in line y and column x is at
    # (p, p + y, p + x). The next token is at p plus the grid's longer side.
    grid_width: int = 0

    @property
    def start(self) -> int:
        return self.runs[0].start

    @property
    def stop(self) -> int:
        return self.runs[-1].stop
