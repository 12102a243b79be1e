"""Whether a trainer has paused the server, and whether it seems to have gone away since."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager

log = logging.getLogger(__name__)

# Failing a readiness probe at once would cut a live trainer off from a server that it reaches through a Service.
ABANDONED_AFTER_S = 30.0


class Pause:
    def __init__(self) -> None:
        self.active = False
        self.abandoned = False  # active, with no call of a trainer under way for ABANDONED_AFTER_S
        self._calls = 0
        self._timer: asyncio.TimerHandle | None = None

    def set(self, active: bool) -> None:
        if active and not self.active:
            log.info("Paused: new requests wait for POST /resume")
        elif self.active and not active:
            log.info("Resumed")
        self.active = active
        self._watch()

    @contextmanager
    def attended(self) -> Iterator[None]:
        """While a trainer's call is under way."""
        self._calls += 1
        self._watch()
        try:
            yield
        finally:
            self._calls -= 1
            self._watch()

    def _watch(self) -> None:
        self.abandoned = False
        if self._timer:
            self._timer.cancel()
        if self.active and not self._calls:
            self._timer = asyncio.get_running_loop().call_later(ABANDONED_AFTER_S, self._abandon)

    def _abandon(self) -> None:
        self.abandoned = True
        log.warning(
            "Still paused, and no trainer has called for %g s: requests wait, and /health is 503, until POST /resume",
            ABANDONED_AFTER_S,
        )
