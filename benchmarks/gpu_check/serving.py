"""The large model through the server: a cold start and the worst traffic, a crowd at default flags, and speed."""

import re
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from multiprocessing import get_context

import torch

from benchmarks.checkpoints import streamed_bytes
from benchmarks.gpu_check.matmuls import measure_bandwidth
from benchmarks.gpu_check.sameness import LATE_COMPILE, compare
from benchmarks.gpu_check.scale import Finding, Setup
from benchmarks.gpu_check.server import Body, Server, random_prompt

BANDWIDTH_SHARE = 0.8
UNITS = {"MiB": 2**20, "GiB": 2**30}


def check_memory(setup: Setup) -> Iterator[Finding]:
    scale, model = setup.scale, setup.checkpoint("large")
    worst = {"max_tokens": 8, "echo": True, "logprobs": 5, "temperature": 1, "top_p": 0.9, "frequency_penalty": 0.1}
    requests = [{**worst, "prompt": random_prompt(seed, scale.longest_prompt)} for seed in range(scale.batch)]
    flags, watch = ("--max-total-tokens", scale.longest_prompt + 8), _MemoryWatch(setup)
    with Server(setup, model, *flags, env={"TRITON_CACHE_DIR": str(setup.folder / "cold")}) as server:
        yield Finding(f"cold start, with an empty compile cache: {server.time_start():.1f} s")
        scored = sum(len(answer["logprobs"]["token_logprobs"]) for answer in watch.complete_together(server, requests))
        yield watch.finding(server, f"scoring {scored:,} tokens")
        yield Finding("nothing compiles after warm-up", LATE_COMPILE not in server.log())


def check_defaults(setup: Setup) -> Iterator[Finding]:
    """As users launch it, under as many sampled requests as it admits. Some share a prefix, and all are long."""
    scale, model, watch = setup.scale, setup.checkpoint("large"), _MemoryWatch(setup)
    common, shared = {"max_tokens": scale.new_tokens, "logprobs": 1}, random_prompt(-1, scale.longest_prompt)
    prompts = [shared * (seed % 2) + random_prompt(seed + 2, scale.prompt_tokens + seed) for seed in range(scale.crowd)]
    requests = [
        {**common, "prompt": prompt, "seed": seed, "temperature": 0.8, "top_p": 0.9 if seed % 3 else 1}
        for seed, prompt in enumerate(prompts)
    ]
    with Server(setup, model, env={"TRITON_CACHE_DIR": str(setup.folder / "cold")}) as server:
        server.wait_until_ready()
        started = time.perf_counter()
        answers = watch.complete_together(server, requests)
        seconds, lengths = time.perf_counter() - started, [len(prompt) for prompt in prompts]
        crowd = f"{len(requests)} sampled requests of {min(lengths):,} to {max(lengths):,} tokens"
        yield Finding(f"{crowd}: {len(requests) * scale.new_tokens / seconds:,.0f} output tokens/s, prompts included")
        yield compare("the last of them again, alone", list(map(server.complete, requests[-3:])), answers[-3:])
        yield watch.finding(server, "under that crowd")
        yield Finding("nothing compiles after warm-up", LATE_COMPILE not in server.log())


def check_speed(setup: Setup) -> Iterator[Finding]:
    scale, model = setup.scale, setup.checkpoint("large")
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:  # which gives its memory back
        bandwidth = pool.submit(measure_bandwidth, setup).result()
    yield Finding(f"memory bandwidth: {bandwidth / 1e9:.0f} GB/s")
    if setup.on_gpu:
        torch.cuda.empty_cache()

    cold, moved = setup.folder / "cold", setup.folder / "moved"
    cache = "the cold start's compile cache, moved" if cold.exists() and cold.rename(moved) else "no compile cache"
    flags = ("--max-total-tokens", scale.longest_prompt + 8)
    with Server(setup, model, *flags, env={"TRITON_CACHE_DIR": str(moved), "PREFIX_CACHING": "0"}) as server:
        yield Finding(f"warm start, with {cache}: {server.time_start():.1f} s")

        def seconds(clients: int, prompt_tokens: int, new_tokens: int, **sampling: float) -> float:
            prompts = [random_prompt(seed, prompt_tokens) for seed in range(clients)]
            return _best_time(server, [{"prompt": prompt, "max_tokens": new_tokens, **sampling} for prompt in prompts])

        first_token = seconds(1, 128, 1)
        single = scale.new_tokens / (seconds(1, 128, scale.new_tokens + 1) - first_token)
        share = single * streamed_bytes(scale.large) / bandwidth
        verdict = share >= BANDWIDTH_SHARE if setup.on_gpu else None
        yield Finding(f"one request: {single:.1f} tokens/s, {share:.0%} of the memory bandwidth", verdict)
        sampled = scale.new_tokens / (seconds(1, 128, scale.new_tokens + 1, temperature=1, top_p=0.9) - first_token)
        yield Finding(f"one request with top-p: {sampled:.1f} tokens/s")
        yield Finding(f"first token after a prompt of 128: {1000 * first_token:.1f} ms")
        for clients in (scale.batch, scale.crowd):
            together = clients * scale.new_tokens / seconds(clients, 128, scale.new_tokens)
            yield Finding(f"{clients} requests: {together:,.0f} tokens/s")
        prefill = scale.longest_prompt / seconds(1, scale.longest_prompt, 1)
        yield Finding(f"a prompt of {scale.longest_prompt:,} tokens: {prefill:,.0f} tokens/s")


def _best_time(server: Server, requests: Sequence[Body]) -> float:
    rounds = []
    for _ in range(2):
        started = time.perf_counter()
        server.complete_together(requests)
        rounds.append(time.perf_counter() - started)
    return min(rounds)


class _MemoryWatch:
    """Made before the launch, so that what others hold of the GPU is not counted."""

    def __init__(self, setup: Setup) -> None:
        self._on_gpu, self._peak = setup.on_gpu, 0
        if self._on_gpu:
            torch.cuda.empty_cache()
            self._free_before = torch.cuda.mem_get_info()[0]

    def complete_together(self, server: Server, requests: Sequence[Body]) -> list[Body]:
        with ThreadPoolExecutor(1) as pool:
            traffic = pool.submit(server.complete_together, requests)
            while True:
                self._peak = max(self._peak, self._used_bytes(server))
                if wait([traffic], timeout=0.05).done:
                    return traffic.result()

    def finding(self, server: Server, when: str) -> Finding:
        ((size, unit),) = re.findall(r"(?:each GPU|whole launch) +([\d.]+) (\w+)", server.log())
        planned = float(size) * UNITS[unit]
        text = f"peak of {self._peak / 2**30:.2f} GiB against a plan of {planned / 2**30:.2f}, {when}"
        return Finding(text, 0 < self._peak <= planned)

    def _used_bytes(self, server: Server) -> int:
        if self._on_gpu:
            return self._free_before - torch.cuda.mem_get_info()[0]
        return sum(process.memory_full_info().pss for process in server.processes())
