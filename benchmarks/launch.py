"""A real launch on a free loopback port: the one harness of the benchmarks, `make gpu-check` and the tests.

It imports only what the server itself depends on, so it runs from the offline bundle too.
"""

import json
import os
import re
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any, Self
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import psutil

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
LAUNCHER = Path(sys.executable).with_name("text-generation-launcher")


class Launch:
    """`with Launch(model, *flags) as launch` serves until the block ends. Later flags win over earlier ones.

    To act on a launch that is still loading, or to start several at once, call `start()` before or instead of `with`.
    A variable that is None in `env` is unset.
    """

    timeout_s: float | None = None  # of each wait; a benchmark may have a model to download first
    own_session = False  # if not, the terminal's signals reach the launch

    process: subprocess.Popen[bytes]  # from `start` on

    def __init__(
        self,
        model: object,
        *flags: object,
        env: Mapping[str, object] | None = None,
        launcher: Sequence[object] = (LAUNCHER,),
        cwd: Path | None = None,
    ) -> None:
        arguments = ["--model-id", model, "--port", 0, "--hostname", "127.0.0.1", *flags]
        self.command = [str(word) for word in (*launcher, *arguments)]
        self.url = ""
        self.grpc_port: int | None = None
        self._env = {name: str(value) for name, value in {**os.environ, **(env or {})}.items() if value is not None}
        self._cwd = cwd
        self._lines: list[str] = []
        self._reading = threading.Lock()
        self._reader: threading.Thread | None = None
        self._opener = build_opener(ProxyHandler({}))

    def __enter__(self) -> Self:
        try:
            return self.start().wait_until_ready()
        except BaseException:
            self.kill()
            raise

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def start(self) -> Self:
        if self._reader is None:
            self.process = subprocess.Popen(
                self.command,
                env=self._env,
                cwd=self._cwd,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=self.own_session,
            )
            self._reader = threading.Thread(target=self._read, args=(self.process.stdout,), daemon=True)
            self._reader.start()
        return self

    def _read(self, output: IO[bytes]) -> None:
        with output:
            for line in output:
                with self._reading:
                    self._lines.append(line.decode(errors="replace"))

    def wait_until_ready(self) -> Self:
        self.wait_for_log("is serving")
        self.wait_for_log("Connected")
        found = re.search(r"is serving .* at (http://[^\s,\"]+)(?:, gRPC port (\d+))?", self.log())
        assert found
        self.url, self.grpc_port = found[1], int(found[2]) if found[2] else None
        return self

    def wait(self) -> int:
        """The launcher's exit status, once it has ended and its log is complete."""
        assert self._reader, "not started"
        status = self.process.wait(self.timeout_s)
        self._reader.join(self.timeout_s)
        return status

    def stop(self) -> int:
        """Sends SIGTERM and returns the exit status."""
        try:
            self.process.terminate()
            return self.wait()
        finally:
            self.kill()

    def kill(self) -> None:
        if self._reader is not None:
            self.process.kill()
            self.process.wait()

    def log(self) -> str:
        return "".join(self._lines)

    def wait_for_log(self, text: str, count: int = 1) -> str:
        """Waits until the log holds the text that many times, and returns the last line that has it."""
        assert self._reader, "not started"
        began = time.monotonic()
        while self._reader.is_alive() and self.log().count(text) < count:
            assert not self.timeout_s or time.monotonic() - began < self.timeout_s, f"timed out waiting for {text!r}"
            time.sleep(0.02)
        assert self.log().count(text) >= count, f"the launcher ended before it logged {text!r}:\n{self.log()}"
        return [line for line in list(self._lines) if text in line][-1]

    def wait_for_drafter(self) -> None:
        """A 4-bit copy of the weights is built only once the server is up."""
        if "a 4-bit copy of the weights" in self.log():
            self.wait_for_log("model's 4-bit copy")

    def call(self, path: str, body: Mapping[str, Any]) -> Any:
        """The JSON reply to a POST that must succeed."""
        return json.loads(self._fetch(path, json.dumps(body).encode()))

    def metric(self, name: str, **labels: object) -> float:
        """The sum of the samples with this name and these labels; 0 if there is none yet."""
        samples = re.findall(rf"^{re.escape(name)}(\{{.*\}})? (\S+)$", self._fetch("/metrics"), re.MULTILINE)
        wanted = [f'{label}="{value}"' for label, value in labels.items()]
        return sum(float(value) for found, value in samples if all(pair in found for pair in wanted))

    def processes(self) -> list[psutil.Process]:
        """The launcher and all its descendants."""
        launcher = psutil.Process(self.process.pid)
        return [launcher, *launcher.children(recursive=True)]

    def _fetch(self, path: str, data: bytes | None = None) -> str:
        request = Request(self.url + path, data, {"content-type": "application/json"})
        try:
            with self._opener.open(request, timeout=self.timeout_s) as response:
                return response.read().decode()
        except HTTPError as error:
            raise RuntimeError(f"{error}: {error.read().decode()}") from None
