"""What --record costs: two routers, of which one records, take the same load in turns."""

import os
import statistics
import tempfile
import time
from dataclasses import astuple, dataclass

import psutil

from benchmarks.router import streaming
from benchmarks.router.streaming import Router, Throughput


@dataclass(frozen=True)
class Cost:
    plain: Throughput
    recorded: Throughput
    writer_us: float  # the helper's CPU time for a token
    lost: int  # calls that got no line


def measure(model_path: str, streams: int, new_tokens: int, rounds: int) -> dict[str, Cost]:
    """The medians for each route. The router's CPU time runs until the lines are written."""
    cores, costs = os.sched_getaffinity(0), {}
    with tempfile.TemporaryDirectory() as folder, streaming.running_router(model_path) as plain:
        os.sched_setaffinity(0, cores)
        with streaming.running_router(model_path, folder) as recorder:
            _run(recorder, streaming.ROUTES[0], streams, new_tokens)
            children = psutil.Process(recorder.pid).children()
            writer = next(child.pid for child in children if "recording" in " ".join(child.cmdline()))
            os.sched_setaffinity(writer, cores)  # it inherited the router's one core
            for route in streaming.ROUTES:
                streaming.measure(plain, route, streams, new_tokens)
                _run(recorder, route, streams, new_tokens)
                before, lost = streaming.cpu_seconds(writer), _lost(recorder)
                pairs = [
                    (streaming.measure(plain, route, streams, new_tokens), _run(recorder, route, streams, new_tokens))
                    for _ in range(rounds)
                ]
                writer_us = (streaming.cpu_seconds(writer) - before) / (rounds * streams * new_tokens) * 1e6
                without, recorded = map(_median, zip(*pairs, strict=True))
                costs[route] = Cost(without, recorded, writer_us, _lost(recorder) - lost)
    return costs


def _run(router: Router, route: str, streams: int, new_tokens: int) -> Throughput:
    wanted = router.metric("lockstep_recorded_total") + streams
    rate = streaming.measure(router, route, streams, new_tokens)
    before = router.cpu_seconds()
    time.sleep(0.2 + streams * new_tokens * 5e-6)  # polling would cost the router more than the lines do
    spent = router.cpu_seconds() - before
    while router.metric("lockstep_recorded_total") < wanted:
        time.sleep(0.1)
    total_us = rate.total_us + spent / (streams * new_tokens) * 1e6
    return Throughput(rate.tokens_per_second, total_us, rate.planning_us, rate.commit_us)


def _lost(router: Router) -> int:
    return round(router.metric("lockstep_recorded_total") - router.metric("lockstep_recorded_total", "written"))


def _median(rates: tuple[Throughput, ...]) -> Throughput:
    return Throughput(*map(statistics.median, zip(*map(astuple, rates), strict=True)))
