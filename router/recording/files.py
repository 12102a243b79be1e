"""The folder of a recording, which several launches may share."""

import fcntl
import os
import re
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

from lockstep.proto.results import RECORDING_GLOB
from lockstep.proto.runtime.errors import StartupError

_FILES = 16  # that share the size, so rotation deletes this fraction of it at a time
_OURS = re.compile(r"lockstep-record-\d{8}T\d{6}\.\d{6}Z-[0-9a-f]{16}\.jsonl")
_LOCK = ".lockstep-record.lock"


def check_folder(folder: Path) -> None:
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise StartupError(f"cannot write in {folder}: {error.strerror}; give --record a folder of your own") from None


class Files:
    """Appends to a file of its own, and keeps the files of all launches together within `max_bytes`."""

    def __init__(self, folder: Path, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self._folder = folder
        self._own: Path | None = None
        self._sizes: dict[Path, int] = {}  # the least recently written comes first
        self._total = 0

    @contextmanager
    def turn(self) -> Iterator[None]:
        """For some calls of `append`. Between turns, anyone may have moved or deleted any file, or the folder."""
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        with open(self._folder / _LOCK, "ab", opener=_private) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            found = []
            for path in self._folder.glob(RECORDING_GLOB):
                with suppress(FileNotFoundError):
                    if _OURS.fullmatch(path.name):
                        status = path.lstat()
                        found.append((status.st_mtime_ns, path, status.st_size))
            self._sizes = {path: size for _, path, size in sorted(found)}
            self._total = sum(self._sizes.values())
            yield

    def append(self, line: bytes) -> None:
        """All of it, or else none, with an OSError. It must have `max_bytes` at most."""
        while self._total + len(line) > self.max_bytes:
            oldest = next(iter(self._sizes))
            oldest.unlink(missing_ok=True)
            self._total -= self._sizes.pop(oldest)
        size = self._sizes.get(self._own) if self._own else None
        if self._own is None or size is None or (size and size + len(line) > self.max_bytes // _FILES):
            name = f"{datetime.now(UTC):%Y%m%dT%H%M%S.%f}Z-{secrets.token_hex(8)}"
            self._own, size = self._folder / RECORDING_GLOB.replace("*", name), 0
        try:
            with open(self._own, "ab", opener=_private) as file:
                file.write(line)
        except OSError:
            own, self._own = self._own, None  # if it cannot be mended, the torn line stays its last
            if size:
                os.truncate(own, size)
                self._own = own
            else:
                own.unlink(missing_ok=True)
            raise
        self._sizes.pop(self._own, None)
        self._sizes[self._own] = size + len(line)
        self._total += len(line)


def _private(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)
