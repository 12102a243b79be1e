"""A server for one run: on loopback, behind a key of its own, and gone when the run is, however that ends."""

import os
import secrets
import signal
import subprocess
import time
from typing import Self

from lockstep.launcher.clients.terminal import CommandError
from lockstep.launcher.host import instance
from lockstep.launcher.supervise.process import Process

_STDERR = 2
_EXIT_S = 30


class OwnServer:
    def __init__(self, model_id: str, flags: list[str]) -> None:
        self.api_key = secrets.token_hex(16)
        self._arguments = [f"--model-id={model_id}", *flags, "--hostname=127.0.0.1", "--port=0"]

    def __enter__(self) -> Self:
        quiet = {"LOG_LEVEL": "info,lockstep.router.observability=warn"}  # no line for each request
        env = {**quiet, **os.environ, "API_KEY": self.api_key}
        self._process = Process(
            "lockstep.launcher.main", *self._arguments, env=env, stdout=_STDERR, heeds=[signal.SIGTERM]
        )
        return self

    def __exit__(self, *_: object) -> None:
        with self._process.connection:
            self._process.popen.terminate()
            try:
                self._process.popen.wait(_EXIT_S)
            except subprocess.TimeoutExpired:
                self._process.kill()

    def wait_for_url(self) -> str:
        """The launcher has the deadlines of a start."""
        while True:
            self.check_alive()
            for record in instance.running():
                if record.pid == self._process.popen.pid and record.url:
                    return record.url
            time.sleep(0.05)

    def check_alive(self) -> None:
        if self._process.popen.poll() is not None:
            raise CommandError("the server has stopped; its log above says why")
