"""What a photo costs: `python -m benchmarks.images`. With `--url`, it times any server that has OpenAI's chat route."""

import base64
import io
import json
import secrets
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import pairwise
from typing import Any
from urllib.request import ProxyHandler, Request, build_opener

import typer
from PIL import Image

from benchmarks.launch import Launch


def photo(width: int, height: int) -> dict[str, Any]:
    """A JPEG that no server has seen, with about as much grain as a phone's."""
    size, left = (width, height), -2 + secrets.randbelow(1000) / 1000
    shapes = Image.effect_mandelbrot((width // 4, height // 4), (left, -1.2, 1, 1.2), 60).resize(size)
    picture = Image.merge("RGB", [shapes, Image.linear_gradient("L").resize(size), Image.effect_noise(size, 20)])
    picture.save(file := io.BytesIO(), "JPEG", quality=92)
    url = "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
    return {"type": "image_url", "image_url": {"url": url}}


def chat(url: str, *parts: dict[str, Any], question: str, **options: Any) -> Any:
    messages = [{"role": "user", "content": [*parts, {"type": "text", "text": question}]}]
    body = json.dumps({"messages": messages, "temperature": 0, **options}).encode()
    request = Request(f"{url}/v1/chat/completions", body, {"content-type": "application/json"})
    return build_opener(ProxyHandler({})).open(request)


def first_token(url: str, picture: dict[str, Any], question: str) -> float:
    began = time.perf_counter()
    with chat(url, picture, question=question, max_tokens=1) as reply:
        reply.read()
    return time.perf_counter() - began


def longest_wait(url: str, picture: dict[str, Any]) -> float:
    """Between two events of another stream, while the picture is read."""
    story = chat(url, question="Tell a story.", max_tokens=4000, ignore_eos=True, stream=True)
    with story, ThreadPoolExecutor(1) as pool:
        story.readline()
        times, asked = [time.perf_counter()], pool.submit(first_token, url, picture, "What is this?")
        while not asked.done() and story.readline():
            times.append(time.perf_counter())
        asked.result()
    return max(later - earlier for earlier, later in pairwise(times))


def main(
    model_id: str = "HuggingFaceTB/SmolVLM-256M-Instruct",
    url: str = "",
    width: int = 4032,
    height: int = 3024,
    rounds: int = 3,
    stream: bool = True,
) -> None:
    with ExitStack() as stack:
        if not url:
            launch = stack.enter_context(Launch(model_id))
            launch.wait_for_drafter()
            url = launch.url
        pictures = [photo(width, height) for _ in range(rounds)]
        times = [
            (first_token(url, each, "What is this?"), first_token(url, each, "Which colours?")) for each in pictures
        ]
        first, second = map(statistics.median, zip(*times, strict=True))
        print(f"first token: {first:.2f} s; of a second question: {second:.3f} s")
        if stream:
            print(f"another stream's longest wait: {longest_wait(url, photo(width, height)):.2f} s")


if __name__ == "__main__":
    typer.run(main)
