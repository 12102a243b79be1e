"""`lockstep bench`: throughput and latency of any OpenAI-compatible server, or of several side by side."""

import asyncio
import dataclasses
import math
import os
import re
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from lockstep.launcher.clients.terminal import (
    DEFAULT_URL,
    KEY_VARIABLE,
    Model,
    Timeout,
    complain,
    exit_on_error,
    printable,
)
from lockstep.launcher.tools.workloads import POOLING_WORKLOADS, WORKLOADS, Workload

if TYPE_CHECKING:
    from lockstep.launcher.tools.load import Result

_REQUESTS_A_CLIENT = 3
_SECONDS_AT_A_RATE = 20
_NAMED = WORKLOADS | POOLING_WORKLOADS


def bench(
    context: typer.Context,
    urls: Annotated[list[str] | None, typer.Argument(help="The servers to compare.", show_default=DEFAULT_URL)] = None,
    workload: Annotated[
        str | None,
        typer.Option(help=f"Some of: {', '.join(_NAMED)}.", show_default="all for the model, unless lengths are given"),
    ] = None,
    input_tokens: Annotated[str | None, typer.Option(help="Prompt length: 200, or a range such as 30-220.")] = None,
    output_tokens: Annotated[str | None, typer.Option(help="Answer length, written likewise.")] = None,
    shared_tokens: Annotated[int | None, typer.Option(min=0, help="Length of a prefix that all prompts share.")] = None,
    inputs: Annotated[int | None, typer.Option(min=1, help="Texts in each request, to embed or score.")] = None,
    concurrency: Annotated[str | None, typer.Option(help="Clients at once; a list such as 1,4,16 tries each.")] = None,
    rate: Annotated[str | None, typer.Option(help="Requests a second, in place of clients; or a list.")] = None,
    requests: Annotated[int | None, typer.Option(min=1, help="Requests in each measurement.")] = None,
    runs: Annotated[int, typer.Option(min=1, help="Repeat, with the servers in turn, and report the median.")] = 1,
    seed: Annotated[int | None, typer.Option(help="Chooses the prompts' words.", show_default="new ones")] = None,
    json_path: Annotated[Path | None, typer.Option("--json", dir_okay=False, help="Write every figure here.")] = None,
    plot: Annotated[Path | None, typer.Option(dir_okay=False, help="Write latency against throughput as SVG.")] = None,
    model: Model = None,
    api_key: Annotated[
        list[str] | None,
        typer.Option(envvar=KEY_VARIABLE, help="A bearer token. For several servers, one for each URL; '' is none."),
    ] = None,
    timeout: Timeout = 600,
) -> None:
    """Measure the throughput and latency of OpenAI-compatible servers. Exits 1 if any request failed."""
    from rich.console import Console

    from lockstep.launcher.tools import report
    from lockstep.launcher.tools.plot import to_svg

    lengths = {
        "input_tokens": _length_range(input_tokens, "--input-tokens"),
        "output_tokens": _length_range(output_tokens, "--output-tokens"),
        "shared_tokens": shared_tokens,
        "inputs": inputs,
    }

    def planned(pooling: bool) -> list[Workload]:
        shapes = _shapes(workload, {name: value for name, value in lengths.items() if value is not None}, pooling)
        return [each for shape in shapes for each in _at_each_load(shape, concurrency, rate, requests)]

    workloads = planned(bool(inputs))  # a wrong option is reported before any server is asked
    for path in (json_path, plot):
        if path and not os.access(path if path.exists() else path.parent, os.W_OK):
            raise typer.BadParameter(f"cannot write {path}; check its folder")
    seed = secrets.randbits(32) if seed is None else seed

    with exit_on_error(1):
        typed = getattr(context.get_parameter_source("api_key"), "name", None) == "COMMANDLINE"
        servers = _with_keys(urls or [DEFAULT_URL], api_key or [], typed)
        if not workload and asyncio.run(_is_pooling(*servers[0], timeout)):
            workloads = planned(True)
        groups = _run(servers, workloads, runs, seed, model=model, timeout_s=timeout)
    results = [report.median_run(group) for group in groups]
    console = Console()
    if not console.is_terminal:
        console.width = 200  # a file or a pipe has no edge to wrap at
    console.print(report.table(results))
    try:
        if json_path:
            json_path.write_text(report.to_json(seed, results, [run for group in groups for run in group]))
        if plot:
            plot.write_text(to_svg(results), encoding="utf-8")
    except OSError as error:
        complain(f"cannot write the results: {error}")
        raise typer.Exit(1) from None
    _report_trouble(results)


