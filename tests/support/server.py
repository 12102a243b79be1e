"""A real launcher as a context manager. Deadlines are generous: they only turn a hang into a failure."""

import contextlib
import json
import os
import re
import sys
import time
from pathlib import Path

import psutil
import requests

from benchmarks.launch import Launch

TIMEOUT_S = 240
# For a server that lasts all session. By default each would claim a gigabyte of cache, and leave other tests no room.
SMALL_CACHE = ("--max-batch-total-tokens", 262_144)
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


class Server(Launch):
    """A `Launch` with the clients of the tests, and a view of its processes."""

    timeout_s = TIMEOUT_S
    own_session = True  # so that a test can signal the launch's whole group

    def __init__(self, model, *flags, env=None, launcher=(LAUNCHER,), cwd=None):
        super().__init__(model, *flags, env=env, launcher=launcher, cwd=cwd)
        self.process = self.url = None

    @contextlib.contextmanager
    def log_unread(self):
        """Meanwhile nobody reads the launch's output. Its pipe is filled, so that the very next line would block."""
        with self._reading:
            pipe = os.open(f"/proc/{self.process.pid}/fd/1", os.O_WRONLY | os.O_NONBLOCK)
            with contextlib.closing(os.fdopen(pipe, "wb", buffering=0)) as filler:
                while filler.write(b" " * 255 + b"\n"):
                    pass
            yield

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

    def summed_pss(self, kinds=("Anon", "File", "Shmem")):
        """Bytes, of all processes of the launch. Their share of files moves as other processes map the same ones."""
        total = 0
        for process in self.processes():
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                sizes = re.findall(r"Pss_(\w+): +(\d+) kB", Path(f"/proc/{process.pid}/smaps_rollup").read_text())
                total += sum(int(size) << 10 for kind, size in sizes if kind in kinds)
        return total

    def _children(self):
        for child in psutil.Process(self.process.pid).children():
            with contextlib.suppress(psutil.NoSuchProcess):
                if words := child.cmdline():
                    yield child.pid, " ".join(words)
