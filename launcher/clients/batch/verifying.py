"""What `lockstep verify` does."""

import asyncio
import heapq
import random
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import typer

from lockstep.launcher.clients.batch import recorded, version1
from lockstep.launcher.clients.batch.comparing import differences, model_name, sign_of_edit
from lockstep.launcher.clients.batch.progress import Progress
from lockstep.launcher.clients.batch.requests import POOLING_URLS, BadLine, BatchRequest
from lockstep.launcher.clients.batch.results import unnamed
from lockstep.launcher.clients.batch.sender import Outcome, Refused, Sender
from lockstep.launcher.clients.batch.sources import Line, Sources
from lockstep.launcher.clients.terminal import printable
from lockstep.proto.identity import contrast
from lockstep.proto.results import Entry, Proof, StoredResult, parse

SAME, DIFFERENT, UNCHECKED, SKIPPED = "same", "different", "not checked", "error lines skipped"
EMPTY, TORN = "ended before their first token", "unfinished last lines skipped"


@dataclass(frozen=True)
class _Replay:
    name: str
    request: BatchRequest
    entry: Entry
    stored: StoredResult


class Verdict(NamedTuple):
    counts: Counter[str]
    notes: list[str]  # how the server differs from the results' own
    compared: str  # what the replays consist of, which one server's model decides


def verify_files(paths: Sequence[Path], sender: Sender, sample: int | None, seed: int) -> Verdict:
    """Prints each result that is not the same."""
    sources = Sources(paths)
    progress, notes = Progress(None if sample else sources.count()), dict[str, None]()
    compared = "token id and logprob"

    def emit(outcome: Outcome) -> None:
        progress.counts[outcome.kind] += 1
        if outcome.text:
            progress.clear()
            typer.echo(outcome.text.decode())

    def read() -> Iterator[_Replay]:
        for line in sources:
            if isinstance(found := _read(line), Outcome):
                emit(found)
            else:
                yield found

    async def work(replay: _Replay) -> Outcome:
        nonlocal compared
        name = replay.name
        try:
            fresh, places = await _compare_by_any_name(sender, replay)
        except Refused as refusal:
            return _outcome(UNCHECKED, f"{name}: not checked: the server did not answer it: {refusal}")
        except recorded.Unconfirmable as cause:
            return _outcome(UNCHECKED, f"{name}: not checked: {cause}")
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
        chosen = heapq.nsmallest(sample, enumerate(replays), key=lambda _: draw())
        replays = [replay for _, replay in sorted(chosen, key=lambda each: each[0])]
    jobs: Iterable[tuple[BatchRequest | BadLine, _Replay]] = ((replay.request, replay) for replay in replays)
    try:
        asyncio.run(sender.each(jobs, work, emit, progress.show))
    finally:
        progress.clear()
    return Verdict(progress.counts, sorted(notes), compared)


def _read(line: Line) -> _Replay | Outcome:
    """What to replay, or the outcome of a line that needs no server."""
    place, number, text, may_be_torn = line
    if text is None:
        return _outcome(UNCHECKED, f"{place}: not checked: it was deleted meanwhile; verify a copy of the folder")
    try:
        stored = StoredResult.of(entry := parse(text))
        sign = sign_of_edit(entry, stored)
    except (RecursionError, ValueError) as cause:
        return Outcome(TORN) if may_be_torn else _outcome(UNCHECKED, f"{place}: not checked: {cause}")
    name = f"{place} ({stored.custom_id!r})"
    if sign:
        return _outcome(DIFFERENT, f"{name} was changed after it was written: {sign}")
    if stored.error:
        return Outcome(SKIPPED)
    if (request := stored.lockstep.request) is None or stored.custom_id is None:
        return _outcome(UNCHECKED, f"{place}: not checked: it has no request")
    was = stored.lockstep.recording
    if was and not (stored.response or any(stored.lockstep.tokens) or any(was.texts) or any(was.finish_reasons)):
        return Outcome(EMPTY)
    return _Replay(name, BatchRequest(number, stored.custom_id, request.url, request.body, len(text)), entry, stored)


async def _compare_by_any_name(sender: Sender, replay: _Replay) -> tuple[StoredResult, list[str]]:
    """A model's name is a label, which this server may not share. An adapter's chooses the weights."""
    try:
        return await _compare(sender, replay)
    except Refused as refusal:
        request, identity = replay.request, replay.stored.lockstep.identity
        is_unknown = refusal.response and refusal.response.status_code == 404
        if not is_unknown or not identity or "adapter" in identity or (body := unnamed(request.body)) == request.body:
            raise
    return await _compare(sender, replace(replay, request=replace(request, body=body)))


async def _compare(sender: Sender, replay: _Replay) -> tuple[StoredResult, list[str]]:
    """The replay, and where the stored result parts from it."""
    request, stored = replay.request, replay.stored
    if was := stored.lockstep.recording:
        fresh = await recorded.replay(sender, request, stored, was)
        return fresh, differences(replay.entry, stored, fresh)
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


def _outcome(kind: str, text: str) -> Outcome:
    return Outcome(kind, printable(text).encode())
