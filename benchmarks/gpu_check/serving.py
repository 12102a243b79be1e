"""The large model through the server: a cold start and the worst traffic, then a warm start and speed."""

import re
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from multiprocessing import get_context

import psutil
import torch

from benchmarks.gpu_check.checkpoints import checkpoint, streamed_bytes
from benchmarks.gpu_check.kernels import measure_bandwidth
from benchmarks.gpu_check.sameness import LATE_COMPILE
from benchmarks.gpu_check.scale import Finding, Setup
from benchmarks.gpu_check.server import Body, Server, random_prompt

BANDWIDTH_SHARE = 0.75
# This process has a context on the card too, to watch its memory.
FLAGS = ("--cuda-memory-fraction", 0.9)
UNITS = {"MiB": 2**20, "GiB": 2**30}


def check_memory(setup: Setup) -> Iterator[Finding]:
    scale, model = setup.scale, checkpoint(setup, "large")
    if setup.on_card:
        torch.cuda.empty_cache()
    free_before = torch.cuda.mem_get_info()[0] if setup.on_card else 0
    worst = {"max_tokens": 8, "echo": True, "logprobs": 5, "temperature": 1, "top_p": 0.9, "frequency_penalty": 0.1}
    requests = [{**worst, "prompt": random_prompt(seed, scale.longest_prompt)} for seed in range(scale.batch)]
    flags = (*FLAGS, "--max-total-tokens", scale.longest_prompt + 8)
    with (
        Server(setup, model, *flags, env={"TRITON_CACHE_DIR": str(setup.folder / "cold")}) as server,
        ThreadPoolExecutor(1) as pool,
    ):
        yield Finding(f"cold start, with an empty compile cache: {server.wait():.1f} s")
        traffic, peak = pool.submit(server.complete_together, requests), 0
        while True:
            peak = max(peak, free_before - torch.cuda.mem_get_info()[0] if setup.on_card else _resident_bytes(server))
            if wait([traffic], timeout=0.05).done:
                break
        scored = sum(len(answer["logprobs"]["token_logprobs"]) for answer in traffic.result())
        ((size, unit),) = re.findall(r"(?:each card|whole launch) +([\d.]+) (\w+)", server.log())
        planned = float(size) * UNITS[unit]
        text = f"peak of {peak / 2**30:.2f} GiB against a plan of {planned / 2**30:.2f}, scoring {scored:,} tokens"
        yield Finding(text, 0 < peak <= planned)
        yield Finding("nothing compiles after warm-up", LATE_COMPILE not in server.log())


def check_speed(setup: Setup) -> Iterator[Finding]:
    scale, model = setup.scale, checkpoint(setup, "large")
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:  # which gives its memory back
        bandwidth = pool.submit(measure_bandwidth, setup).result()
    yield Finding(f"memory bandwidth: {bandwidth / 1e9:.0f} GB/s")
    if setup.on_card:
        torch.cuda.empty_cache()

    cold, moved = setup.folder / "cold", setup.folder / "moved"
    cache = "the cold start's compile cache, moved" if cold.exists() and cold.rename(moved) else "no compile cache"
    flags = (*FLAGS, "--max-total-tokens", scale.longest_prompt + 8)
    with Server(setup, model, *flags, env={"TRITON_CACHE_DIR": str(moved), "PREFIX_CACHING": "0"}) as server:
        yield Finding(f"warm start, with {cache}: {server.wait():.1f} s")

        def seconds(clients: int, prompt_tokens: int, new_tokens: int) -> float:
            prompts = [random_prompt(seed, prompt_tokens) for seed in range(clients)]
            return _best_time(server, [{"prompt": prompt, "max_tokens": new_tokens} for prompt in prompts])

        single = scale.new_tokens / (seconds(1, 128, scale.new_tokens + 1) - seconds(1, 128, 1))
        share = single * streamed_bytes(scale.large) / bandwidth
        verdict = share >= BANDWIDTH_SHARE if setup.on_card else None
        yield Finding(f"one request: {single:.1f} tokens/s, {share:.0%} of the memory bandwidth", verdict)
        together = scale.batch * scale.new_tokens / seconds(scale.batch, 128, scale.new_tokens)
        yield Finding(f"{scale.batch} requests: {together:,.0f} tokens/s")
        prefill = scale.longest_prompt / seconds(1, scale.longest_prompt, 1)
        yield Finding(f"a prompt of {scale.longest_prompt:,} tokens: {prefill:,.0f} tokens/s")


def _best_time(server: Server, requests: Sequence[Body]) -> float:
    rounds = []
    for _ in range(3):
        started = time.perf_counter()
        server.complete_together(requests)
        rounds.append(time.perf_counter() - started)
    return min(rounds)


def _resident_bytes(server: Server) -> int:
    launcher = psutil.Process(server.process.pid)
    return sum(process.memory_full_info().pss for process in [launcher, *launcher.children(recursive=True)])
