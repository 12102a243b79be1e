"""Lockstep's own figures on the CPU, through HTTP, against this machine's limits: `make bench`.

Each round launches every variant in turn, alone, and measures the limits anew, since a shared machine drifts.
"""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from benchmarks import experiments
from benchmarks.checkpoints import write_adapter, write_checkpoint
from benchmarks.experiments import ADAPTERS, SMOL, Costs, Experiment, Figure, workloads
from benchmarks.launch import DEFAULT_MODEL, Launch
from benchmarks.limits import measure_limits
from benchmarks.shapes import QWEN3_5, SMOLLM2_360M
from lockstep.launcher.tools.workloads import WORKLOADS

SMOL_8_BITS = replace(SMOL, weight_bytes=362e6)
SMOL_4_BITS = replace(SMOL, weight_bytes=234e6)  # 4.75 bits for each weight of the layers, and the head in int8
GRANITE = Costs(857e6, 756e6, 101e6, 98_304, 49_152)  # with the 8 of 32 experts that a token reads
HYBRID = Costs(1503e6, 994e6, 509e6, 49_152, 12_288)


@dataclass(frozen=True)
class Variant:
    flags: str
    experiments: Sequence[Experiment]
    model: str = DEFAULT_MODEL
    prepare: Callable[[Path], object] | None = None  # writes what the others name into the launch's working folder


def write_adapters(folder: Path) -> None:
    for name in ADAPTERS:
        write_adapter(folder / name, SMOLLM2_360M, rank=16)


def write_hybrid(folder: Path) -> None:
    write_checkpoint(folder / "hybrid", QWEN3_5)


PLAIN = "--speculate 0"  # the text of `single` loops, so drafts would flatter it
VARIANTS = {
    "plain": Variant(PLAIN, [workloads(*WORKLOADS), experiments.copying, experiments.tools]),
    "default": Variant("", [workloads("answers", "prefill", "batch", "chat"), experiments.copying, experiments.tools]),
    "interfaces": Variant("--grpc-port 0", [experiments.interfaces, experiments.batch_file]),
    "int8": Variant(f"{PLAIN} --quantize int8", [workloads("single", "prefill", costs=SMOL_8_BITS)]),
    "fp8": Variant(f"{PLAIN} --quantize fp8", [workloads("single", "prefill", costs=SMOL_8_BITS)]),
    "int4": Variant(f"{PLAIN} --quantize int4", [workloads("single", "prefill", costs=SMOL_4_BITS)]),
    "float": Variant(f"{PLAIN} --arithmetic float", [workloads("single", "prefill")]),
    "two-shards": Variant(f"{PLAIN} --num-shard 2", [workloads("single", "prefill")]),
    "avx2": Variant(f"{PLAIN} --cpu-isa avx2", [workloads("single", "prefill")]),
    "long": Variant(PLAIN, [experiments.long_context, experiments.smoothness, experiments.idleness]),
    "adapters": Variant(
        f"{PLAIN} --lora-adapters {','.join(f'{name}=./{name}' for name in ADAPTERS)}",
        [workloads("single", "batch", rewrite=experiments.with_adapter)],
        prepare=write_adapters,
    ),
    "experts": Variant(
        PLAIN, [workloads("single", "prefill", "batch", costs=GRANITE)], "ibm-granite/granite-3.1-1b-a400m-instruct"
    ),
    "hybrid": Variant(
        PLAIN,
        [workloads("single", "prefill", "batch", "chat", costs=HYBRID, rewrite=experiments.as_ids)],
        "./hybrid",
        write_hybrid,
    ),
}


def measure_variant(name: str, folder: Path) -> Iterator[Figure]:
    variant = VARIANTS[name]
    if variant.prepare:
        variant.prepare(folder)
    limits, start = measure_limits(), time.perf_counter()
    with Launch(variant.model, *variant.flags.split(), cwd=folder) as launch:
        launch.call("/v1/completions", {"prompt": "Hello", "max_tokens": 1})
        yield Figure("launch to first answer", time.perf_counter() - start, "s")
        launch.wait_for_drafter()
        for experiment in variant.experiments:
            yield from experiment(launch, limits)
    typer.echo(f"{name}: measured at {limits}", err=True)


def main(
    only: Annotated[str, typer.Option(help="Some of the variants.")] = ",".join(VARIANTS),
    rounds: Annotated[int, typer.Option(min=1)] = 3,
) -> None:
    if unknown := set(only.split(",")) - set(VARIANTS):
        raise typer.BadParameter(f"{', '.join(unknown)}: choose from {', '.join(VARIANTS)}", param_hint="--only")
    figures: dict[tuple[str, str], list[Figure]] = defaultdict(list)
    with TemporaryDirectory() as folder:
        for variant in only.split(",") * rounds:
            for figure in measure_variant(variant, Path(folder)):
                figures[variant, figure.name].append(figure)
    print("| Variant | Figure | Median | Of the limit | Against plain |\n|---|---|---|---|---|")
    for (variant, name), runs in figures.items():
        shares = [each.value / each.limit for each in runs if each.limit]
        defaults = (
            figures.get(("plain", name), []) if variant != "plain" and VARIANTS[variant].model == DEFAULT_MODEL else []
        )
        ratios = [each.value / default.value for each, default in zip(runs, defaults, strict=False)]
        value = f"{statistics.median(each.value for each in runs):.1f} {runs[0].unit}"
        share = f"{statistics.median(shares):.0%}" if shares else ""
        ratio = f"{statistics.median(ratios):.2f}x" if ratios else ""
        print(f"| {variant} | {name} | {value} | {share} | {ratio} |")


if __name__ == "__main__":
    typer.run(main)
