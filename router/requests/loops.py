"""Notices an output that has begun to repeat itself."""

from collections.abc import Sequence

from lockstep.router.requests.request import Loop


class LoopWatch:
    def __init__(self, loop: Loop) -> None:
        self._repeats = loop.count - 1
        self._runs = dict.fromkeys(loop.sizes, 0)  # how many of the last tokens equal the one so many before them

    def found(self, ids: Sequence[int]) -> bool:
        """Call it after each token."""
        self._runs = {
            size: run + 1 if size < len(ids) and ids[-1] == ids[-1 - size] else 0 for size, run in self._runs.items()
        }
        return any(run >= size * self._repeats for size, run in self._runs.items())
