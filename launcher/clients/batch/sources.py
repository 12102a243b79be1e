"""The lines of the files and folders that `lockstep verify` is given."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from lockstep.launcher.clients.batch.requests import count_lines, numbered_lines
from lockstep.launcher.clients.terminal import CommandError
from lockstep.proto.results import LINE_START, RECORDING_GLOB


class Line(NamedTuple):
    place: str  # for a person to find it
    number: int
    text: str | None  # None: its file was deleted before it could be read
    may_be_torn: bool  # it ends a recording, whose writer may be at work or may have been killed


class Sources:
    """Only the lines that are there at the start, since a server may record the replays in the same place."""

    def __init__(self, paths: Sequence[Path]) -> None:
        """A folder stands for its recordings, oldest first."""
        self._counts: dict[Path, int | None] = {}  # None for a pipe
        self._in_folders: set[Path] = set()
        for path in paths:
            if not os.path.isdir(path):
                self._counts[path] = count_lines(path)
                continue
            if not (found := sorted(path.glob(RECORDING_GLOB))):
                raise CommandError(f"{path} has no {RECORDING_GLOB} that you may read; name a folder of --record")
            self._in_folders.update(found)
            for file in found:
                self._counts[file] = 0
                with self._unless_rotated(file):
                    self._counts[file] = count_lines(file)
        self._named = len(paths) > 1 or bool(self._in_folders)

    def count(self) -> int | None:
        return None if None in self._counts.values() else sum(filter(None, self._counts.values()))

    def __iter__(self) -> Iterator[Line]:
        for path in self._counts:
            with self._unless_rotated(path):
                yield from self._lines(path)
                continue
            yield Line(str(path), 0, None, False)

    @contextmanager
    def _unless_rotated(self, path: Path) -> Iterator[None]:
        """Lets pass the failure to read a file that its server has deleted to make room."""
        try:
            yield
        except CommandError:
            if path not in self._in_folders or path.exists():
                raise

    def _lines(self, path: Path) -> Iterator[Line]:
        for number, text in islice(numbered_lines(path, keep_ends=True), self._counts[path]):
            place = f"{path}, line {number}" if self._named else f"line {number}"
            begun = text.startswith(LINE_START) or LINE_START.startswith(text)
            yield Line(place, number, text, begun and not text.endswith("\n") and path.match(RECORDING_GLOB))
