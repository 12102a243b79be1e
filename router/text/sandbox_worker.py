"""The inside of `sandbox.py`: answers one JSON line with another, and ends when the router's pipe closes."""

import json
import os
import pkgutil
import resource
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

_MAX_ERROR_CHARS = 1000


def serve(function: Callable[..., Any], seconds: float, memory_bytes: int) -> None:
    # A signal to the whole process group asks the router to drain, and it needs this process to do so.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    _limit(resource.RLIMIT_CORE, 0)
    _limit(resource.RLIMIT_AS, _address_space_bytes() + memory_bytes)
    for line in sys.stdin.buffer:
        # Unhandled, the timer's signal ends the process even in the middle of native code.
        signal.setitimer(signal.ITIMER_PROF, seconds)
        answer = _answer(function, line)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(answer), flush=True)


def _answer(function: Callable[..., Any], line: bytes) -> dict[str, Any]:
    try:
        return {"result": function(*json.loads(line))}
    except MemoryError:
        os._exit(1)  # a fresh process gives the memory back
    except Exception as error:
        message = str(error)[:_MAX_ERROR_CHARS] or type(error).__name__
        return {"error": message.encode(errors="replace").decode()}


def _address_space_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()


def _limit(kind: int, value: int) -> None:
    inherited, _ = resource.getrlimit(kind)
    if inherited == resource.RLIM_INFINITY or value < inherited:
        resource.setrlimit(kind, (value, value))


if __name__ == "__main__":
    serve(pkgutil.resolve_name(sys.argv[1]), float(sys.argv[2]), int(sys.argv[3]))
