"""Whether a stored result is as it was written, and where it parts from its replay."""

import itertools
import json
from collections.abc import Iterator
from typing import Any

from lockstep.launcher.clients.batch import version1
from lockstep.launcher.clients.batch.requests import VERSION_1_URLS
from lockstep.launcher.clients.determinism import first_differences
from lockstep.launcher.clients.probes import Answer, Token
from lockstep.proto.identity import fingerprint
from lockstep.proto.results import Entry, Proof, StoredResult, checksum, digest, stable

_MOST_SHOWN = 3
_SHOWN_CHARS = 60
_ABSENT = object()
# Who gave an answer. Another server may give the same one, so these are reported and are no difference.
_LABELS = ("line", "release", "commit", "fingerprint", "identity")


def model_name(result: StoredResult) -> str | None:
    body = result.response.body if result.response else None
    return name if isinstance(body, dict) and isinstance(name := body.get("model"), str) else None


def sign_of_edit(entry: Entry, result: StoredResult) -> str | None:
    """What the line itself shows, with no replay."""
    proof, stored = result.lockstep, entry["lockstep"].get("checksum")
    if (proof.version > 1 or stored) and stored != checksum(entry):
        return "its checksum is not that of its members"
    if proof.version == 1 and proof.request and proof.request.url not in VERSION_1_URLS:
        return "version 1 had no such `url`"
    if result.error:
        answered = (
            result.response is not None and result.response.status_code == 200 and result.error.code != "server_error"
        )
        bare = proof == Proof(version=proof.version, line=proof.line, request=proof.request)
        return "it has both an error and an answer" if answered or not bare else None
    if proof.version > 1 and proof.fingerprint != fingerprint(proof.identity):
        return "its fingerprint is not that of its identity"
    return None if proof.digest == digest(proof.tokens) else "its digest is not that of its tokens"


def differences(entry: Entry, stored: StoredResult, fresh: StoredResult) -> list[str]:
    """Where the tokens first part, or else the first members that do."""
    ours, theirs = stored.lockstep.tokens, fresh.lockstep.tokens
    if len(ours) != len(theirs):
        return [f"{len(ours)} choices became {len(theirs)}"]
    for index, pair in enumerate(zip(ours, theirs, strict=True)):
        if digest([pair[0]]) != digest([pair[1]]):
            answers = (Answer("", tuple(Token(text, logprob, id) for id, logprob, text in each)) for each in pair)
            return [f"choice {index}, {place}" for place in first_differences(*answers)] or [f"choice {index}"]
    return list(itertools.islice(_partings(stable(entry), stable(_relabelled(fresh, stored)), ""), _MOST_SHOWN))


def _relabelled(fresh: StoredResult, stored: StoredResult) -> Entry:
    """The replay as the stored result's own server would have written it."""
    entry, was, now = fresh.entry(), stored.lockstep, fresh.lockstep
    proof, body = entry["lockstep"], entry["response"] and entry["response"]["body"]
    proof.update({name: getattr(was, name) for name in _LABELS}, request=stored.entry()["lockstep"]["request"])
    labels = {"system_fingerprint": was.fingerprint, "model": model_name(stored)}
    if stored.lockstep.version == 1:
        for name in version1.NEWER_MEMBERS:
            del proof[name]
        if was.fingerprint == now.fingerprint:
            del labels["model"]  # no checksum vouches for the name, and no upgrade explains another
    if isinstance(body, dict):  # TEI's replies are bare lists
        body.update({name: label for name, label in labels.items() if name in body})
    return entry


def _partings(was: Any, now: Any, path: str) -> Iterator[str]:
    if isinstance(was, dict) and isinstance(now, dict):
        for name in was | now:
            yield from _partings(was.get(name, _ABSENT), now.get(name, _ABSENT), f"{path}.{name}" if path else name)
    elif isinstance(was, list) and isinstance(now, list):
        for index, (one, other) in enumerate(itertools.zip_longest(was, now, fillvalue=_ABSENT)):
            yield from _partings(one, other, f"{path}[{index}]")
    elif isinstance(was, str) and isinstance(now, str):
        if was != now:
            yield from (f"`{path}`, {place}" for place in first_differences(Answer(was, ()), Answer(now, ())))
    elif type(was) is not type(now) or was != now:
        yield f"`{path}`: {_shown(was)} became {_shown(now)}"


def _shown(value: Any) -> str:
    return "nothing" if value is _ABSENT else json.dumps(value)[:_SHOWN_CHARS]
