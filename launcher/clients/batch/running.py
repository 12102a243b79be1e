"""What `lockstep run` does."""

import asyncio
import itertools
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import typer

from lockstep.launcher.clients.batch.output import OutputFile
from lockstep.launcher.clients.batch.progress import Progress
from lockstep.launcher.clients.batch.requests import BadLine, BatchRequest, count_lines, read_requests
from lockstep.launcher.clients.batch.results import failure
from lockstep.launcher.clients.batch.sender import Outcome, Refused, Sender
from lockstep.proto.results import StoredResult

ANSWERED, FAILED = "answered", "failed"


def run_file(
    source: Path, target: Path, connect: Callable[[], Sender], check_alive: Callable[[], None]
) -> Counter[str]:
    """How many lines of the whole file were answered and failed. It connects only if there is something left to do."""
    progress, fingerprints = Progress(count_lines(source)), set[str]()
    requests = read_requests(source)

    def kind(result: StoredResult) -> str:
        if (fingerprint := result.lockstep.fingerprint) and fingerprint not in fingerprints:
            if fingerprints:
                progress.clear()
                typer.echo(f"Warning: the server's fingerprint changes near line {result.lockstep.line}", err=True)
            fingerprints.add(fingerprint)
        return FAILED if result.error else ANSWERED

    async def work(request: BatchRequest | BadLine) -> Outcome:
        result = await _result(sender, request)
        return Outcome(kind(result), result.encode())

    def emit(outcome: Outcome) -> None:
        output.write(outcome.text)
        progress.counts[outcome.kind] += 1

    def tick(trouble: str | None) -> None:
        check_alive()
        progress.show(trouble)

    with OutputFile(target) as output:
        progress.counts.update(map(kind, output.resume(requests)))
        if first := next(requests, None):
            if progress.counts:
                typer.echo(f"Resuming at line {first.line}", err=True)
            sender = connect()
            progress.start()
            try:
                jobs = ((request, request) for request in itertools.chain([first], requests))
                asyncio.run(sender.each(jobs, work, emit, tick))
            finally:
                progress.clear()
    return progress.counts


async def _result(sender: Sender, request: BatchRequest | BadLine) -> StoredResult:
    if isinstance(request, BadLine):
        return failure(request, "invalid_line", request.cause)
    try:
        return await sender.answer(request)
    except Refused as refusal:
        return failure(request, refusal.code, str(refusal), refusal.response)
