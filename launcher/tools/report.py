"""Benchmark results as a table and as JSON."""

import dataclasses
import json
from collections.abc import Sequence

from rich import box
from rich.table import Table
from rich.text import Text

from lockstep.launcher.tools.load import Result


def median_run(runs: Sequence[Result]) -> Result:
    """The run of median throughput, so that its figures belong together. Trouble in any run is kept."""
    middle = sorted(runs, key=lambda run: run.throughput)[(len(runs) - 1) // 2]
    return dataclasses.replace(
        middle,
        failed=sum(run.failed for run in runs),
        cut_short=sum(run.cut_short for run in runs),
        first_error=next((run.first_error for run in runs if run.first_error), None),
    )


def table(results: Sequence[Result]) -> Table:
    """Of workloads that all generate, or all have `inputs`."""
    several = len({result.url for result in results}) > 1
    grid = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for title in ("Workload", "Server")[: 1 + several]:
        grid.add_column(title, overflow="fold")
    for title in ("Load", "In\ntok/s", *_figures(results[0]), "Failed"):
        grid.add_column(title, justify="right", no_wrap=True)
    for result in results:
        cells = (
            *(result.workload.name, result.url.partition("://")[2])[: 1 + several],
            result.workload.load,
            _figure(result.input_tokens_per_s),
            *_figures(result).values(),
            str(result.failed),
        )
        grid.add_row(*map(Text, cells))
    return grid


def to_json(seed: int, medians: Sequence[Result], runs: Sequence[Result]) -> str:
    return json.dumps({"seed": seed, "results": medians, "runs": runs}, default=dataclasses.asdict, indent=2) + "\n"


def _figures(result: Result) -> dict[str, str]:
    """By their columns' titles."""
    first = f"{_figure(result.first_token_p50_ms)} / {_figure(result.first_token_p99_ms)}"
    if result.workload.inputs:
        return {"Inputs/s": _figure(result.throughput), "Request ms\np50 / p99": first}
    return {
        "Out\ntok/s": _figure(result.throughput),
        "First token ms\np50 / p99": first,
        "Per token ms\np50 / p99": f"{_figure(result.per_token_p50_ms)} / {_figure(result.per_token_p99_ms)}",
    }


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.1f}"
