"""The memory that requests hold in the router: parsed bodies, prompts, grammars and answers not yet delivered.

Each has a limit of its own, but `n`, top lists and a crowd multiply them. The ledger bounds their sum.
"""

from collections.abc import Callable

from lockstep.router import limits
from lockstep.router.errors import InvalidRequest, Overloaded, RequestError

_ASK_FOR_LESS = "ask for fewer choices, tokens or logprobs at once"


class Ledger:
    """Newcomers may fill three quarters of it. The rest is for the answers under way to grow into."""

    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self.held_bytes = 0
        self._holds: set[Hold] = set()

    def take(self, size: int) -> "Hold":
        """Small requests are never refused, so they go on while large ones are. Connections bound their number."""
        room = self.limit_bytes * 3 // 4
        if size > room:  # no retry would help
            raise InvalidRequest(
                f"the request would hold {_mib(size)} in the server, and the limit is {_mib(room)}; "
                f"send less, or {_ASK_FOR_LESS}"
            )
        if size > limits.SMALL_HOLD_BYTES and self.held_bytes + size > room:
            raise Overloaded(f": the requests in flight hold all of the {_mib(room)} that they may")
        hold = Hold(self, size)
        self._holds.add(hold)
        self.held_bytes += size
        return hold

    def grow(self, hold: "Hold", size: int) -> None:
        """Past the limit, the largest answer is given up, whichever grew."""
        hold.size += size
        self.held_bytes += size
        if self.held_bytes > self.limit_bytes:
            largest = max((each for each in self._holds if each.users), key=lambda each: each.size)
            cause = f": the answers in flight outgrew {_mib(self.limit_bytes)}, and this was the largest; "
            for evict in list(largest.users):
                evict(Overloaded(cause + _ASK_FOR_LESS))

    def release(self, hold: "Hold") -> None:
        """Safe to repeat."""
        if hold in self._holds:
            self._holds.remove(hold)
            self.held_bytes -= hold.size


class Hold:
    """One call's entry. If it has users, it can be evicted, and it lasts until the last of them leaves."""

    def __init__(self, ledger: Ledger, size: int) -> None:
        self.size = size
        self.users: set[Callable[[RequestError], None]] = set()  # called to evict: each frees its part and leaves
        self._ledger = ledger

    def grow(self, size: int) -> None:
        self._ledger.grow(self, size)

    def leave(self, user: Callable[[RequestError], None]) -> None:
        self.users.discard(user)
        if not self.users:
            self.release()

    def release(self) -> None:
        self._ledger.release(self)


def _mib(size: int) -> str:
    return f"{size / 2**20:.0f} MiB"
