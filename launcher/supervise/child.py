"""A child process as the event loop sees it: messages in both directions, then an exit status."""

import asyncio
import contextlib
import signal
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from lockstep.launcher.supervise.process import Process
from lockstep.proto import control
from lockstep.proto.runtime.errors import StartupError

KILL_GRACE_S = 60.0  # a process that is stuck in the kernel may never die
_EXIT_GRACE_S = 10.0  # from closing its channel to exiting


class Child:
    def __init__(self, process: Process) -> None:
        self._process = process
        process.connection.setblocking(False)

    def send(self, message: object) -> None:
        # Messages are few and small, so the buffer holds them. A dead child is reported by `messages` ending.
        with contextlib.suppress(OSError):
            self._process.connection.sendall(control.encode(message))

    async def messages(self) -> AsyncIterator[Any]:
        """What the child sends, until it has exited."""
        loop = asyncio.get_running_loop()
        pending = b""
        with self._process.connection as connection, contextlib.suppress(ConnectionError):
            while received := await loop.sock_recv(connection, 1 << 16):
                *lines, pending = (pending + received).split(b"\n")
                for line in lines:
                    yield control.decode(line)
        await self.wait(_EXIT_GRACE_S)

    async def result(self, name: str, silence_s: float) -> Any:
        """Runs a child that does one job, and returns its last message. Each message renews the deadline."""
        last = None
        try:
            async with asyncio.timeout(silence_s) as deadline:
                async for message in self.messages():
                    last = message
                    deadline.reschedule(asyncio.get_running_loop().time() + silence_s)
        except TimeoutError:
            raise StartupError(f"{name} did not answer within {silence_s:g} s; try again") from None
        finally:
            await self.wait(0)
        if isinstance(last, control.Failed):
            raise StartupError(last.message)
        if self.status:
            raise StartupError(f"{name} {self.describe_exit()}")
        return last

    def terminate(self) -> None:
        self._process.popen.terminate()

    def kill(self) -> None:
        self._process.kill()

    async def wait(self, grace_s: float) -> None:
        """Returns once the child has exited or cannot be killed. It is killed if it takes longer than the grace."""
        deadline = asyncio.get_running_loop().time() + grace_s
        while self.status is None and asyncio.get_running_loop().time() < deadline + KILL_GRACE_S:
            if asyncio.get_running_loop().time() >= deadline:
                self.kill()
            await asyncio.sleep(0.01)

    @property
    def status(self) -> int | None:
        return self._process.popen.poll()

    def is_stopped(self) -> bool:
        """Whether SIGSTOP or a debugger holds it."""
        if self.status is not None:
            return False
        stat = Path(f"/proc/{self._process.popen.pid}/stat").read_text()
        return stat.rpartition(")")[2].split()[0] in ("T", "t")

    def describe_exit(self) -> str:
        status = self.status or 0
        if status == -signal.SIGKILL:
            return "was killed by SIGKILL (if nobody sent it, the machine ran out of memory)"
        if status < 0:
            return f"was killed by signal {-status} ({signal.strsignal(-status)})"
        return f"exited with status {status}"
