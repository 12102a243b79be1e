"""Memory that the CPU ranks of one host share. It has no name, so nothing can collide with it or outlive the ranks."""

import mmap
import os
import socket
import tempfile
import time
from pathlib import Path

import torch
from torch import Tensor

from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.settings import ShardSettings

RETRY_S = 0.002


def share_memory(settings: ShardSettings, num_bytes: int) -> Tensor:
    """Zeroed uint8 memory. Rank 0 makes it and hands its descriptor to the others, through the run directory."""
    path = Path(settings.run_dir, "memory")
    if settings.rank == 0:
        descriptor = _create(settings.run_dir, num_bytes)
        _hand_out(descriptor, path, settings)
    else:
        descriptor = _receive(path, settings)
    try:
        memory = mmap.mmap(descriptor, num_bytes, flags=mmap.MAP_SHARED | mmap.MAP_POPULATE)
    finally:
        os.close(descriptor)
    return torch.frombuffer(memory, dtype=torch.uint8)


def _create(run_dir: str, num_bytes: int) -> int:
    """A memfd does not count against /dev/shm, which containers keep small. Some builds of Python lack the call."""
    try:
        descriptor = os.memfd_create("lockstep-gather")
    except (AttributeError, OSError):
        with tempfile.TemporaryFile(dir=run_dir) as file:
            descriptor = os.dup(file.fileno())
    try:
        os.posix_fallocate(descriptor, 0, num_bytes)  # now, rather than with SIGBUS in the middle of a step
    except OSError as error:
        os.close(descriptor)
        raise StartupError(
            f"cannot set aside {num_bytes:,} bytes of memory for the shards to share ({error.strerror}); "
            "free some, or lower --max-batch-prefill-tokens"
        ) from error
    return descriptor


def _hand_out(descriptor: int, path: Path, settings: ShardSettings) -> None:
    with socket.socket(socket.AF_UNIX) as listener:
        listener.settimeout(settings.startup_timeout_s)
        listener.bind(str(path))
        listener.listen(settings.world_size)
        for _ in range(settings.world_size - 1):
            with listener.accept()[0] as peer:
                socket.send_fds(peer, [b"\0"], [descriptor])
    path.unlink()


def _receive(path: Path, settings: ShardSettings) -> int:
    deadline = time.monotonic() + settings.startup_timeout_s
    with socket.socket(socket.AF_UNIX) as peer:
        peer.settimeout(settings.startup_timeout_s)
        while peer.connect_ex(str(path)):
            if time.monotonic() > deadline:
                raise TimeoutError("rank 0 never offered its shared memory")
            time.sleep(RETRY_S)
        _, descriptors, _, _ = socket.recv_fds(peer, 1, 1)
    if not descriptors:
        raise ConnectionError("rank 0 ended before it had shared its memory")
    return descriptors[0]
