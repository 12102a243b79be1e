"""What `make bench` asks of a running launch."""

import json
import random
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.launch import LAUNCHER, Launch
from benchmarks.limits import Limits
from lockstep.launcher.clients.words import random_text
from lockstep.launcher.tools.load import Result, measure
from lockstep.launcher.tools.workloads import QUESTIONS, WORKLOADS, Workload
from lockstep.proto.client import Chat, Client

Body = dict[str, Any]

LONG_CONTEXT = 7000
ADAPTERS = [f"adapter-{index}" for index in range(16)]


@dataclass(frozen=True)
class Costs:
    """Of a token: two operations for each weight that it reads, and attention for each token before it."""

    weight_bytes: float
    layer_flops: float
    head_flops: float
    attention_flops: float
    kv_bytes: float

    def prompt_flops(self, tokens: float) -> float:
        return tokens * (self.layer_flops + self.attention_flops * tokens / 2)

    def least_seconds(self, workload: Workload, limits: Limits) -> float:
        """With full batches: prompts are bound by arithmetic, and each decode step by that or by the weights."""
        prompt, steps = statistics.mean(workload.input_tokens), statistics.mean(workload.output_tokens)
        flops = self.prompt_flops(workload.shared_tokens) + workload.requests * self.prompt_flops(prompt)
        step = limits.seconds(self.weight_bytes, workload.concurrency * (self.layer_flops + self.head_flops))
        return limits.seconds(flops=flops) + workload.requests / workload.concurrency * steps * step


SMOL = Costs(724e6, 629e6, 94e6, 122_880, 40_960)  # SmolLM2-360M


@dataclass(frozen=True)
class Figure:
    name: str
    value: float
    unit: str = "tok/s"
    limit: float | None = None


Experiment = Callable[[Launch, Limits], Iterator[Figure]]


def run(launch: Launch, workload: Workload) -> Result:
    result = measure(launch.url, workload)
    if result.failed or result.cut_short:
        raise SystemExit(f"{workload.name}: {result.first_error or 'an answer was cut short'}")
    return result


def workloads(
    *names: str, costs: Costs = SMOL, rewrite: Callable[[int, Body], Body] = lambda _, body: {}
) -> Experiment:
    """`rewrite` gives the fields that replace those of each request."""

    def experiment(launch: Launch, limits: Limits) -> Iterator[Figure]:
        for name in names:
            workload = WORKLOADS[name]
            bodies = [body | rewrite(index, body) for index, body in enumerate(workload.bodies(random.getrandbits(32)))]
            start = time.perf_counter()
            with ThreadPoolExecutor(workload.concurrency) as pool:
                replies = list(pool.map(partial(launch.call, "/v1/completions"), bodies))
            seconds, counted = time.perf_counter() - start, "prompt" if name == "prefill" else "completion"
            tokens = sum(reply["usage"][f"{counted}_tokens"] for reply in replies)
            yield Figure(name, tokens / seconds, limit=tokens / costs.least_seconds(workload, limits))

    return experiment


def as_ids(index: int, body: Body) -> Body:
    """The tokenizer of random weights would give a token for each letter."""
    return {"prompt": [hash(word) % 30_000 for word in body["prompt"].split()]}


def with_adapter(index: int, body: Body) -> Body:
    """Each running request has one of its own."""
    return {"model": ADAPTERS[index % len(ADAPTERS)]}


def copying(launch: Launch, limits: Limits) -> Iterator[Figure]:
    """Decoding alone: the first request leaves the prompt in the cache."""
    source = Path(__file__).with_name("limits.py").read_text()
    task = f"Copy this file exactly, but rename `Limits` to `Bounds`.\n\n```python\n{source}```"
    messages = [{"role": "user", "content": task}, {"role": "assistant", "content": f"```python\n{source[:20]}"}]
    launch.call("/v1/chat/completions", {"messages": messages, "max_tokens": 1})
    start = time.perf_counter()
    reply = launch.call("/v1/chat/completions", {"messages": messages, "max_tokens": 250, "temperature": 0})
    yield Figure("editing a file", reply["usage"]["completion_tokens"] / (time.perf_counter() - start))


