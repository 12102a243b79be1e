"""What `lockstep verify` does."""

import asyncio
import heapq
import random
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import typer

from lockstep.launcher.clients.batch.progress import Progress
from lockstep.launcher.clients.batch.requests import BadLine, BatchRequest, count_lines, numbered_lines
from lockstep.launcher.clients.batch.results import StoredResult, digest
from lockstep.launcher.clients.batch.sender import Outcome, Sender
from lockstep.launcher.clients.determinism import first_differences
from lockstep.launcher.clients.probes import Answer, Token
from lockstep.launcher.clients.terminal import printable

SAME, DIFFERENT, UNCHECKED, SKIPPED = "same", "different", "not checked", "error lines skipped"

Replay = tuple[BatchRequest, StoredResult]


def verify_file(path: Path, sender: Sender, sample: int | None, seed: int) -> tuple[Counter[str], set[tuple[Any, Any]]]:
    """Prints each result that is not the same. Returns the counts, and the pairs of stored and present fingerprints."""
    progress, fingerprints = Progress(None if sample else count_lines(path)), set()

    def emit(outcome: Outcome) -> None:
        progress.counts[outcome.kind] += 1
        if outcome.text:
            progress.clear()
            typer.echo(printable(outcome.text.decode()))

    def read() -> Iterator[Replay]:
        for number, text in numbered_lines(path):
            try:
                result = StoredResult.decode(text)
            except ValueError as cause:
                emit(Outcome(UNCHECKED, f"line {number}: not checked: {cause}".encode()))
                continue
            if request := result.lockstep.request if not result.error or result.lockstep.digest else None:
                yield BatchRequest(number, result.custom_id or "", request.url, request.body), result
            elif result.error:
                emit(Outcome(SKIPPED))
            else:
                emit(Outcome(UNCHECKED, f"line {number}: not checked: it has no request".encode()))

    async def work(replay: Replay) -> Outcome:
        request, stored = replay
        fresh = await sender.answer(request, stored.lockstep.seed)
        name = f"line {request.line} ({stored.custom_id!r})"
        if fresh.error:
            cause = fresh.error.message.partition(": ")[2]
            return Outcome(UNCHECKED, f"{name}: not checked: the server did not answer it: {cause}".encode())
        was, now = stored.lockstep.fingerprint, fresh.lockstep.fingerprint
        fingerprints.add((was, now))
        if not (differences := _differences(stored, fresh)):
            return Outcome(SAME)
        verdict = "the fingerprint is the same" if was == now else f"the fingerprint differs: {was} became {now}"
        return Outcome(DIFFERENT, "\n  ".join([f"{name} differs; {verdict}", *differences]).encode())

    replays: Iterable[Replay] = read()
    if sample:
        draw = random.Random(seed).random
        replays = sorted(heapq.nsmallest(sample, replays, key=lambda _: draw()), key=lambda replay: replay[0].line)
    jobs: Iterable[tuple[BatchRequest | BadLine, Replay]] = ((replay[0], replay) for replay in replays)
    try:
        asyncio.run(sender.each(jobs, work, emit, progress.show))
    finally:
        progress.clear()
    return progress.counts, fingerprints


def describe_change(was: str | None, now: str | None) -> str:
    if was == now:
        return f"The fingerprint is the same: {was}"
    return f"The fingerprint differs: {was} became {now}"


def _differences(stored: StoredResult, fresh: StoredResult) -> list[str]:
    """The first place where they part. The digest decides, and the stored tokens and text must agree with it."""
    ours, theirs = stored.lockstep, fresh.lockstep
    if ours.digest != digest(ours.tokens):
        return ["its digest is not that of its tokens, so the line was changed after it was written"]
    if len(ours.tokens) != len(theirs.tokens):
        return [f"{len(ours.tokens)} choices became {len(theirs.tokens)}"]
    for index, pair in enumerate(zip(ours.tokens, theirs.tokens, strict=True)):
        if digest([pair[0]]) != digest([pair[1]]):
            answers = (Answer("", tuple(Token(text, logprob, id) for id, logprob, text in each)) for each in pair)
            return [f"choice {index}, {place}" for place in first_differences(*answers)] or [f"choice {index}"]
    was, now = _said(stored), _said(fresh)
    if len(was) != len(now):
        return ["the tokens are the same, but the stored response does not have their choices"]
    for index, (one, other) in enumerate(zip(was, now, strict=True)):
        for place in first_differences(Answer(one, ()), Answer(other, ())):
            return [f"choice {index} has the same tokens but another text, from {place}"]
    return []


def _said(result: StoredResult) -> list[str]:
    """Each choice's text and calls, without the calls' ids, which are random."""

    def text_of(choice: dict[str, Any]) -> str:
        message = choice.get("message") or {}
        calls = [
            f"{call['function']['name']}({call['function']['arguments']})" for call in message.get("tool_calls") or ()
        ]
        return "\n".join([choice.get("text") or message.get("content") or "", *calls])

    try:
        return list(map(text_of, result.response.body["choices"])) if result.response else []
    except (AttributeError, LookupError, TypeError):
        return []
