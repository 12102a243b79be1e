"""The inside of `sandbox.py`: answers the router's calls, and ends when its socket closes."""

import ctypes
import marshal
import os
import pickle
import pkgutil
import resource
import select
import signal
import socket
import sys
from pathlib import Path
from typing import Any

_MAX_ERROR_CHARS = 1000
_IDLE_S = 1.0
_M_MMAP_THRESHOLD = -3

_libc = ctypes.CDLL(None)


class Worker:
    """What the object in a helper is given: its limits, and its way back to the router."""

    def __init__(self, seconds: float, memory_bytes: int) -> None:
        self.memory_bytes = memory_bytes
        self._seconds = seconds
        self._socket = socket.socket(fileno=sys.stdin.fileno())
        self._messages = self._socket.makefile("rb")

    def ask(self, method: str, *arguments: Any) -> Any:
        """Calls a method of the sandbox's host."""
        self._send("ask", (method, *arguments))
        return self._receive()

    def restart_timer(self, multiple: float = 1) -> None:
        # Unhandled, the timer's signal ends the process even in the middle of native code.
        signal.setitimer(signal.ITIMER_PROF, self._seconds * multiple)

    def serve(self, target: type) -> None:
        # Left to itself, glibc moves large blocks into its heap, where their holes would count against the limit.
        _libc.mallopt(_M_MMAP_THRESHOLD, 128 << 10)
        served = target(self)
        _limit(resource.RLIMIT_AS, _address_space_bytes() + self.memory_bytes)
        self._send("result", None)  # ready
        while True:
            if not select.select([self._socket], [], [], _IDLE_S)[0]:
                _libc.malloc_trim(0)
            self.restart_timer()
            self._answer(served, *self._receive())

    def _answer(self, served: object, method: str, *arguments: Any) -> None:
        try:
            result = getattr(served, method)(*arguments)
        except MemoryError:
            os.abort()  # as Rust does
        except Exception as error:
            message = str(error)[:_MAX_ERROR_CHARS] or type(error).__name__
            self._send("error", message.encode(errors="replace").decode())
        else:
            self._send("result", result)

    def _send(self, kind: str, value: Any) -> None:
        try:
            message = marshal.dumps((kind, value))
            self._socket.sendall(len(message).to_bytes(8) + message)
        except MemoryError:
            os.abort()

    def _receive(self) -> Any:
        try:
            return pickle.load(self._messages)
        except MemoryError:
            os.abort()
        except EOFError:
            os._exit(0)


def _address_space_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()


def _limit(kind: int, value: int) -> None:
    inherited, _ = resource.getrlimit(kind)
    if inherited == resource.RLIM_INFINITY or value < inherited:
        resource.setrlimit(kind, (value, value))


if __name__ == "__main__":
    # A signal to the whole process group asks the router to drain, and it needs this process to do so.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    _limit(resource.RLIMIT_CORE, 0)
    Worker(float(sys.argv[2]), int(sys.argv[3])).serve(pkgutil.resolve_name(sys.argv[1]))
