"""The router's one memory budget.

Bodies, prompts, grammars, output and unsent bytes each have a limit, but `n`, top logprobs and a crowd multiply them.
The budget bounds their sum.
"""

from collections.abc import Callable

from lockstep.router.errors import InvalidRequest, Overloaded, RequestError
from lockstep.router.limits import SMALL_REQUEST_BYTES

_ASK_FOR_LESS = "ask for fewer choices, tokens or logprobs at once"


class MemoryBudget:
    """Reservations may fill three quarters of it. The rest is for the answers under way to grow into."""

    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self.held_bytes = 0
        self.growing: set[Hold] = set()


class Hold:
    """The share of one request or connection. If it is evicted, `on_evict` must free what it grew by."""

    def __init__(self, budget: MemoryBudget) -> None:
        self._budget = budget
        self._reserved = 0
        self._grown = 0
        self._on_evict: Callable[[RequestError], None] | None = None

    def reserve(self, size: int) -> None:
        """For what can still be refused. Small requests never are, so they go on while large ones are turned away."""
        budget, total = self._budget, self._reserved + size
        room = budget.limit_bytes * 3 // 4
        if total > room:  # no retry would help
            raise InvalidRequest(
                f"the request would hold {_mib(total)} in the server, and the limit is {_mib(room)}; "
                f"send less, or {_ASK_FOR_LESS}"
            )
        if size > 0 and total > SMALL_REQUEST_BYTES and budget.held_bytes + size > room:
            raise Overloaded(f": the requests in flight hold all of the {_mib(room)} that they may")
        self._reserved = total
        budget.held_bytes += size

    def grow(self, size: int, on_evict: Callable[[RequestError], None]) -> None:
        """For what exists already. Past the limit, the hold that has grown most is evicted, whichever grew now."""
        budget = self._budget
        if not self._grown:
            self._on_evict = on_evict
            budget.growing.add(self)
        self._grown += size
        budget.held_bytes += size
        if budget.held_bytes > budget.limit_bytes:
            largest = max(budget.growing, key=lambda hold: hold._grown)
            cause = f": the answers in flight outgrew {_mib(budget.limit_bytes)}, and this was the largest; "
            if evict := largest._shrink():
                evict(Overloaded(cause + _ASK_FOR_LESS))

    def release(self) -> None:
        """Safe to repeat."""
        self._shrink()
        self._budget.held_bytes -= self._reserved
        self._reserved = 0

    def _shrink(self) -> Callable[[RequestError], None] | None:
        self._budget.growing.discard(self)
        self._budget.held_bytes -= self._grown
        on_evict, self._on_evict, self._grown = self._on_evict, None, 0
        return on_evict


def _mib(size: int) -> str:
    return f"{size / 2**20:.0f} MiB"
