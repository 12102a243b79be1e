"""Sharing the event loop with work that cannot leave it."""

import asyncio
import time

_LEAST_PAUSE_S = 0.001


class Turns:
    """Parsing and writing large bodies gets two thirds of the loop at most, however many there are.

    A pause has to last: the loop accepts one connection per round, so a probe behind a crowd needs hundreds of rounds.
    """

    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        self._next_at = 0.0

    async def wait(self) -> None:
        """The caller's turn lasts until it next awaits."""
        async with self._lock:
            await asyncio.sleep(max(_LEAST_PAUSE_S, self._next_at - time.monotonic()))
            asyncio.get_running_loop().call_soon(self._pause, time.monotonic())

    def _pause(self, began: float) -> None:
        self._next_at = time.monotonic() + (time.monotonic() - began) / 2
