"""What `lockstep verify` does."""

import asyncio
import heapq
import random
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import typer

from lockstep.launcher.clients.batch import version1
from lockstep.launcher.clients.batch.comparing import differences, model_name, sign_of_edit
from lockstep.launcher.clients.batch.progress import Progress
from lockstep.launcher.clients.batch.requests import POOLING_URLS, BadLine, BatchRequest, count_lines, numbered_lines
from lockstep.launcher.clients.batch.sender import Outcome, Refused, Sender
from lockstep.launcher.clients.terminal import printable
from lockstep.proto.identity import contrast
from lockstep.proto.results import Entry, Proof, StoredResult, parse

SAME, DIFFERENT, UNCHECKED, SKIPPED = "same", "different", "not checked", "error lines skipped"


@dataclass(frozen=True)
class _Replay:
    request: BatchRequest
    entry: Entry
    stored: StoredResult


class Verdict(NamedTuple):
    counts: Counter[str]
    notes: list[str]  # how the server differs from the results' own
    compared: str  # what the replays consist of, which one server's model decides


def verify_file(path: Path, sender: Sender, sample: int | None, seed: int) -> Verdict:
    """Prints each result that is not the same."""
    progress, notes = Progress(None if sample else count_lines(path)), dict[str, None]()
    compared = "token id and logprob"

    def emit(outcome: Outcome) -> None:
        progress.counts[outcome.kind] += 1
        if outcome.text:
            progress.clear()
            typer.echo(outcome.text.decode())

    def read() -> Iterator[_Replay]:
        for number, text in numbered_lines(path):
            if isinstance(found := _read(number, text), Outcome):
                emit(found)
            else:
                yield found

    async def work(replay: _Replay) -> Outcome:
        nonlocal compared
        name = _name(replay.request.line, replay.stored)
        try:
            fresh, places = await _compare(sender, replay)
        except Refused as refusal:
            return _outcome(UNCHECKED, f"{name}: not checked: the server did not answer it: {refusal}")
        if replay.request.url in POOLING_URLS:
            compared = "vector and score"
        notes.update(dict.fromkeys(_describe_change(replay.stored, fresh)))
        if not places:
            return Outcome(SAME)
        verdict = "is the same" if replay.stored.lockstep.fingerprint == fresh.lockstep.fingerprint else "differs"
        return _outcome(DIFFERENT, "\n  ".join([f"{name} differs; the fingerprint {verdict}", *places]))

    replays: Iterable[_Replay] = read()
    if sample:
        draw = random.Random(seed).random
        replays = sorted(heapq.nsmallest(sample, replays, key=lambda _: draw()), key=lambda each: each.request.line)
    jobs: Iterable[tuple[BatchRequest | BadLine, _Replay]] = ((replay.request, replay) for replay in replays)
    try:
        asyncio.run(sender.each(jobs, work, emit, progress.show))
    finally:
        progress.clear()
    return Verdict(progress.counts, sorted(notes), compared)


def _read(number: int, text: str) -> _Replay | Outcome:
    """What to replay, or the outcome of a line that needs no server."""
    try:
        stored = StoredResult.of(entry := parse(text))
        sign = sign_of_edit(entry, stored)
    except (RecursionError, ValueError) as cause:
        return _outcome(UNCHECKED, f"line {number}: not checked: {cause}")
    if sign:
        return _outcome(DIFFERENT, f"{_name(number, stored)} was changed after it was written: {sign}")
    if stored.error:
        return Outcome(SKIPPED)
    if (request := stored.lockstep.request) is None or stored.custom_id is None:
        return _outcome(UNCHECKED, f"line {number}: not checked: it has no request")
    return _Replay(BatchRequest(number, stored.custom_id, request.url, request.body, len(text)), entry, stored)


async def _compare(sender: Sender, replay: _Replay) -> tuple[StoredResult, list[str]]:
    """The replay, and where the stored result parts from it."""
    request, stored = replay.request, replay.stored
    if stored.lockstep.version > 1:
        fresh = await sender.answer(request, stored.lockstep.seed, stored.lockstep.template_date)
        return fresh, differences(replay.entry, stored, fresh)
    tried = []
    async for fresh in version1.replays(sender, request, stored):
        tried.append((fresh, differences(replay.entry, stored, fresh)))
        if not tried[-1][1]:
            return tried[-1]
    return tried[0]


def _describe_change(stored: StoredResult, fresh: StoredResult) -> Iterator[str]:
    if model_name(stored) != model_name(fresh):
        yield f"The model's name differs: {model_name(stored)} became {model_name(fresh)}"
    was, now = stored.lockstep, fresh.lockstep
    if was.fingerprint == now.fingerprint:
        yield f"The fingerprint is the same: {was.fingerprint}"
        return
    note = f"The fingerprint differs: {was.fingerprint} became {now.fingerprint}"
    if was.identity and now.identity:  # version 1 has none
        note += f" ({contrast(was.identity, now.identity, 'became')})"
    if (release := _release(was)) == _release(now):
        yield f"{note}. Both are {release}"
    else:
        remedy = f"install the release that gave them, {release}, and launch it with the same model and flags"
        yield f"{note}. To replay the old answers, {remedy}"


def _release(proof: Proof) -> str:
    release, commit = (proof.release, proof.commit) if proof.release else (version1.RELEASE, version1.COMMIT)
    return f"Lockstep {release} (commit {commit or 'unknown'})"


def _name(number: int, stored: StoredResult) -> str:
    return f"line {number} ({stored.custom_id!r})"


def _outcome(kind: str, text: str) -> Outcome:
    return Outcome(kind, printable(text).encode())
