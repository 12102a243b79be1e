"""Lockstep's own figures on the CPU, through HTTP, against this machine's limits: `make bench`.

Each round launches every variant in turn, alone, and measures the limits anew, since a shared machine drifts.
"""

import random
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.launch import DEFAULT_MODEL, Launch
from benchmarks.limits import Limits, measure_limits
from lockstep.launcher.clients.words import random_text
from lockstep.launcher.tools.load import Result, measure
from lockstep.launcher.tools.workloads import WORKLOADS, Workload

# SmolLM2-360M. A token costs two operations for each weight of the layers, and attention for each token before it.
WEIGHT_BYTES, KV_BYTES_A_TOKEN = 724e6, 40_960
LAYER_FLOPS, HEAD_FLOPS, ATTENTION_FLOPS = 629e6, 94e6, 122_880
INT4_BYTES = 234e6  # 4.75 bits for each weight of the layers, and the head in int8
LONG_CONTEXT = 7000


@dataclass(frozen=True)
class Figure:
    name: str
    value: float
    unit: str = "tok/s"
    limit: float | None = None


Experiment = Callable[[Launch, Limits], Iterator[Figure]]


def run(launch: Launch, workload: Workload, seed: int | None = None) -> Result:
    result = measure(launch.url, workload, seed=seed)
    if result.failed or result.cut_short:
        raise SystemExit(f"{workload.name}: {result.first_error or 'an answer was cut short'}")
    return result


def prompt_flops(tokens: float) -> float:
    return tokens * (LAYER_FLOPS + ATTENTION_FLOPS * tokens / 2)


def least_seconds(workload: Workload, limits: Limits, weight_bytes: float) -> float:
    """With full batches: prompts are bound by arithmetic, and each decode step by that or by reading the weights."""
    prompt, steps = statistics.mean(workload.input_tokens), statistics.mean(workload.output_tokens)
    flops = prompt_flops(workload.shared_tokens) + workload.requests * prompt_flops(prompt)
    step = limits.seconds(weight_bytes, workload.concurrency * (LAYER_FLOPS + HEAD_FLOPS))
    return limits.seconds(flops=flops) + workload.requests / workload.concurrency * steps * step


def workloads(*names: str, weight_bytes: float = WEIGHT_BYTES) -> Experiment:
    def experiment(launch: Launch, limits: Limits) -> Iterator[Figure]:
        for name in names:
            result = run(launch, WORKLOADS[name])
            rate = (result.input_tokens_per_s or 0) if name == "prefill" else result.output_tokens_per_s
            yield Figure(name, rate, limit=rate * result.seconds / least_seconds(result.workload, limits, weight_bytes))

    return experiment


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
    limit = LONG_CONTEXT / limits.seconds(flops=prompt_flops(LONG_CONTEXT))
    yield Figure(f"a prompt of {LONG_CONTEXT:,}", 1000 * LONG_CONTEXT / result.first_token_p50_ms, limit=limit)
    limit = 1 / limits.seconds(WEIGHT_BYTES + LONG_CONTEXT * KV_BYTES_A_TOKEN)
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


PLAIN = "--speculate 0"  # the text of `single` loops, so drafts would flatter it
VARIANTS: dict[str, tuple[str, list[Experiment]]] = {
    "plain": (PLAIN, [workloads(*WORKLOADS), copying]),
    "default": ("", [workloads("answers", "prefill", "batch", "chat"), copying]),
    "int8": (f"{PLAIN} --quantize int8", [workloads("single", weight_bytes=WEIGHT_BYTES / 2)]),
    "fp8": (f"{PLAIN} --quantize fp8", [workloads("single", weight_bytes=WEIGHT_BYTES / 2)]),
    "int4": (f"{PLAIN} --quantize int4", [workloads("single", weight_bytes=INT4_BYTES)]),
    "float": (f"{PLAIN} --arithmetic float", [workloads("single", "prefill")]),
    "two-shards": (f"{PLAIN} --num-shard 2", [workloads("single")]),
    "avx2": (f"{PLAIN} --cpu-isa avx2", [workloads("single", "prefill")]),
    "long": (PLAIN, [idleness, long_context, smoothness]),
}


def measure_variant(name: str) -> Iterator[Figure]:
    flags, experiments = VARIANTS[name]
    limits, start = measure_limits(), time.perf_counter()
    with Launch(DEFAULT_MODEL, *flags.split()) as launch:
        launch.call("/v1/completions", {"prompt": "Hello", "max_tokens": 1})
        yield Figure("launch to first answer", time.perf_counter() - start, "s")
        launch.wait_for_drafter()
        for experiment in experiments:
            yield from experiment(launch, limits)
    typer.echo(f"{name}: measured at {limits}", err=True)


def main(
    only: Annotated[str, typer.Option(help="Some of the variants.")] = ",".join(VARIANTS),
    rounds: Annotated[int, typer.Option(min=1)] = 3,
) -> None:
    if unknown := set(only.split(",")) - set(VARIANTS):
        raise typer.BadParameter(f"{', '.join(unknown)}: choose from {', '.join(VARIANTS)}", param_hint="--only")
    figures: dict[tuple[str, str], list[Figure]] = defaultdict(list)
    for variant in only.split(",") * rounds:
        for figure in measure_variant(variant):
            figures[variant, figure.name].append(figure)
    print("| Variant | Figure | Median | Of the limit | Against plain |\n|---|---|---|---|---|")
    for (variant, name), runs in figures.items():
        shares = [each.value / each.limit for each in runs if each.limit]
        defaults = figures.get(("plain", name), []) if variant != "plain" else []
        ratios = [each.value / default.value for each, default in zip(runs, defaults, strict=False)]
        value = f"{statistics.median(each.value for each in runs):.1f} {runs[0].unit}"
        share = f"{statistics.median(shares):.0%}" if shares else ""
        ratio = f"{statistics.median(ratios):.2f}x" if ratios else ""
        print(f"| {variant} | {name} | {value} | {share} | {ratio} |")


if __name__ == "__main__":
    typer.run(main)
