"""Sharing the event loop with work that cannot leave it."""

import asyncio
import time

_LEAST_PAUSE_S = 0.001
_LONG_TURN_S = 0.01


class Turns:
    """However many large bodies are being parsed or written, the loop runs between any two turns of that work.

    A long turn is followed by a pause as long. The loop accepts one connection per round, so a probe that arrives
    behind a crowd needs hundreds of rounds.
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
        if (took := time.monotonic() - began) > _LONG_TURN_S:
            self._next_at = began + 2 * took
