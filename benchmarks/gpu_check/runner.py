"""Runs a check in a process of its own: a CUDA fault lasts until exit, and a hung kernel cannot be interrupted."""

import multiprocessing
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection

import psutil

from benchmarks.gpu_check.scale import Finding, Setup

Check = Callable[[Setup], Iterator[Finding]]


def run_check(check: Check, setup: Setup, seconds: float) -> Iterator[Finding]:
    """However the check ends, its findings so far are kept, and nothing that it started is left."""
    if seconds <= 0:
        yield Finding("not run: the time was used up; raise --minutes", False)
        return
    deadline, context = time.monotonic() + seconds, multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_report, args=(check, setup, sender))
    process.start()
    sender.close()
    try:
        while receiver.poll(max(deadline - time.monotonic(), 0)):
            if (finding := receiver.recv()) is None:
                return
            yield finding
        yield Finding(f"stopped after {seconds:.0f} s", False)
    except EOFError:
        process.join()
        yield Finding(f"its process ended with status {process.exitcode}", False)
    finally:
        if process.is_alive():
            _kill_tree(process.pid)
        process.join()
        receiver.close()


def _report(check: Check, setup: Setup, sender: Connection) -> None:
    try:
        for finding in check(setup):
            sender.send(finding)
    except Exception:
        sender.send(Finding(traceback.format_exc().strip(), False))
    sender.send(None)


def _kill_tree(pid: int | None) -> None:
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        for process in [*root.children(recursive=True), root]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
