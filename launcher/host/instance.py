"""A launch's private run directory, and the record in it that `lockstep ps` reads."""

import contextlib
import errno
import fcntl
import json
import os
import re
import secrets
import shutil
import stat
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import get_type_hints

from lockstep.proto.runtime import claims
from lockstep.proto.runtime.errors import StartupError

_LOCK = "lockstep.lock"
_RECORD = "instance.json"
_MODEL = "model"
_ID_LENGTH = 12
_LONGEST_RECORD = 1 << 16
# A socket's path has 107 bytes at most, and ours end like "-<id>/1023.9999/shard-1023.sock".
_LONGEST_PREFIX = 107 - (1 + _ID_LENGTH) - 26


@dataclass(kw_only=True)
class Record:
    id: str
    pid: int
    model: str
    url: str | None = None
    shards: int
    replicas: int
    state: str = "loading"
    fingerprint: str | None = None


class Instance:
    def __init__(self, prefix: str, model: str, shards: int, replicas: int) -> None:
        prefix = _absolute_prefix(prefix)
        self.id = secrets.token_hex(_ID_LENGTH // 2)
        self.directory = Path(f"{prefix}-{self.id}")
        self._record = Record(id=self.id, pid=os.getpid(), model=model, shards=shards, replicas=replicas)
        self._model_files: list[Path] = []
        self._holdings = contextlib.ExitStack()

    def __enter__(self) -> "Instance":
        try:
            self.restore()
            self._reclaim_stale_directories()
        except OSError as error:
            self.__exit__()
            raise StartupError(
                f"cannot make the run directory {self.directory}: {error.strerror}; "
                "point --shard-uds-path into a writable folder with free space"
            ) from None
        return self

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(self.directory, ignore_errors=True)
        self._holdings.close()

    def restore(self) -> None:
        """Makes the directory and what belongs in it, or makes again whatever a cleaner of /tmp has removed."""
        self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        if (found := self.directory.lstat()).st_uid != os.geteuid() or not stat.S_ISDIR(found.st_mode):
            raise PermissionError(errno.EPERM, "something else has taken its place", str(self.directory))
        if not (self.directory / _LOCK).exists():
            self._hold()
        for source in self._model_files:
            (link := self.directory / _MODEL / source.name).parent.mkdir(exist_ok=True)
            if not link.is_symlink():
                link.symlink_to(source)
        if not (self.directory / _RECORD).exists():
            self._write_record()

    def link_model(self, files: list[Path]) -> Path:
        """A folder of links to these files, which lasts as long as the launch."""
        self._model_files = files
        self.restore()
        return self.directory / _MODEL

    def publish(self, state: str, **facts: str | None) -> None:
        self._record = replace(self._record, state=state, **facts)  # type: ignore[arg-type]
        with contextlib.suppress(OSError):  # a full disk may leave `lockstep ps` behind, but must not stop serving
            self.restore()
            self._write_record()

    def _hold(self) -> None:
        self._holdings.close()
        # The lock gets its name only once it is held, so that nobody can take this directory for stale.
        lock = self._holdings.enter_context((self.directory / "new").open("w"))
        fcntl.flock(lock, fcntl.LOCK_EX)
        os.rename(lock.name, self.directory / _LOCK)
        self._holdings.callback(os.close, folder := os.open(self.directory, os.O_RDONLY))
        with contextlib.suppress(OSError):
            fcntl.flock(folder, fcntl.LOCK_SH | fcntl.LOCK_NB)  # systemd-tmpfiles leaves a locked directory alone
        if listing := claims.claim(f"run:{self.directory}"):
            self._holdings.enter_context(listing)

    def _write_record(self) -> None:
        draft = self.directory / "new"
        draft.write_text(json.dumps(asdict(self._record)))
        draft.replace(self.directory / _RECORD)

    def _reclaim_stale_directories(self) -> None:
        sibling = re.compile(re.escape(self.directory.name[:-_ID_LENGTH]) + f"[0-9a-f]{{{_ID_LENGTH}}}")
        for directory in self.directory.parent.iterdir():
            if sibling.fullmatch(directory.name):
                # Any error means that it is alive, another user's, not ours at all, or reclaimed by someone else.
                with contextlib.suppress(OSError):
                    if (found := directory.lstat()).st_uid == os.getuid() and stat.S_ISDIR(found.st_mode):
                        with (directory / _LOCK).open("r+") as lock:
                            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                            shutil.rmtree(directory)


def running() -> list[Record]:
    """This user's live instances, or everyone's for root."""
    records = []
    for directory in claims.held("run:"):
        with contextlib.suppress(OSError, ValueError, TypeError, RecursionError):
            records.append(_read_record(Path(directory, _RECORD)))
    return sorted(records, key=lambda record: record.pid)


def _read_record(path: Path) -> Record:
    """Another user can name any path, and put anything there."""
    if not stat.S_ISREG((found := path.lstat()).st_mode) or os.geteuid() not in (0, found.st_uid):
        raise PermissionError(errno.EPERM, "not a record of this user's", str(path))
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW), "rb") as file:
        record = Record(**json.loads(file.read(_LONGEST_RECORD)))
    if not all(isinstance(getattr(record, name), kind) for name, kind in get_type_hints(Record).items()):
        raise ValueError(f"{path} is not a record")
    if found.st_uid != os.geteuid() and found.st_uid != os.stat(f"/proc/{record.pid}").st_uid:
        raise ValueError(f"{path} speaks for another user's process")
    return record


def _absolute_prefix(given: str) -> str:
    prefix = os.path.abspath(os.path.expanduser(given))
    if given.endswith(("/", ".")) or (os.path.isdir(prefix) and not _may_be_planted(Path(prefix))):
        prefix = os.path.join(prefix, "lockstep")  # a folder may be the only writable place, so stay inside it
    if (length := len(os.fsencode(prefix))) > _LONGEST_PREFIX:
        raise StartupError(
            f"--shard-uds-path {prefix} has {length} bytes, too long for the Unix sockets under it; "
            f"choose one of at most {_LONGEST_PREFIX}"
        )
    if not prefix.isprintable() or set(prefix) & set("%?#"):
        raise StartupError(f"--shard-uds-path {prefix!r} cannot be part of a gRPC address; choose one without % ? or #")
    return prefix


def _may_be_planted(path: Path) -> bool:
    """Whoever made the default prefix a folder could keep every launch out of it, or swap their sockets."""
    return bool(path.parent.stat().st_mode & stat.S_IWOTH) and path.lstat().st_uid not in (0, os.geteuid())
