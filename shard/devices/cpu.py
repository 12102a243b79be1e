"""The CPU as a device, and how much memory its machine or container has."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import takewhile
from pathlib import Path

import torch
from torch import Tensor
from torch.distributed import Store

from lockstep.kernels.cpu import ops as cpu_ops
from lockstep.kernels.ops import Ops
from lockstep.kernels.testing.builds import require_portable_bits
from lockstep.kernels.testing.rig import Mismatch
from lockstep.proto.runtime import cgroups, claims
from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.settings import ShardSettings
from lockstep.shard.devices.claims import Claim, Memory, take
from lockstep.shard.devices.device import Footprint

log = logging.getLogger(__name__)

# Python, torch, gRPC and the messages in flight. A CUDA build of torch loads its GPU libraries even when unused.
RUNTIME_BYTES = (768 if torch.version.cuda else 320) << 20
_LIMIT_FILES = ("memory.max", "memory.high", "memory.limit_in_bytes")


def footprint(settings: ShardSettings, dtype: torch.dtype) -> Footprint:
    return Footprint(
        device_type="cpu",
        total_bytes=settings.memory.device_bytes or memory_bytes(),
        runtime_bytes={"Python and libraries": RUNTIME_BYTES},
        activation_dtype=torch.float32,
        kv_dtype=torch.float32 if settings.model.dtype == "float32" else torch.int16,
        packed_bytes=cpu_ops.packed_bytes,
        scratch_bytes=partial(cpu_ops.scratch_bytes, threads=settings.threads),
    )


def open_device(settings: ShardSettings, dtype: torch.dtype, planned_bytes: int) -> "HostDevice":
    ops = cpu_ops.CpuOps(settings.threads, settings.cores, choose_isa(settings.cpu_isa))
    return HostDevice(ops, f"cpu ({ops.isa})")


def choose_isa(asked: str | None) -> str:
    """The best build of the kernels, or the one asked for, once it has given the portable build's bits on this CPU."""
    if asked not in (None, *(isas := cpu_ops.available_isas())):
        raise StartupError(f"this CPU cannot run --cpu-isa {asked}; choose one of {', '.join(isas)}")
    for isa in takewhile("portable".__ne__, [asked] if asked else isas):
        try:
            require_portable_bits(isa)
            return isa
        except Mismatch as error:
            problem = f"the {isa} kernels failed their self-test on this CPU: {error}"
            if asked:
                raise StartupError(f"{problem}; leave out --cpu-isa, and please report this") from error
            log.warning("Using slower kernels, since %s; please report this", problem)
    return "portable"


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
        """`choose_isa` has tested the kernels, before they packed any weight."""


def memory_bytes(root: Path = Path("/")) -> int:
    """The machine's memory, or the lowest limit of any cgroup that this process is in."""
    return min(size for _, _, size in _memories(root))


def claim_memory(settings: ShardSettings, num_bytes: int, growth_bytes: int, held: ExitStack) -> int:
    """Holds the launch's memory against other launches on the machine, and in each cgroup that has a limit."""

    def remedy(left_bytes: int) -> str:
        return f"stop one, or fit this one into the {left_bytes >> 20}MiB that are left with --memory-limit"

    launchers = {pid: list(_memories(Path("/"), pid)) for pid in claims.vouched(claims.CPU_LAUNCHES).values()}
    memories = [
        Memory(*limit, remedy, frozenset(pid for pid, limits in launchers.items() if limit in limits))
        for limit in _memories(Path("/"))
    ]
    claim = Claim(settings.instance_id, settings.model.model_id, os.getppid(), num_bytes)
    return take(memories, claim, growth_bytes, held)


def _memories(root: Path, pid: int | str = "self") -> Iterator[tuple[str, str, int]]:
    """Each limit that a process is under: an id that all who share it agree on, its name, and its bytes."""
    machine = cgroups.read(root / "proc/sys/kernel/random/boot_id")
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    yield f"host-{machine}", "the machine", total
    for path in (folder / name for folder in cgroups.folders("memory", root, pid) for name in _LIMIT_FILES):
        if (limit := cgroups.read(path)).isdigit() and int(limit) < total:
            yield f"cgroup-{machine}-{path.stat().st_ino}", "its cgroup", int(limit)
