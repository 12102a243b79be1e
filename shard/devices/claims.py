"""Who holds how much of a GPU or a host. Launches claim before they load, when the memory still looks free.

A claim is a file that its holder keeps locked, so it ends with the process, however that ends.
"""

import contextlib
import fcntl
import json
import logging
import os
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO

from lockstep.proto.runtime.errors import StartupError
from lockstep.shard.units import show_bytes

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Claim:
    instance_id: str
    model_id: str
    pid: int
    num_bytes: int
    growth_bytes: int = 0  # what it may take beyond that, which keeps nobody out

    def __str__(self) -> str:
        return f"launch {self.instance_id} of {self.model_id} (pid {self.pid}) holds {show_bytes(self.num_bytes)}"


def _take(folder: Path, resource: str, claim: Claim, check: Callable[[list[Claim]], None]) -> IO[str]:
    """The claim lasts until the returned file is closed. All users of the machine share `folder`.

    `check` is shown the other claims on the resource, and raises if this one cannot join them.
    """
    with _locked(folder):
        check([other for path in sorted(folder.glob(f"{resource}.*")) if (other := _read_if_held(path))])
        descriptor, _ = tempfile.mkstemp(prefix=f"{resource}.", dir=folder)
        os.fchmod(descriptor, 0o644)
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        file = os.fdopen(descriptor, "w")
        json.dump(asdict(claim), file)
        file.flush()
        return file


def claim_card(folder: Path, uuid: str, name: str, total_bytes: int, claim: Claim) -> IO[str]:
    def check(others: list[Claim]) -> None:
        _require_room(claim, others, name, total_bytes, lambda left: remedy(left, total_bytes))

    return _take(folder, uuid, claim, check)


def claim_host(folder: Path, resource: str, name: str, total_bytes: int, claim: Claim) -> IO[str]:
    """Every shard claims for its whole launch, so that of two launches that race, one wins."""

    def check(claims: list[Claim]) -> None:
        others = list({each.instance_id: each for each in claims if each.instance_id != claim.instance_id}.values())
        _require_room(
            claim, others, name, total_bytes, lambda left: f"stop one, or pass --memory-limit {left >> 20}MiB"
        )
        planned = sum(each.num_bytes + each.growth_bytes for each in (claim, *others))
        if planned > total_bytes and all(each.instance_id != claim.instance_id for each in claims):  # said once
            log.warning(
                "With full KV caches, this launch and %d other(s) would take %s, and %s has %s; "
                "give each a --memory-limit",
                len(others), show_bytes(planned), name, show_bytes(total_bytes),
            )  # fmt: skip

    return _take(folder, resource, claim, check)


def _require_room(claim: Claim, others: list[Claim], name: str, total_bytes: int, advice: Callable[[int], str]) -> None:
    left = max(total_bytes - sum(other.num_bytes for other in others), 0)
    if claim.num_bytes > left:
        raise StartupError(
            f"this launch needs {show_bytes(claim.num_bytes)} of {name}, which has {show_bytes(total_bytes)}, but "
            f"{' and '.join(map(str, others))}; {advice(left)}"
        )


def remedy(left_bytes: int, total_bytes: int) -> str:
    percent = 100 * left_bytes // total_bytes
    share = f", or pass --cuda-memory-fraction {percent / 100:g}" if percent >= 5 else ""
    return f"choose another GPU with CUDA_VISIBLE_DEVICES{share}"


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    with contextlib.suppress(FileExistsError):
        folder.mkdir()
        folder.chmod(0o1777)
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _read_if_held(path: Path) -> Claim | None:
    """What cannot be read is no claim, and another user's leftovers cannot be removed."""
    with (
        contextlib.suppress(OSError, ValueError, TypeError),
        open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)) as file,
    ):
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return Claim(**json.load(file))
        path.unlink()
    return None