def _with_keys(urls: list[str], keys: list[str], typed: bool) -> list[tuple[str, str]]:
    """Each server with its own key. One key among several servers does not say whose it is, so none is given it."""
    from lockstep.launcher.clients.http import base_url

    urls = list(map(base_url, urls))
    if len(keys) == 1 and len(set(urls)) == 1:
        return [(url, keys[0]) for url in urls]
    remedy = "give --api-key once for each URL, in their order, with '' for a server that needs none"
    if not typed:
        if keys:
            typer.echo(f"Note: {KEY_VARIABLE} is not sent, since it does not say whose key it is; {remedy}", err=True)
        return [(url, "") for url in urls]
    if len(keys) != len(urls):
        raise typer.BadParameter(remedy)
    return list(zip(urls, keys, strict=True))


async def _is_pooling(url: str, key: str, timeout_s: float) -> bool:
    from lockstep.launcher.clients.http import HttpClient
    from lockstep.launcher.clients.pooling import pooling_kind

    async with HttpClient(url, key, timeout_s) as client:
        return pooling_kind(await client.optional("/info")) is not None


def _run(
    servers: list[tuple[str, str]], workloads: list[Workload], runs: int, seed: int, **options: Any
) -> list[list["Result"]]:
    """The runs of each workload on each server. Servers take turns, so that a change in the machine hits them all."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    from lockstep.launcher.tools.load import measure

    pairs = [(workload, server) for workload in workloads for server in servers]
    groups: list[list[Result]] = [[] for _ in pairs]
    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    # Drawing takes processor time from a server on the same machine, so it is rare.
    with Progress(
        *columns, console=console, transient=True, refresh_per_second=2, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("", total=runs * sum(workload.requests for workload, _ in pairs))
        for run in range(runs):
            for group, (workload, (url, key)) in zip(groups, pairs, strict=True):
                label = f"{workload.name} at {workload.load} on {url}"
                bar.update(task, description=label)
                result = measure(
                    url, workload, api_key=key, seed=f"{seed} {run}", on_reply=lambda: bar.advance(task), **options
                )
                console.out(
                    f"{label}: {result.throughput:.1f} {result.unit}/s in {result.seconds:.1f} s", highlight=False
                )
                group.append(result)
    return groups


def _report_trouble(results: list["Result"]) -> None:
    for result in results:
        where = f"{result.workload.name} at {result.workload.load}"
        if result.cut_short:
            warning = f"{where}: {result.cut_short} answers from {result.url} were shorter than asked for"
            typer.echo(f"Warning: {printable(warning)}, so it did less work than the workload names", err=True)
        if result.failed:
            complain(f"{where}: {result.failed} requests failed. The first: {result.first_error}")
    if any(result.failed for result in results):
        raise typer.Exit(1)


def _shapes(names: str | None, lengths: dict[str, Any], pooling: bool) -> list[Workload]:
    if names is not None:
        try:
            shapes = [_NAMED[name.strip()] for name in names.split(",")]
        except KeyError as error:
            raise typer.BadParameter(f"{error} is not one of {', '.join(_NAMED)}", param_hint="--workload") from None
    elif lengths:
        shapes = [Workload(output_tokens=(0, 0), inputs=1, requests=100) if pooling else Workload()]
    else:
        shapes = list((POOLING_WORKLOADS if pooling else WORKLOADS).values())
    kinds = {bool(shape.inputs) for shape in shapes}
    kinds |= {kind for name, kind in (("inputs", True), ("output_tokens", False)) if name in lengths}
    if len(kinds) > 1:
        raise typer.BadParameter(
            f"a model that embeds or scores takes --inputs and the workloads {', '.join(POOLING_WORKLOADS)}; "
            "one that generates takes --output-tokens and the others"
        )
    return [dataclasses.replace(shape, **lengths) for shape in shapes]


def _at_each_load(shape: Workload, concurrency: str | None, rate: str | None, requests: int | None) -> list[Workload]:
    if concurrency and rate:
        raise typer.BadParameter("give --concurrency or --rate, not both")

    def sized(enough: float, **load: Any) -> Workload:
        return dataclasses.replace(shape, requests=requests or max(shape.requests, math.ceil(enough)), **load)

    if rate:
        return [sized(each * _SECONDS_AT_A_RATE, rate=each) for each in _numbers(rate, float, "--rate")]
    if concurrency:
        clients = _numbers(concurrency, int, "--concurrency")
        return [sized(each * _REQUESTS_A_CLIENT, concurrency=each) for each in clients]
    return [sized(0)]


def _numbers(text: str, kind: Callable[[str], float], flag: str) -> list[float]:
    try:
        numbers = [kind(part) for part in text.split(",")]
    except ValueError:
        numbers = []
    if not numbers or not all(0 < number < math.inf for number in numbers):
        raise typer.BadParameter(f"{text!r} is not a positive number or a list such as 1,4,16", param_hint=flag)
    return numbers


def _length_range(text: str | None, flag: str) -> tuple[int, int] | None:
    if text is None:
        return None
    match = re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", text.strip())
    if not match or not 0 < int(match[1]) <= int(match[2] or match[1]):
        raise typer.BadParameter(f"{text!r} is not a length such as 200 or a range such as 30-220", param_hint=flag)
    return int(match[1]), int(match[2] or match[1])
