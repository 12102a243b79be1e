"""What passes between the supervisor and the nodes, its own included. `attempt` counts the starts of a replica."""

from dataclasses import dataclass


@dataclass(frozen=True)
class StartRanks:
    """Start your ranks of this replica. If it spans nodes, the node with rank 0 is asked first, with no store."""

    replica: int
    attempt: int
    store_host: str | None = None
    store_port: int = 0


@dataclass(frozen=True)
class StopRanks:
    replica: int


@dataclass(frozen=True)
class Shutdown:
    """To another node: end your shards and exit, with an error if there is one."""

    error: str | None = None


@dataclass(frozen=True)
class StoreOpened:
    """The port at which the ranks of a replica that spans nodes will meet is listening."""

    replica: int
    attempt: int
    host: str
    port: int


@dataclass(frozen=True)
class RankListening:
    replica: int
    attempt: int
    rank: int
    address: str


@dataclass(frozen=True)
class RankEnded:
    replica: int
    attempt: int
    reason: str
    maybe_victim: bool = False  # it raised an error, as a rank also does when another dies in a collective


@dataclass(frozen=True)
class NodeJoined:
    node: int


@dataclass(frozen=True)
class NodeLeaving:
    """That node's launcher was asked to stop."""

    node: int


@dataclass(frozen=True)
class NodeLost:
    node: int
