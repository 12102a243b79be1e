"""The real router process between HTTP clients and the instant shard."""

import asyncio
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import uvloop

from lockstep.proto.control import Channel, Failed, ReplicaStarted, Serving
from lockstep.proto.settings import BatchLimits, LogSettings, ModelSettings, RouterSettings

ROOT = Path(__file__).parents[2]
ROUTES = ("/generate_stream", "/v1/completions")


@dataclass(frozen=True)
class Throughput:
    tokens_per_second: float
    # The rest is the router's CPU time for a token. The parts are timed by the clock, so they need an idle machine.
    total_us: float
    planning_us: float
    commit_us: float  # recording tokens, and ending sequences


@dataclass(frozen=True)
class Router:
    pid: int
    port: int

    def cpu_seconds(self) -> float:
        """Of all its threads, to the nanosecond: clock ticks are too coarse for an idle process."""
        return cpu_seconds(self.pid)

    def metric(self, name: str, label: str = "") -> float:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://127.0.0.1:{self.port}/metrics") as response:
            rows = re.findall(rf"^{name}(\{{.*\}})? (\S+)$", response.read().decode(), re.MULTILINE)
        return sum(float(value) for labels, value in rows if label in labels)


def cpu_seconds(pid: int) -> float:
    return time.clock_gettime((~pid << 3) | 2)  # what clock_getcpuclockid(3) gives on Linux


@contextmanager
def running_router(model_path: str, record: str | None = None) -> Iterator[Router]:
    """Starts it as the launcher does, on a core of its own where there is more than one."""
    cores = sorted(os.sched_getaffinity(0))
    with ExitStack() as stack:
        stack.callback(os.sched_setaffinity, 0, cores)
        address = f"unix:{stack.enter_context(tempfile.TemporaryDirectory())}/shard"
        http = stack.enter_context(socket.socket())
        http.bind(("127.0.0.1", 0))
        ours, theirs = (stack.enter_context(end) for end in socket.socketpair())

        os.sched_setaffinity(0, cores[:1])
        command = [sys.executable, "-m", "lockstep.router"]
        router = subprocess.Popen(command, stdin=theirs.fileno(), pass_fds=[http.fileno()], cwd=ROOT)
        stack.enter_context(router)
        stack.callback(router.kill)
        theirs.close()
        os.sched_setaffinity(0, cores[1:] or cores)
        command = [sys.executable, "-m", "benchmarks.router.double", address]
        shard = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=ROOT)
        stack.enter_context(shard)
        stack.callback(shard.kill)

        channel = Channel(ours)
        channel.send(
            RouterSettings(
                instance_id="benchmark",
                model=ModelSettings(model_id="double", path=model_path),
                limits=BatchLimits(max_concurrent_requests=1024),
                log=LogSettings(level="warn"),
                http_fd=http.fileno(),
                record=record,
            )
        )
        assert shard.stdout is not None
        shard.stdout.readline()
        channel.send(ReplicaStarted(0, (address,)))
        while not isinstance(message := channel.receive(), Serving):
            if message is None or isinstance(message, Failed):
                raise SystemExit(f"the router did not start: {message}")
        yield Router(router.pid, http.getsockname()[1])


def measure(router: Router, route: str, streams: int, new_tokens: int) -> Throughput:
    def counters() -> list[float]:
        spent = [router.metric(f"tgi_batch_{part}_duration_sum") for part in ("filter", "decode")]
        return [time.perf_counter(), router.cpu_seconds(), *spent]

    async def run() -> list[int]:
        return await asyncio.gather(*(_stream(router.port, route, index, new_tokens) for index in range(streams)))

    before = counters()
    frames = uvloop.run(run())
    wall_s, *spent = (end - start for start, end in zip(before, counters(), strict=True))
    if min(frames) < new_tokens:
        raise SystemExit(f"a stream of {route} had {min(frames)} frames, not {new_tokens}")
    tokens = streams * new_tokens
    return Throughput(tokens / wall_s, *(seconds / tokens * 1e6 for seconds in spent))


def idle_share(router: Router, seconds: float) -> float:
    time.sleep(seconds / 4)  # gRPC's threads wind down
    before = router.cpu_seconds()
    time.sleep(seconds)
    return (router.cpu_seconds() - before) / seconds


async def _stream(port: int, route: str, index: int, new_tokens: int) -> int:
    """Gives the number of frames. A real client would cost more than the router, and so hide its limit."""
    prompt = f"Request {index}: " + "tell me more about the history of the city and its people. " * 8
    body: dict[str, object]
    if route == "/generate_stream":
        body = {"inputs": prompt, "parameters": {"max_new_tokens": new_tokens}}
    else:
        body = {"model": "tgi", "prompt": prompt, "max_tokens": new_tokens, "stream": True}
    payload = json.dumps(body).encode()
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(
        f"POST {route} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Type: application/json\r\n"
        f"Content-Length: {len(payload)}\r\n\r\n".encode()
        + payload
    )
    response = await reader.read()
    writer.close()
    return response.count(b"data: {")
