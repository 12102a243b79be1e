"""Two helper processes that render chat templates side by side."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import date
from typing import Any

from lockstep.router.limits import HELPER_MEMORY_SHARES, MAX_TEMPLATE_OUTPUT_CHARS, TEMPLATE_SECONDS
from lockstep.router.text.control import ControlTokens, Prompt
from lockstep.router.text.sandbox import OutOfMemory, Sandbox, pack

_WORST_EXPANSION = 16  # from a packed conversation to its objects and its prompt, for a usual template


class Renderers:
    """A usual conversation takes whichever helper is free. Only one has the memory for a large conversation."""

    def __init__(self, helper_bytes: int, control: ControlTokens) -> None:
        self._control = control
        target = "lockstep.router.text.jinja:Renderer"
        self._small, self._large = (
            Sandbox("template", target, TEMPLATE_SECONDS, int(share * helper_bytes), self)
            for share in (HELPER_MEMORY_SHARES["small template"], HELPER_MEMORY_SHARES["large template"])
        )
        self._free = {self._small, self._large}
        self._freed = threading.Condition()
        # Threads do the talking, so a cancelled call never leaves half a message in a socket.
        self._usual_queue = ThreadPoolExecutor(2, "templates")
        self._large_queue = ThreadPoolExecutor(1, "large-templates")

    async def render(self, source: str, variables: dict[str, Any], day: date) -> Prompt:
        """Raises Refused or Unavailable."""
        call = ("render", source, variables, day, MAX_TEMPLATE_OUTPUT_CHARS)
        prompt = await asyncio.wrap_future(self._usual_queue.submit(self._render_usual, call))
        if prompt is None:
            return await asyncio.wrap_future(self._large_queue.submit(lambda: self._send(pack(*call), self._large)))
        return prompt

    def control_spellings(self) -> frozenset[str]:
        """A helper asks once for each template."""
        return self._control.spellings

    def close(self) -> None:
        self._small.close()
        self._large.close()
        self._usual_queue.shutdown(cancel_futures=True)
        self._large_queue.shutdown(cancel_futures=True)

    def _render_usual(self, call: tuple[Any, ...]) -> Prompt | None:
        message = pack(*call)
        if len(message) * _WORST_EXPANSION <= self._small.memory_bytes:
            with suppress(OutOfMemory):
                return self._send(message, self._small, self._large)
        return None

    def _send(self, message: bytes, *choices: Sandbox) -> Prompt:
        with self._freed:
            sandbox = self._freed.wait_for(lambda: [each for each in choices if each in self._free])[0]
            self._free.remove(sandbox)
        try:
            return Prompt(*sandbox.send(message))
        finally:
            with self._freed:
                self._free.add(sandbox)
                self._freed.notify_all()
