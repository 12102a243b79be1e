"""A helper process for work whose cost its author controls: chat templates and grammars.

A thread cannot be stopped, and no check in Python holds once `'x' * 10**10` or a Rust compiler is running. The kernel
can do both, so the helper runs under limits on memory and processor time and is replaced when it meets one.
"""

import asyncio
import contextlib
import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from lockstep.router.errors import Unavailable
from lockstep.router.limits import SANDBOX_MEMORY_BYTES


class Refused(Exception):
    """The work failed or passed a limit. The message is fit for the client."""


class Sandbox:
    """Calls one function, named as "module:function", with JSON values. The process starts with the first call."""

    def __init__(self, function: str, seconds: float) -> None:
        self._command = [sys.executable, "-P", "-m", "lockstep.router.text.sandbox_worker", function]
        self._command += [str(seconds), str(SANDBOX_MEMORY_BYTES)]
        self._seconds = seconds
        self._process: subprocess.Popen[bytes] | None = None
        # One thread does all the talking, so a cancelled call never leaves half a message in a pipe.
        self._thread = ThreadPoolExecutor(1, "sandbox")

    async def call(self, *arguments: Any) -> Any:
        return await asyncio.wrap_future(self._thread.submit(self._call, arguments))

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        self._end_process()

    def _call(self, arguments: tuple[Any, ...]) -> Any:
        try:
            question = json.dumps(arguments).encode()
        except RecursionError:
            raise Refused("it is nested too deeply") from None
        process = self._live_process()
        assert process.stdin and process.stdout
        with contextlib.suppress(BrokenPipeError):  # the missing answer says it
            process.stdin.writelines([question, b"\n"])
            process.stdin.flush()
        line = process.stdout.readline()
        if not line.endswith(b"\n"):
            status = process.wait()
            if status == -signal.SIGPROF:
                raise Refused(f"it takes more than the limit of {self._seconds:g} s")
            raise Refused(f"it is nested too deeply, or needs more than {SANDBOX_MEMORY_BYTES >> 20} MiB of memory")
        answer = json.loads(line)
        if "error" in answer:
            raise Refused(answer["error"])
        return answer["result"]

    def _live_process(self) -> "subprocess.Popen[bytes]":
        if self._process is None or self._process.poll() is not None:
            self._end_process()
            pipe = subprocess.PIPE
            try:
                self._process = subprocess.Popen(self._command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
            except OSError as error:
                raise Unavailable(f"the server cannot start a helper process ({error.strerror}); try again") from None
        return self._process

    def _end_process(self) -> None:
        if self._process is not None:
            with contextlib.suppress(BrokenPipeError), self._process as process:
                process.kill()
            self._process = None
