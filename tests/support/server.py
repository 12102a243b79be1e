"""A real launcher as a context manager. Deadlines are generous: they only turn a hang into a failure."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import requests

TIMEOUT_S = 240
LAUNCHER = Path(os.environ.get("LOCKSTEP_TEST_BIN") or Path(sys.executable).parent, "text-generation-launcher")


def wait_until(condition, what="a condition", timeout=TIMEOUT_S):
    """Polls until the condition gives something true, and returns that."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.02)
    return result


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Server:
    """`with Server(model, *flags) as server` serves on a free loopback port. Later flags win over earlier ones.

    To act on a launch that is still loading, or to start several at once, call `start()` before or instead of `with`.
    """

    def __init__(self, model, *flags, env=None, launcher=(LAUNCHER,), cwd=None):
        arguments = ["--model-id", model, "--port", 0, "--hostname", "127.0.0.1", *flags]
        self.command = [str(word) for word in (*launcher, *arguments)]
        self.process = None
        self.url = None
        self.grpc_port = None
        self._env = {name: str(value) for name, value in {**os.environ, **(env or {})}.items() if value is not None}
        self._cwd = cwd
        self._lines = []
        self._reading = threading.Lock()
        self._reader = threading.Thread(target=self._read, daemon=True)

    def __enter__(self):
        try:
            return self.start().wait_until_ready()
        except BaseException:
            self.kill()
            raise

    def __exit__(self, *exception):
        self.stop()

    def start(self):
        if self.process is None:
            self.process = subprocess.Popen(
                self.command,
                env=self._env,
                cwd=self._cwd,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
            self._reader.start()
        return self

    def _read(self):
        with self.process.stdout as output:
            for line in output:
                with self._reading:
                    self._lines.append(line.decode(errors="replace"))

    @contextlib.contextmanager
    def log_unread(self):
        """Meanwhile nobody reads the launch's output. Its pipe is filled, so that the very next line would block."""
        with self._reading:
            pipe = os.open(f"/proc/{self.process.pid}/fd/1", os.O_WRONLY | os.O_NONBLOCK)
            with contextlib.closing(os.fdopen(pipe, "wb", buffering=0)) as filler:
                while filler.write(b" " * 255 + b"\n"):
                    pass
            yield

    def wait_until_ready(self):
        self.wait_for_log("is serving")
        self.wait_for_log("Connected")
        found = re.search(r"is serving .* at (http://[^\s,\"]+)(?:, gRPC port (\d+))?", self.log())
        self.url, self.grpc_port = found[1], found[2] and int(found[2])
        return self

    def wait(self):
        """The launcher's exit status, once it has ended and its log is complete."""
        status = self.process.wait(TIMEOUT_S)
        self._reader.join(TIMEOUT_S)
        return status

    def stop(self):
        """Sends SIGTERM and returns the exit status."""
        try:
            self.process.send_signal(signal.SIGTERM)
            return self.wait()
        finally:
            self.kill()

    def kill(self):
        if self.process is not None:
            self.process.kill()
            self.process.wait()

    def log(self):
        return "".join(self._lines)

    def wait_for_log(self, text, count=1):
        """Waits until the log holds the text that many times, and returns the last line that has it."""
        wait_until(lambda: self.log().count(text) >= count or not self._reader.is_alive(), f"{text!r} in the log")
        assert self.log().count(text) >= count, f"the launcher ended before it logged {text!r}:\n{self.log()}"
        return [line for line in list(self._lines) if text in line][-1]

    def get(self, path, **options):
        return requests.get(self.url + path, **{"timeout": TIMEOUT_S, **options})

    def post(self, path, body=None, **options):
        return requests.post(self.url + path, json=body, **{"timeout": TIMEOUT_S, **options})

    def generate(self, prompt, **parameters):
        response = self.post("/generate", {"inputs": prompt, "parameters": {"details": True, **parameters}})
        assert response.status_code == 200, f"{response.status_code}: {response.text}"
        return response.json()

    def stream(self, prompt, **parameters):
        """Yields each frame as it arrives. Closing the generator disconnects."""
        body = {"inputs": prompt, "parameters": {"details": True, **parameters}}
        with self.post("/generate_stream", body, stream=True) as response:
            assert response.status_code == 200, f"{response.status_code}: {response.text}"
            for line in response.iter_lines(chunk_size=None):
                if line.startswith(b"data:"):
                    yield json.loads(line.removeprefix(b"data:"))

    def metric(self, name, **labels):
        """The sum of the samples with this name and these labels; 0 if there is none yet."""
        samples = re.findall(rf"^{re.escape(name)}(\{{.*\}})? (\S+)$", self.get("/metrics").text, re.MULTILINE)
        wanted = [f'{label}="{value}"' for label, value in labels.items()]
        return sum(float(value) for found, value in samples if all(pair in found for pair in wanted))

    def shard_pids(self, replica=None):
        """The live shards, ordered by replica and then rank."""
        shards = []
        for pid, words in self._children():
            if place := re.search(r"lockstep\.shard replica=(\d+) rank=(\d+)", words):
                shards.append((int(place[1]), int(place[2]), pid))
        return [pid for owner, _, pid in sorted(shards) if replica in (None, owner)]

    def router_pid(self):
        return next((pid for pid, words in self._children() if "lockstep.router" in words), None)

    def pids(self):
        """The launcher and all its live children."""
        return [self.process.pid, *(pid for pid, _ in self._children())]

    def summed_pss(self):
        """Bytes, of all processes of the launch."""
        launcher, total = psutil.Process(self.process.pid), 0
        for process in (launcher, *launcher.children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                total += process.memory_full_info().pss
        return total

    def _children(self):
        for child in psutil.Process(self.process.pid).children():
            with contextlib.suppress(psutil.NoSuchProcess):
                if words := child.cmdline():
                    yield child.pid, " ".join(words)