def long_context(launch: Launch, limits: Limits) -> Iterator[Figure]:
    workload = Workload(input_tokens=(LONG_CONTEXT, LONG_CONTEXT), output_tokens=(96, 96), requests=1)
    result = run(launch, workload)
    assert result.first_token_p50_ms and result.per_token_p50_ms
    limit = LONG_CONTEXT / limits.seconds(flops=SMOL.prompt_flops(LONG_CONTEXT))
    yield Figure(f"a prompt of {LONG_CONTEXT:,}", 1000 * LONG_CONTEXT / result.first_token_p50_ms, limit=limit)
    limit = 1 / limits.seconds(SMOL.weight_bytes + LONG_CONTEXT * SMOL.kv_bytes)
    yield Figure(f"decode at {LONG_CONTEXT:,}", 1000 / result.per_token_p50_ms, limit=limit)


def smoothness(launch: Launch, limits: Limits) -> Iterator[Figure]:
    with ThreadPoolExecutor() as pool:
        stream = pool.submit(run, launch, Workload(input_tokens=(8, 8), output_tokens=(200, 200), requests=1))
        time.sleep(1)
        launch.call("/v1/completions", {"prompt": random_text(random.Random(), 4000), "max_tokens": 1})
        yield Figure("longest wait beside a prompt of 4,000", stream.result().longest_gap_ms or 0, "ms")


def idleness(launch: Launch, limits: Limits, seconds: int = 10) -> Iterator[Figure]:
    def cpu_seconds() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in launch.processes())

    before = cpu_seconds()
    time.sleep(seconds)
    yield Figure("idle", 100 * (cpu_seconds() - before) / seconds, "% of a core")


def timed(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def interfaces(launch: Launch, limits: Limits) -> Iterator[Figure]:
    """What each adds to a step: one token after a cached prompt, so that the model's own time is the same for all."""
    with Client(f"127.0.0.1:{launch.grpc_port}") as client:

        def callers(text: str) -> dict[str, Callable[[], object]]:
            messages = [{"role": "user", "content": text}]
            bodies: dict[str, Body] = {
                "/generate": {"inputs": text, "parameters": {"max_new_tokens": 1}},
                "/v1/completions": {"prompt": text, "max_tokens": 1},
                "/v1/chat/completions": {"messages": messages, "max_tokens": 1},
                "/v1/responses": {"input": messages, "max_output_tokens": 1},
                "/v1/messages": {"model": "tgi", "messages": messages, "max_tokens": 1},
            }
            grpc = partial(client.generate, Chat([{"role": "user", "content": text}]), max_new_tokens=1)
            return {path: partial(launch.call, path, body) for path, body in bodies.items()} | {"gRPC": grpc}

        for words in (16, 3000):
            for name, call in callers(random_text(random.Random(), words)).items():
                seconds = statistics.median(timed(call) for _ in range(7))
                yield Figure(f"{name} after {words:,} cached tokens", 1000 * seconds, "ms")


def tools(launch: Launch, limits: Limits) -> Iterator[Figure]:
    """Decoding alone, of a call that is required: the first request leaves the prompt in the cache."""
    for count in (2, 40):
        fields = {name: {"type": "string"} for name in ("topic", "audience", "summary")}
        parameters = {"type": "object", "properties": fields, "required": list(fields)}
        functions = [{"name": f"search_archive_{index}", "parameters": parameters} for index in range(count)]
        body = {
            "messages": [{"role": "user", "content": QUESTIONS[0]}],
            "tools": [{"type": "function", "function": function} for function in functions],
            "tool_choice": "required",
            "temperature": 0,
        }
        launch.call("/v1/chat/completions", body | {"max_tokens": 1})
        start = time.perf_counter()
        usage = launch.call("/v1/chat/completions", body | {"max_tokens": 96})["usage"]
        yield Figure(f"a call among {count} tools", usage["completion_tokens"] / (time.perf_counter() - start))


def batch_file(launch: Launch, limits: Limits) -> Iterator[Figure]:
    """The requests of `batch`, and the command's own start."""
    workload = WORKLOADS["batch"]
    bodies = workload.bodies(random.getrandbits(32))
    lines = [{"custom_id": str(index), "url": "/v1/completions", "body": body} for index, body in enumerate(bodies)]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
        flags = ["--output", "out.jsonl", "--url", launch.url, "--concurrency", str(workload.concurrency)]
        command = [str(LAUNCHER.with_name("lockstep")), "run", "in.jsonl", *flags]
        seconds = timed(partial(subprocess.run, command, cwd=folder, check=True, capture_output=True))
    yield Figure("`lockstep run` of `batch`", sum(body["max_tokens"] for body in bodies) / seconds)
