"""Runs the commands of docs/fleet.md as they are written, but on free ports and with small models."""

import contextlib
import os
import re
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import requests

from tests.support.server import TIMEOUT_S, Server, wait_until

ROOT = Path(__file__).parents[2]
LOCKSTEP = Path(sys.executable).with_name("lockstep")
ROUTER_PORT, PROMETHEUS_PORT = "8000", "9090"
PORTS = ("3001", "3002", "3003", "3004", "29000", ROUTER_PORT, PROMETHEUS_PORT)


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


class Page:
    """One copy of the page, with ports of its own. What it starts lasts as long as `stack`."""

    def __init__(self, stack, folder):
        self._stack, self.folder = stack, folder
        ports = dict(zip(PORTS, free_ports(len(PORTS)), strict=True))
        text = (ROOT / "docs/fleet.md").read_text()
        self._text = re.sub(rf"\b({'|'.join(ports)})\b", lambda port: str(ports[port[0]]), text)
        self.router_url, self.prometheus_url = (f"http://127.0.0.1:{ports[p]}" for p in (ROUTER_PORT, PROMETHEUS_PORT))

    def blocks(self, language):
        return re.findall(rf"```{language}\n(.*?)```", self._text, re.DOTALL)

    def commands(self, program):
        lines = "".join(self.blocks("sh")).replace("\\\n", " ").splitlines()
        return [words for line in lines if (words := shlex.split(line.removesuffix("&"))) and words[0] == program]

    def launch(self, name, model):
        """Starts the page's launches of that name, all at once."""
        flags = ("--model-id", model, "--threads", 1, "--max-batch-total-tokens", 16_384)
        commands = [words for words in self.commands("text-generation-launcher") if name in words]
        workers = [Server(model, *words[1:], *flags).start() for words in commands]
        for worker in workers:
            self._stack.callback(worker.kill)
        return [self._stack.enter_context(worker) for worker in workers]

    @contextlib.contextmanager
    def running(self, command, is_ready):
        """Another project's server, whose process it yields."""
        log = self.folder / f"{command[0]}.log"
        env = os.environ | {"HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "1"}
        with log.open("w") as output:
            process = subprocess.Popen(command, cwd=self.folder, env=env, stdout=output, stderr=output)

        def has_started():
            assert process.poll() is None, log.read_text()
            with contextlib.suppress(requests.ConnectionError):
                return is_ready()

        try:
            wait_until(has_started, f"{command[0]}, whose log is {log}", timeout=60)
            yield process
        finally:
            process.kill()
            process.wait()

    def routing(self, command):
        def has_all_workers():
            healthy = [worker for worker in self.ask_router("/workers")["workers"] if worker["is_healthy"]]
            return len(healthy) == sum(word.startswith("http://") for word in command)

        return self.running(command, has_all_workers)

    def ask_router(self, path):
        return requests.get(self.router_url + path, timeout=TIMEOUT_S).json()

    def run(self, *words):
        done = subprocess.run(words, cwd=self.folder, capture_output=True, text=True, timeout=TIMEOUT_S)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout
