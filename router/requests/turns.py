"""Sharing the event loop with work that cannot leave it."""

import asyncio

_BREATH_S = 0.001


class Turns:
    """However many large bodies are being parsed or written, the loop runs between any two slices of that work."""

    def __init__(self) -> None:
        self._lock = asyncio.Lock()

    async def wait(self) -> None:
        async with self._lock:
            # Real time: a new connection needs several rounds of the loop before it is answered.
            await asyncio.sleep(_BREATH_S)
