"""How many GPUs a model needs, for the error of a launch that has too few."""

from bisect import bisect_left
from collections.abc import Callable

from lockstep.proto.runtime.errors import StartupError

MOST_SHARDS = 64


def fewest_shards(first: int, fits: Callable[[int], bool]) -> int | None:
    """From `first` on. `fits` builds every rank, so few counts are tried. It raises if the model has too few heads."""

    def ends_search(count: int) -> bool:
        try:
            return fits(count)
        except StartupError:
            too_many.add(count)
            return True

    too_many, stride = set[int](), 1
    while counts := range(first, MOST_SHARDS + 1)[:stride]:
        if ends_search(counts[-1]):
            found = counts[bisect_left(counts[:-1], True, key=ends_search)]
            return None if found in too_many else found
        first, stride = counts.stop, 2 * stride
    return None
