"""Which shard runs where: on which node, and there on which GPU or cores."""

import logging
import random
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

from lockstep.launcher.cli.flags import Flags
from lockstep.launcher.host import machine
from lockstep.launcher.host.machine import Cpus, Gpus
from lockstep.proto.runtime import claims
from lockstep.proto.runtime.errors import StartupError

log = logging.getLogger(__name__)

_FEW_CPUS = 4  # up to here every hardware thread helps; beyond, a core's second thread only competes with its first
_MANY_CORES = 8  # from here up, a core left to the router costs less than the stalls that sharing one would cause


@dataclass(frozen=True)
class Layout:
    """Ranks are dealt to nodes in order, replica by replica, so that a replica spans as few nodes as it can."""

    device: str  # "cpu" or "cuda"
    shards: int
    replicas: int
    nodes: int

    def node_of(self, replica: int, rank: int) -> int:
        return (replica * self.shards + rank) * self.nodes // (self.replicas * self.shards)

    def nodes_of(self, replica: int) -> list[int]:
        return sorted({self.node_of(replica, rank) for rank in range(self.shards)})

    def ranks_on(self, node: int) -> list[tuple[int, int]]:
        """Pairs of replica and rank."""
        everyone = (divmod(index, self.shards) for index in range(self.replicas * self.shards))
        return [place for place in everyone if self.node_of(*place) == node]

    def name(self, replica: int, rank: int) -> str:
        of_replica = f" of replica {replica}" if self.replicas > 1 else ""
        on_node = f" on node {self.node_of(replica, rank)}" if self.nodes > 1 else ""
        return f"rank {rank}{of_replica}{on_node}"


@dataclass(frozen=True)
class Seat:
    device: str = "cpu"
    threads: int = 1
    cores: tuple[int, ...] = ()
    free_share: float = 1.0  # of the fullest of the launch's GPUs on this node


def choose_device(flags: Flags, gpus: Gpus) -> str:
    if flags.device == "cpu":
        return "cpu"
    if flags.device == "auto" and not gpus.sizes:
        if machine.torch_has_cuda():
            log.warning("Serving on the CPU: %s; pass --device cpu if that is intended", gpus.absent)
        return "cpu"
    if not gpus.sizes:
        raise StartupError(f"--device cuda needs a GPU, but {gpus.absent}; mend that or use --device cpu")
    if machine.torch_has_cuda():
        return "cuda"
    if flags.device == "cuda":
        raise StartupError("--device cuda needs a CUDA build of torch, and this is a CPU build; install one")
    log.warning("Serving on the CPU: there is a GPU, but this is a CPU build of torch; install a CUDA build to use it")
    return "cpu"


def lay_out(flags: Flags, device: str, cpus: Cpus, gpus: Gpus) -> Layout:
    layout = Layout(device, _count_shards(flags, device, cpus, gpus), flags.num_replicas, flags.nnodes)
    if flags.sharded and layout.shards < 2:
        raise StartupError(
            "--sharded true needs at least 2 shards per replica; raise --num-shard or leave --sharded out"
        )
    if layout.shards * layout.replicas < layout.nodes:
        raise StartupError(
            f"--nnodes {layout.nodes} is more than the {layout.shards * layout.replicas} shard(s) to place; "
            "raise --num-shard or --num-replicas"
        )
    return layout


def _count_shards(flags: Flags, device: str, cpus: Cpus, gpus: Gpus) -> int:
    if flags.num_shard:
        return flags.num_shard
    if flags.sharded is False:
        return 1
    if device == "cuda":
        each_node = len(gpus.sizes) if gpus.listed or flags.sharded else 1
    else:
        each_node = len(cpus.nodes) if flags.sharded else 1
    return max(each_node * flags.nnodes // flags.num_replicas, 2 if flags.sharded and device == "cpu" else 1)


def seat_on_gpus(count: int, threads: int | None, gpus: Gpus) -> list[Seat]:
    if count > len(gpus.sizes):
        raise StartupError(
            f"{count} shards need a GPU each, but {len(gpus.sizes)} can be seen; "
            "lower --num-shard or --num-replicas, or list more in CUDA_VISIBLE_DEVICES"
        )
    free_share = min(gpus.free_shares[:count], default=1.0)
    return [Seat(f"cuda:{index}", threads or 1, free_share=free_share) for index in range(count)]


def seat_on_cpus(count: int, threads: int | None, cpus: Cpus, holdings: ExitStack) -> list[Seat]:
    """Pins every rank to cores that no other launch has claimed, or else pins none. `holdings` keeps the claims."""
    threads = threads or default_threads(count, cpus)
    # A quota below the visible cores means a container whose neighbours use those cores and cannot see our claims.
    if cpus.quota >= cpus.count:
        with ExitStack() as claimed:

            def take(cpu: int) -> bool:
                holder = claims.claim(f"core/{cpu}")
                return holder is not None and bool(claimed.enter_context(holder))

            taken = {int(name) for name in claims.held("core/") if name.isdecimal()}
            if cores := deal_cores(count, threads, cpus, taken, take):
                holdings.push(claimed.pop_all())
                return [Seat(threads=threads, cores=own) for own in cores]
    return [Seat(threads=threads)] * count


def default_threads(count: int, cpus: Cpus) -> int:
    """An equal share for each of `count` ranks that fits in one NUMA node, and all shares within the quota."""
    ranks_a_node = -(-count // len(cpus.nodes))
    node = min(cpus.nodes, key=len) if count > 1 else max(cpus.nodes, key=len)
    cores = len(node) if cpus.count <= _FEW_CPUS else len(set(node) - cpus.siblings)
    if cores >= _MANY_CORES and not cpus.siblings and count >= len(cpus.nodes):
        cores -= 1
    return max(1, min(cores // ranks_a_node, int(min(cpus.quota, cpus.count)) // count))


def deal_cores(
    count: int, threads: int, cpus: Cpus, taken: set[int], take: Callable[[int], bool]
) -> list[tuple[int, ...]] | None:
    """Each rank's cores, from the NUMA node that has the most free; None if there are too few."""
    free = []
    for node in cpus.nodes:
        # A random start keeps launches in separate containers from all choosing the lowest cores.
        start = random.randrange(len(node))
        rotated = (cpu for cpu in node[start:] + node[:start] if cpu not in taken)
        free.append(sorted(rotated, key=cpus.siblings.__contains__))
    if sum(map(len, free)) < count * threads:
        return None
    dealt = []
    for _ in range(count):
        own: list[int] = []
        for pool in sorted(free, key=len, reverse=True):
            while pool and len(own) < threads:
                if take(cpu := pool.pop(0)):
                    own.append(cpu)
        if len(own) < threads:
            return None
        dealt.append(tuple(sorted(own)))
    return dealt
