"""What this process may use of the machine: cores, their NUMA nodes and quota, and GPUs. Never imports torch."""

import contextlib
import importlib.util
import math
import os
import subprocess
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import starmap
from pathlib import Path

from lockstep.proto.runtime import cgroups

_IDLE_MIB = 64


@dataclass(frozen=True)
class Cpus:
    nodes: tuple[tuple[int, ...], ...]  # the usable CPUs of each NUMA node
    siblings: frozenset[int] = frozenset()  # those that are a further hardware thread of a usable core
    quota: float = math.inf  # CPU time a second that the cgroup allows

    @property
    def count(self) -> int:
        return sum(map(len, self.nodes))


@dataclass(frozen=True)
class Gpus:
    sizes: tuple[int, ...] = ()  # bytes of each visible GPU, in CUDA's order; 0 if unknown
    listed: bool = False  # a variable names the GPUs, which makes "all of them" the default as in TGI
    absent: str = ""  # why there are none
    free_shares: tuple[float, ...] = ()  # of each one's memory, now


def find_cpus(root: Path = Path("/"), allowed: frozenset[int] | None = None) -> Cpus:
    allowed = allowed or frozenset(os.sched_getaffinity(0))
    system = root / "sys/devices/system"
    nodes = [_cpu_list(path) & allowed for path in system.glob("node/node[0-9]*/cpulist")]
    if set().union(*nodes) != allowed:
        nodes = [set(allowed)]
    siblings = frozenset(
        cpu
        for cpu in allowed
        if cpu > min(_cpu_list(system / f"cpu/cpu{cpu}/topology/thread_siblings_list") & allowed, default=cpu)
    )
    return Cpus(
        tuple(sorted(tuple(sorted(node)) for node in nodes if node)), siblings, min(_quotas(root), default=math.inf)
    )


def _cpu_list(path: Path) -> set[int]:
    ranges = (part.split("-") for part in cgroups.read(path).split(",") if part)
    return {cpu for ends in ranges for cpu in range(int(ends[0]), int(ends[-1]) + 1)}


def _quotas(root: Path) -> Iterator[float]:
    """The quota of this process's cgroup and of each one above it, in version 2 or 1."""
    for folder in cgroups.folders("cpu", root):
        version_1 = [cgroups.read(folder / "cpu.cfs_quota_us"), cgroups.read(folder / "cpu.cfs_period_us")]
        with contextlib.suppress(ValueError):  # "max", or no such file
            quota, period = map(int, cgroups.read(folder / "cpu.max").split() or version_1)
            if quota > 0:
                yield quota / period


def find_gpus(environ: Mapping[str, str]) -> Gpus:
    query = ["nvidia-smi", "--query-gpu=uuid,memory.total,memory.used", "--format=csv,noheader,nounits"]
    try:
        listing = subprocess.run(query, capture_output=True, text=True, check=True, timeout=60, env=environ).stdout
    except FileNotFoundError:
        return Gpus(absent="no NVIDIA driver was found (there is no nvidia-smi)")
    except (OSError, subprocess.SubprocessError):
        return Gpus(absent="the NVIDIA driver does not answer (nvidia-smi fails)")
    rows = [line.split(", ") for line in listing.splitlines() if line.startswith("GPU-")]
    # In MiB, and "[N/A]" where the driver does not say.
    known = {uuid: [int(size) if size.isdigit() else 0 for size in sizes] for uuid, *sizes in rows}
    if (chosen := environ.get("CUDA_VISIBLE_DEVICES")) is None:
        # The container runtime has already hidden the GPUs that NVIDIA_VISIBLE_DEVICES leaves out.
        visible, listed, absent = list(known.values()), "NVIDIA_VISIBLE_DEVICES" in environ, "the driver lists no GPU"
    else:
        visible, listed = list(_chosen(chosen, known)), True
        absent = f"CUDA_VISIBLE_DEVICES={chosen} names none of the GPUs"
    return Gpus(tuple(total << 20 for total, _ in visible), listed, absent, tuple(starmap(_free_share, visible)))


def _free_share(total: int, used: int) -> float:
    """Rounded down to a whole percent, which leaves a display room to grow. An idle GPU shows a few MiB as used."""
    return max(1, 100 * (total - used) // total) / 100 if total and used > _IDLE_MIB else 1.0


def _chosen(chosen: str, known: dict[str, list[int]]) -> Iterator[list[int]]:
    """As CUDA reads the list: indices or the starts of UUIDs, up to the first entry that names nothing."""
    for entry in map(str.strip, chosen.split(",")):
        matches = [
            memory
            for index, (uuid, memory) in enumerate(known.items())
            if entry == str(index) or (entry.startswith("GPU-") and uuid.startswith(entry))
        ]
        if entry.startswith("MIG-"):
            yield [0, 0]
        elif len(matches) == 1:
            yield matches[0]
        else:
            return


def torch_has_cuda() -> bool:
    spec = importlib.util.find_spec("torch")
    return bool(spec and spec.origin and (Path(spec.origin).parent / "lib/libtorch_cuda.so").exists())
