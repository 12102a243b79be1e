"""SIGINT, SIGTERM and SIGHUP while the event loop runs."""

import asyncio
import contextlib
import logging
import signal
import time
from collections.abc import Callable, Coroutine
from typing import Any

from lockstep.launcher.supervise.process import stop_signals

log = logging.getLogger(__name__)

_REPEAT_S = 1.0  # wrappers such as `uv run` pass on a Ctrl-C that the terminal has delivered already


class Stopper:
    """The first signal calls `drain`, or cancels the launch if none is set yet. Another Ctrl-C always cancels it."""

    def __init__(self) -> None:
        self.drain: Callable[[], None] | None = None
        self._first_at: float | None = None

    async def run(self, launch: Coroutine[Any, Any, None]) -> None:
        loop, task = asyncio.get_running_loop(), asyncio.create_task(launch)
        numbers = stop_signals()
        for number in numbers:
            loop.add_signal_handler(number, self._signalled, number, task)
        try:
            with contextlib.suppress(asyncio.CancelledError):
                await task
        finally:
            # The outcome is settled, and a late signal must not turn it into another exit status.
            signal.pthread_sigmask(signal.SIG_BLOCK, numbers)

    def _signalled(self, number: signal.Signals, task: asyncio.Task[None]) -> None:
        if self._first_at is None:
            self._first_at = time.monotonic()
            log.info("Stopping on %s; running requests may finish unless Ctrl-C follows", number.name)
            (self.drain or task.cancel)()
        elif number == signal.SIGINT and time.monotonic() - self._first_at > _REPEAT_S and not task.cancelling():
            task.cancel()
