"""The share of the machine's limit that latent attention, Mamba-2 and Qwen4 reach, beside a Llama of their size.

`python -m benchmarks.mixers`. The weights are random. All the models are loaded at once, and take turns.
"""

import random
import time
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import typer

from benchmarks.checkpoints import layer_weights, streamed_bytes, write_checkpoint
from benchmarks.experiments import Costs
from benchmarks.gpu_check.matmuls import measure_bandwidth, measure_flops
from benchmarks.gpu_check.scale import Setup
from benchmarks.launch import Launch
from benchmarks.limits import Limits, measure_limits
from benchmarks.shapes import LATENT_1B, LLAMA_1B, MAMBA_1B, QWEN4_1B
from lockstep.launcher.tools.workloads import WORKLOADS

TIMED = [replace(WORKLOADS[name], requests=1) for name in ("single", "prefill")]
DECODED = 64  # tokens, after each context


@dataclass(frozen=True)
class Model:
    config: dict[str, Any]
    attention_width: int  # of a query and a value, over all heads and layers

    @property
    def costs(self) -> Costs:
        """No mixer is credited with its recurrence, its indexer, or the longer rows of the absorbed form."""
        head = self.config["vocab_size"] * self.config["hidden_size"]
        return Costs(streamed_bytes(self.config), 2 * layer_weights(self.config), 2 * head, 2 * self.attention_width, 0)


MODELS = {
    "llama": Model(LLAMA_1B, 14 * 32 * (64 + 64)),
    "latent": Model(LATENT_1B, 11 * 16 * (192 + 128)),
    "mamba": Model(MAMBA_1B, 1 * 32 * (64 + 64)),
    "qwen4": Model(QWEN4_1B, 2 * 16 * (256 + 256)),
}


def random_ids(count: int) -> list[int]:
    return random.choices(range(1, 30_000), k=count)


def seconds(launch: Launch, prompt: list[int], new_tokens: int) -> float:
    start = time.perf_counter()
    launch.call("/v1/completions", {"prompt": prompt, "max_tokens": new_tokens, "temperature": 0, "ignore_eos": True})
    return time.perf_counter() - start


def print_shares(launches: dict[str, Launch], limits: Limits, rounds: int) -> None:
    times: dict[tuple[str, str], list[float]] = defaultdict(list)
    for workload in TIMED * rounds:
        for name, launch in launches.items():
            prompt = random_ids(workload.input_tokens[0])
            times[name, workload.name].append(seconds(launch, prompt, workload.output_tokens[0]))
    print("| Workload | Model | Tokens/s | Of the limit | Against Llama's share |\n|---|---|---|---|---|")
    costs = {name: MODELS[name].costs for name in launches}
    for workload in TIMED:
        tokens = max(workload.input_tokens[0], workload.output_tokens[0])
        best = {name: min(times[name, workload.name]) for name in launches}
        shares = {name: costs[name].least_seconds(workload, limits) / best[name] for name in launches}
        for name, share in shares.items():
            rate, relative = tokens / best[name], share / shares["llama"]
            print(f"| {workload.name} | {name} | {rate:,.1f} | {share:.0%} | {relative:.0%} |")


def print_contexts(launches: dict[str, Launch], lengths: list[int]) -> None:
    print("\n| Model | Context | Prompt, ms per token | Decoding, ms per token |\n|---|---|---|---|")
    for name, launch in launches.items():
        for length in lengths:
            prompt = random_ids(length)
            prefill, _, cached = (seconds(launch, prompt, 1) for _ in range(3))
            decoding = (seconds(launch, prompt, DECODED + 1) - cached) / DECODED
            print(f"| {name} | {length:,} | {1e3 * prefill / length:.4f} | {1e3 * decoding:.3f} |")


def main(
    only: Annotated[str, typer.Option(help="Some of the models. Llama always runs.")] = ",".join(MODELS),
    device: Annotated[str, typer.Option(help="cpu or cuda.")] = "cpu",
    rounds: Annotated[int, typer.Option(min=1, help="The best is reported.")] = 3,
    context: Annotated[list[int] | None, typer.Option(help="Also time a token after so many. Repeatable.")] = None,
    folder: Annotated[Path | None, typer.Option(help="Keeps the checkpoints, of 2 GB each, for later runs.")] = None,
) -> None:
    names = dict.fromkeys(["llama", *only.split(",")])
    if unknown := set(names) - set(MODELS):
        raise typer.BadParameter(f"{', '.join(unknown)}: choose from {', '.join(MODELS)}", param_hint="--only")
    longest = max([2048, *(context or [])]) + DECODED + 1
    flags = ["--device", device, "--num-shard", 1, "--speculate", 0, "--max-batch-size", 4]
    flags += ["--max-total-tokens", longest, "--max-batch-total-tokens", 2 * longest, "--cuda-memory-fraction", 0.2]
    with ExitStack() as stack:
        folder = folder or Path(stack.enter_context(TemporaryDirectory()))
        setup = Setup(device, 1, folder)
        limits = Limits(measure_bandwidth(setup), measure_flops(setup)) if setup.on_gpu else measure_limits()
        print(f"The limits: {limits.bytes_per_s / 1e9:,.0f} GB/s and {limits.flops_per_s / 1e9:,.0f} GFLOP/s\n")
        launches = {}
        for name in names:
            launches[name] = Launch(write_checkpoint(folder / name, MODELS[name].config, device), *flags).start()
            stack.callback(launches[name].stop)
        for launch in launches.values():
            seconds(launch.wait_until_ready(), random_ids(32), 2)
        print_shares(launches, limits, rounds)
        if context:
            print_contexts(launches, context)


if __name__ == "__main__":
    typer.run(main)
