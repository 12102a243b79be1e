"""Helper processes for work whose cost its author controls: chat templates and grammars.

A thread cannot be stopped, and no check in Python holds once `'x' * 10**10` or a Rust compiler is running. The kernel
can do both, so a helper runs under limits on memory and processor time, and is replaced when it meets one.
"""

import logging
import marshal
import pickle
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import psutil

from lockstep.router.errors import Unavailable
from lockstep.router.limits import HELPER_STALL_SECONDS

log = logging.getLogger(__name__)

# How a helper ends when it cannot allocate, or overruns its stack.
_OUT_OF_MEMORY = (-signal.SIGABRT, -signal.SIGSEGV)


class Refused(Exception):
    """The work failed or passed a limit. The message is fit for the client."""


class OutOfMemory(Refused):
    """Even in a new process, so what earlier calls left behind is not the cause."""


class _Lost(Exception):
    """The helper ended or stalled through no fault of the work."""


class Sandbox:
    """One object in a helper process, which starts with the first call. Calls block, and must come one at a time."""

    def __init__(
        self, name: str, target: str, seconds: float, memory_bytes: int, host: object = None, waits: bool = False
    ) -> None:
        """`target` is the object's class, as "module:Class". During a call it may `ask` for the methods of `host`.

        One that `waits`, as for a disk, is not replaced for standing still.
        """
        self.memory_bytes = memory_bytes
        self._name = name
        self._command = [sys.executable, "-P", "-m", "lockstep.router.text.sandbox_worker", target]
        self._command += [str(seconds), str(memory_bytes)]
        self._seconds = seconds
        self._host = host
        self._waits = waits
        self._helper: _Helper | None = None
        self._closed = False

    def call(self, method: str, *arguments: Any) -> Any:
        return self.send(pack(method, *arguments))

    def send(self, message: bytes) -> Any:
        """Raises Refused, or Unavailable if two new helpers in a row are lost. An old one may have died idle."""
        lost_before = False
        while not self._closed:
            is_new = self._helper is None
            try:
                if is_new:
                    self._converse(b"")  # until it is ready
                return self._converse(message)
            except OutOfMemory:
                if is_new:
                    raise
            except _Lost as cause:
                if not self._closed:
                    log.warning("The %s helper %s; replacing it", self._name, cause)
                if lost_before:
                    raise Unavailable(f"the server's {self._name} helper {cause}; try again") from None
                lost_before = is_new
        raise Unavailable("the server is shutting down")

    def close(self) -> None:
        """From any thread. A call under way fails."""
        self._closed = True
        if helper := self._helper:
            helper.end()

    def _converse(self, message: bytes) -> Any:
        helper = self._helper = self._helper or _Helper(self._command, self._waits)
        try:
            kind, value = helper.exchange(message)
            while kind == "ask":
                method, *arguments = value
                kind, value = helper.exchange(pickle.dumps(getattr(self._host, method)(*arguments)))
        except (EOFError, OSError):
            self._helper = None
            raise self._blame(helper.end()) from None
        except BaseException:
            self._helper = None
            helper.end()
            raise
        if kind == "error":
            raise Refused(value)
        return value

    def _blame(self, status: int) -> Exception:
        if status == -signal.SIGPROF:
            return Refused(f"it takes more than the limit of {self._seconds:g} s")
        if status in _OUT_OF_MEMORY:
            return OutOfMemory(f"it is nested too deeply, or needs more than {self.memory_bytes >> 20} MiB of memory")
        return _Lost(f"was killed by signal {-status}" if status < 0 else f"exited with status {status}")


def pack(method: str, *arguments: Any) -> bytes:
    try:
        return pickle.dumps((method, *arguments))
    except RecursionError:
        raise Refused("it is nested too deeply") from None


class _Helper:
    """One start of the process."""

    def __init__(self, command: list[str], waits: bool) -> None:
        try:
            self._socket, theirs = socket.socketpair()
            with theirs:
                null = subprocess.DEVNULL
                self._process = subprocess.Popen(command, stdin=theirs.fileno(), stdout=null, stderr=null)
        except OSError as error:
            raise _Lost(f"could not start ({error.strerror})") from None
        self._socket.settimeout(None if waits else HELPER_STALL_SECONDS / 2)

    def exchange(self, message: bytes) -> tuple[str, Any]:
        self._transfer(self._socket.send, message)
        self._transfer(self._socket.recv_into, header := bytearray(8))
        self._transfer(self._socket.recv_into, reply := bytearray(int.from_bytes(header)))
        return marshal.loads(reply)  # unlike a pickle, it can hold only data

    def end(self) -> int:
        self._process.kill()
        status = self._process.wait()
        self._socket.close()
        return status

    def _transfer(self, move: Callable[[memoryview], int], buffer: bytes | bytearray) -> None:
        """Waits for as long as the helper works, which its own timer bounds. So a busy machine fails nothing."""
        rest, worked = memoryview(buffer), None
        while rest:
            try:
                count = move(rest)
            except TimeoutError:
                before, worked = worked, psutil.Process(self._process.pid).cpu_times()
                if worked == before:
                    raise _Lost(f"did not answer within {HELPER_STALL_SECONDS:g} s, and was not running") from None
                continue
            if not count:
                raise EOFError
            rest = rest[count:]
