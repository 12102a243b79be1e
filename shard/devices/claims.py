"""Who holds how much of a card. Launches claim before they load, when the driver still shows the card as empty.

A claim is a file that its holder keeps locked, so it ends with the process, however that ends.
"""

import contextlib
import fcntl
import json
import os
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO

from lockstep.proto.runtime.errors import StartupError
from lockstep.shard.units import show_bytes


@dataclass(frozen=True)
class Claim:
    instance_id: str
    model_id: str
    pid: int
    num_bytes: int

    def __str__(self) -> str:
        return f"launch {self.instance_id} of {self.model_id} (pid {self.pid}) holds {show_bytes(self.num_bytes)}"


def claim_card(folder: Path, uuid: str, name: str, total_bytes: int, claim: Claim) -> IO[str]:
    """The claim lasts until the returned file is closed. All users of the machine share `folder`."""
    with _locked(folder):
        others = [other for path in sorted(folder.glob(f"{uuid}.*")) if (other := _read_if_held(path))]
        left = total_bytes - sum(other.num_bytes for other in others)
        if claim.num_bytes > left:
            raise StartupError(
                f"this launch needs {show_bytes(claim.num_bytes)} of {name}, which has {show_bytes(total_bytes)}, but "
                f"{' and '.join(map(str, others))}; {remedy(left, total_bytes)}"
            )
        descriptor, _ = tempfile.mkstemp(prefix=f"{uuid}.", dir=folder)
        os.fchmod(descriptor, 0o644)
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        file = os.fdopen(descriptor, "w")
        json.dump(asdict(claim), file)
        file.flush()
        return file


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
