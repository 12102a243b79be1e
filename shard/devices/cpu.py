"""The CPU as a device, and how much memory its machine or container has."""

from __future__ import annotations

import logging
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from lockstep.kernels.cpu import ops as cpu_ops
from lockstep.kernels.ops import Ops
from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.settings import ShardSettings
from lockstep.shard.devices.claims import Claim, claim_host
from lockstep.shard.devices.device import Footprint

if TYPE_CHECKING:
    from torch.distributed import Store

log = logging.getLogger(__name__)

# Python, torch, gRPC and the messages in flight. A CUDA build of torch loads its GPU libraries even when unused.
RUNTIME_BYTES = (768 if torch.version.cuda else 320) << 20


def footprint(settings: ShardSettings, dtype: torch.dtype) -> Footprint:
    return Footprint(
        device_type="cpu",
        total_bytes=settings.memory.device_bytes or memory_bytes(),
        runtime_bytes={"Python and libraries": RUNTIME_BYTES},
        activation_dtype=torch.float32,
        kv_dtype=torch.float16,
        packed_bytes=cpu_ops.packed_bytes,
        scratch_bytes=partial(cpu_ops.scratch_bytes, threads=settings.threads),
    )


def open_device(settings: ShardSettings, dtype: torch.dtype, planned_bytes: int) -> HostDevice:
    if settings.cpu_isa not in (None, *(isas := cpu_ops.available_isas())):
        raise StartupError(f"this CPU cannot run --cpu-isa {settings.cpu_isa}; choose one of {', '.join(isas)}")
    ops = cpu_ops.CpuOps(settings.threads, settings.cores, settings.cpu_isa)
    return HostDevice(ops, f"cpu ({ops.isa})")


class HostDevice:
    backend = "cpu"
    synchronous = True

    def __init__(self, ops: Ops, name: str) -> None:
        self.ops = ops
        self.name = name

    def bind_thread(self) -> None:
        pass

    def pinned(self, num_bytes: int) -> Tensor:
        return torch.empty(num_bytes, dtype=torch.uint8)

    def copy(self, source: Tensor, target: Tensor) -> None:
        target.copy_(source)

    def fence(self) -> Callable[[], None]:
        return lambda: None

    def connect(self, store: Store) -> None:
        """CPU ranks have only the host's transports."""

    def self_test(self, check: Callable[[Ops], None]) -> None:
        """There is none: the test suite runs these very kernels."""


def memory_bytes(root: Path = Path("/")) -> int:
    """The machine's memory, or the lowest limit of any cgroup that this process is in."""
    return min(size for _, _, size in _memories(root))


def claim_memory(settings: ShardSettings, num_bytes: int, growth_bytes: int) -> ExitStack:
    """Holds the launch's memory against other launches on the machine, and in each cgroup that has a limit."""
    claim = Claim(settings.instance_id, settings.model.model_id, os.getppid(), num_bytes, growth_bytes)
    with ExitStack() as held:
        try:
            folder = Path(tempfile.gettempdir(), "lockstep-memory")
            for resource, name, size in _memories(Path("/")):
                held.enter_context(claim_host(folder, resource, name, size, claim))
        except OSError as error:
            log.warning(
                "This launch cannot claim its memory against others (%s); set TMPDIR to a writable folder", error
            )
        return held.pop_all()


def _memories(root: Path) -> Iterator[tuple[str, str, int]]:
    """Each limit that this process is under: an id that all who share it agree on, its name, and its bytes."""
    machine = _read(root / "proc/sys/kernel/random/boot_id").strip()
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    yield f"host-{machine}", "the machine", total
    for path in _cgroup_limits(root):
        if (limit := _read(path).strip()).isdigit() and int(limit) < total:
            yield f"cgroup-{machine}-{path.stat().st_ino}", "its cgroup", int(limit)


def _cgroup_limits(root: Path) -> Iterator[Path]:
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:
            mount, names = root / "sys/fs/cgroup", ["memory.max", "memory.high"]
        elif "memory" in controllers.split(","):
            mount, names = root / "sys/fs/cgroup/memory", ["memory.limit_in_bytes"]
        else:
            continue
        # A parent's limit binds too. And a container may see only its own group, at the top, under the host's name.
        folder = Path(group.lstrip("/"))
        yield from (mount / ancestor / name for ancestor in (folder, *folder.parents) for name in names)


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
