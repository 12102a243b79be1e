"""A launch on the check's device, asked with token ids."""

import base64
import io
import random
import sys
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

from PIL import Image

from benchmarks.gpu_check.scale import Setup
from benchmarks.launch import Launch

Body = dict[str, Any]


class Server(Launch):
    """`with` only starts it, so that several load at once. The check's own deadline bounds every wait."""

    def __init__(self, setup: Setup, model: Path, *flags: object, env: Mapping[str, str] | None = None) -> None:
        place = ["--device", setup.device, "--num-shard", 1, "--threads", 1]
        super().__init__(model, *place, *flags, env={"HF_HUB_OFFLINE": "1", "LOG_LEVEL": "info", **(env or {})})

    def __enter__(self) -> Self:
        self._started = time.perf_counter()
        return self.start()

    def __exit__(self, *exception: object) -> None:
        self.stop()
        if exception[0]:
            print(self.log()[-4000:], file=sys.stderr)

    def time_start(self) -> float:
        """Waits until it serves, and gives the seconds since the launch."""
        self.wait_until_ready()
        return time.perf_counter() - self._started

    def complete(self, body: Body) -> Body:
        route = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        reply = self.call(route, {"model": "random", "ignore_eos": True, "temperature": 0, **body})
        return reply["choices"][0]

    def complete_together(self, bodies: Sequence[Body]) -> list[Body]:
        with ThreadPoolExecutor(len(bodies)) as pool:
            return list(pool.map(self.complete, bodies))


def random_prompt(seed: int, length: int) -> list[int]:
    return random.Random(seed).choices(range(257, 512), k=length)


def random_image(seed: int) -> Body:
    """As a part of a message. Those of odd seeds are twice as wide as high."""
    size = 40 * (1 + seed % 2), 40
    Image.frombytes("RGB", size, random.Random(seed).randbytes(3 * size[0] * size[1])).save(file := io.BytesIO(), "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    return {"type": "image_url", "image_url": {"url": url}}
