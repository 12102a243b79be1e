"""The helper process that writes the lines. A token's JSON and hashes cost too much to make under the router's GIL."""

import os
from collections.abc import Sequence
from pathlib import Path

from lockstep.router.recording.call import Call, Outcome
from lockstep.router.recording.files import Files
from lockstep.router.recording.lines import line
from lockstep.router.text.sandbox_worker import Worker

_NICENESS = 10  # so that on a busy machine it gives way to the router and the shards


class Writer:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._files: Files | None = None
        self._token_texts: dict[int, str] = {}
        os.nice(_NICENESS)

    def write(self, folder: str, max_bytes: int, calls: Sequence[Call]) -> list[tuple[Outcome, str]]:
        """Each call's outcome, with its cause. All lines are made first, so what runs out of memory wrote nothing."""
        files = self._files = self._files or Files(Path(folder), max_bytes)
        ids = set[int]().union(*(choice.ids for call in calls for choice in call.choices))
        if unknown := list(ids.difference(self._token_texts)):
            self._token_texts.update(zip(unknown, self._worker.ask("token_texts", unknown), strict=True))
        lines = [line(call, self._token_texts) for call in calls]
        try:
            with files.turn():
                return [_append(files, each) for each in lines]
        except OSError as error:
            return [_failure(error)] * len(lines)


def _append(files: Files, text: bytes) -> tuple[Outcome, str]:
    if len(text) > files.max_bytes:
        return "too_large", "its line is larger than --record-max-size; raise that"
    try:
        files.append(text)
    except OSError as error:
        return _failure(error)
    return "written", ""


def _failure(error: OSError) -> tuple[Outcome, str]:
    return "write_failed", f"{error.strerror}; check the folder of --record, and that its disk has room"
