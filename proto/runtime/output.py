"""Standard output that never makes a process wait: a reader may stop reading, as a full pipe or Ctrl-S does."""

import contextlib
import os
import select
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable

_MAX_QUEUED_BYTES = 256 << 10
_STDOUT = 1
_STALL_S = 1.0  # without a write, after which `flush` gives up


class QueuedOutput:
    """A thread does the writing. Lines that do not fit in its queue are dropped and counted."""

    def __init__(self) -> None:
        self.dropped_lines = 0
        self.describe_gap: Callable[[int], bytes] = lambda count: b""  # the line that stands for dropped ones
        self._lines: deque[bytes] = deque()
        self._queued_bytes = 0  # with those being written
        self._gap = 0
        self._stalled = False
        self._changed = threading.Condition()
        self._writer: threading.Thread | None = None

    def write(self, line: bytes) -> None:
        if sys.is_finalizing():
            # A finalizer logs. No other thread runs any more, so neither starting one nor taking its lock would return.
            _write_what_fits(line)
            return
        with self._changed:
            # A gap lasts until the queue is empty, so that a slow reader gets runs of lines and not every other one.
            if self._gap or self._queued_bytes >= _MAX_QUEUED_BYTES:
                self._gap += 1
                self.dropped_lines += 1
                return
            self._enqueue(line)
            self._writer = self._writer or self._start_writer()

    def flush(self) -> None:
        """Waits until all is written, for as long as the reader keeps reading."""
        if sys.is_finalizing():
            return
        with self._changed:
            while self._queued_bytes and not self._stalled:
                self._stalled = not self._changed.wait(_STALL_S)

    def _enqueue(self, line: bytes) -> None:
        self._lines.append(line)
        self._queued_bytes += len(line)
        self._changed.notify_all()

    def _start_writer(self) -> threading.Thread:
        # It inherits this mask. Otherwise it would be handed the signals that the main thread blocks.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            (writer := threading.Thread(target=self._write_forever, name="output", daemon=True)).start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return writer

    def _write_forever(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._lines)
                # A pipe takes this much at once, so that the lines of several processes do not mix.
                data, count = self._lines.popleft(), 1
                while self._lines and len(data) + len(self._lines[0]) <= select.PIPE_BUF:
                    data, count = data + self._lines.popleft(), count + 1
            written = _write(data)
            with self._changed:
                self._queued_bytes -= len(data)
                self._stalled = False
                self.dropped_lines += 0 if written else count
                if self._gap and not self._lines:
                    self._enqueue(self.describe_gap(self._gap))
                    self._gap = 0
                self._changed.notify_all()


def _write_what_fits(data: bytes) -> None:
    with contextlib.suppress(OSError):
        while data and select.select([], [_STDOUT], [], 0)[1]:
            data = data[os.write(_STDOUT, data[: select.PIPE_BUF]) :]


def _write(data: bytes) -> bool:
    while data:
        try:
            data = data[os.write(_STDOUT, data) :]
        except BlockingIOError:
            select.select([], [_STDOUT], [])
        except OSError:  # the reader has gone, or the disk is full
            return False
    return True
