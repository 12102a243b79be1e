"""The file that `lockstep run` writes. It is its own record of progress: results are in input order."""

import codecs
import fcntl
import json
import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from lockstep.launcher.clients.batch.requests import SPOIL, BadLine, BatchRequest, numbered_lines
from lockstep.launcher.clients.batch.results import is_for
from lockstep.launcher.clients.terminal import CommandError
from lockstep.proto.results import LINE_START, StoredResult, parse


class OutputFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._encoding = "utf-8"

    def __enter__(self) -> Self:
        with self._writing():
            self._file = open(self._path, "ab", buffering=0)
            self._is_regular = self._path.is_file()
        try:
            if self._is_regular:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise CommandError(f"another run is writing {self._path}; stop it, or choose another --output") from None
        except OSError:
            pass  # some network file systems have no locks
        return self

    def __exit__(self, *_: object) -> None:
        with self._file, self._writing():
            if self._is_regular:
                os.fsync(self._file.fileno())

    def resume(self, requests: Iterator[BatchRequest | BadLine]) -> Iterator[StoredResult]:
        """The results that are there already, each taking its request. Nothing is changed unless all of them match."""
        if not self._is_regular or not self._path.stat().st_size:
            return
        with self._path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
            self._encoding = _encoding_past_the_mark(data[:4])
            mark = "\ufeff".encode(self._encoding)
            whole_bytes = len(mark) if data[: len(mark)] == mark else 0
            for ending in "\n\r":  # in this order, a file without the second is not read whole in search of it
                whole_bytes = _past_last(data, ending.encode(self._encoding), whole_bytes)
            tail = data[whole_bytes:].decode(self._encoding, SPOIL).lstrip("\ufeff")
        cut_short = None
        for number, text in numbered_lines(self._path):
            if cut_short:
                raise cut_short
            try:
                entry = parse(text)
            except ValueError as cause:
                cut_short = self._refusal(number, str(cause))
                if not tail or not LINE_START.startswith(tail[: len(LINE_START)].removesuffix("\udcff")):
                    raise cut_short from None
                continue
            try:
                result = StoredResult.of(entry)
            except ValueError as cause:
                raise self._refusal(number, str(cause)) from None
            if (request := next(requests, None)) is None or not is_for(result, request):
                place = f"line {request.line} of the input" if request else "any line of the input"
                raise self._refusal(number, f"it is not the result of {place}")
            yield result
        if cut_short:
            with self._writing():
                self._file.truncate(whole_bytes)
        elif tail:
            self.write(b"\n")

    def write(self, line: bytes) -> None:
        """Takes UTF-8, and writes it in the encoding that the file was last saved in."""
        data = line.decode().encode(self._encoding)
        with self._writing():
            while data:
                data = data[self._file.write(data) :]

    def _refusal(self, number: int, cause: str) -> CommandError:
        return CommandError(f"cannot resume from line {number} of {self._path}: {cause}; choose another --output")

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise CommandError(f"cannot write {self._path}: {error.strerror}") from None


def _encoding_past_the_mark(start: bytes) -> str:
    """The codec that appends to a file: it has the file's byte order, and writes no second mark."""
    encoding = json.detect_encoding(start)
    if encoding in ("utf-16", "utf-32"):
        return f"{encoding}-{'le' if start.startswith(codecs.BOM_LE) else 'be'}"
    return encoding.removesuffix("-sig")


def _past_last(data: mmap.mmap, character: bytes, start: int) -> int:
    """`start` if there is none from there on. Its bytes may also occur across two others."""
    place = data.rfind(character, start)
    while place > 0 and place % len(character):
        place = data.rfind(character, start, place + len(character) - 1)
    return place + len(character) if place >= 0 else start
