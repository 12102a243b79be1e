"""Progress on stderr: one line that is redrawn on a terminal, and a line now and then anywhere else."""

import shutil
import sys
import time
from collections import Counter
from datetime import timedelta

from lockstep.launcher.clients.terminal import printable

_LOG_INTERVAL_S = 10.0


class Progress:
    def __init__(self, total: int | None) -> None:
        self.counts: Counter[str] = Counter()
        self._total = total
        self.start()

    def start(self) -> None:
        """What is counted by now does not enter the rate."""
        self._started_at, self._before, self._due_at = time.monotonic(), self.counts.total(), 0.0

    def show(self, trouble: str | None) -> None:
        done, now = self.counts.total(), time.monotonic()
        rate = (done - self._before) / (now - self._started_at)
        parts = [f"{done} of {self._total} lines" if self._total else f"{done} lines"]
        parts += [f"{count} {kind}" for kind, count in self.counts.items()]
        if trouble:
            parts.append(f"waiting: {printable(trouble)}")
        elif rate:
            parts.append(f"{rate:.1f} per second")
            parts += [f"{timedelta(seconds=round((self._total - done) / rate))} left"] if self._total else []
        line = ", ".join(parts)
        if sys.stderr.isatty():
            print(f"\x1b[K{line[: shutil.get_terminal_size().columns - 1]}", end="\r", file=sys.stderr, flush=True)
        elif now >= self._due_at:
            self._due_at = now + _LOG_INTERVAL_S
            print(line, file=sys.stderr, flush=True)

    def clear(self) -> None:
        if sys.stderr.isatty():
            print("\x1b[K", end="", file=sys.stderr, flush=True)
