"""A launch whose log is kept, and which may start beside others."""

import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

from benchmarks.gpu_check.scale import Setup

Body = dict[str, Any]


class Server:
    """It starts when it is made, and `wait` returns once it serves. The check's own deadline bounds every wait."""

    def __init__(self, setup: Setup, model: Path, *flags: object, env: Mapping[str, str] | None = None) -> None:
        launcher = Path(sys.executable).with_name("text-generation-launcher")
        place = ["--hostname", "127.0.0.1", "--port", 0, "--device", setup.device, "--num-shard", 1, "--threads", 1]
        command = [str(word) for word in (launcher, "--model-id", model, *place, *flags)]
        environment = {**os.environ, "HF_HUB_OFFLINE": "1", "LOG_LEVEL": "info", **(env or {})}
        self._started = time.perf_counter()
        self._opener = build_opener(ProxyHandler({}))
        with tempfile.NamedTemporaryFile(dir=setup.folder, suffix=".log", delete=False) as log:
            self._log = Path(log.name)
            self.process = subprocess.Popen(command, env=environment, stdout=log, stderr=subprocess.STDOUT)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        self.process.terminate()
        self.process.wait()
        if failure:
            print(self.log()[-4000:], file=sys.stderr)

    def log(self) -> str:
        return self._log.read_text(errors="replace")

    def wait(self) -> float:
        """Seconds since the launch."""
        while not (connected := re.search(r"Connected.*(http://[\d.]+:\d+)\s", self.log())):
            if self.process.poll() is not None:
                raise RuntimeError(f"the launch failed: {self.log().strip().splitlines()[-1:]}")
            time.sleep(0.05)
        self.url = connected[1]
        return time.perf_counter() - self._started

    def complete(self, body: Body) -> Body:
        data = json.dumps({"model": "random", "ignore_eos": True, "temperature": 0, **body}).encode()
        request = Request(f"{self.url}/v1/completions", data, {"content-type": "application/json"})
        try:
            with self._opener.open(request) as response:
                return json.load(response)["choices"][0]
        except HTTPError as error:
            raise RuntimeError(f"{error}: {error.read().decode()}") from None

    def complete_together(self, bodies: Sequence[Body]) -> list[Body]:
        with ThreadPoolExecutor(len(bodies)) as pool:
            return list(pool.map(self.complete, bodies))

    def metric(self, name: str) -> float:
        with self._opener.open(f"{self.url}/metrics") as response:
            samples = re.findall(rf"^{name}(?:_total)?(?:\{{.*\}})? (\S+)$", response.read().decode(), re.MULTILINE)
        return sum(map(float, samples))


def random_prompt(seed: int, length: int) -> list[int]:
    return random.Random(seed).choices(range(257, 512), k=length)
