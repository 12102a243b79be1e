"""The private channel between the launcher and a child: JSON lines over a socket pair that is the child's stdin.

The first line is the child's settings, which keeps secrets out of argv and the environment.
"""

import dataclasses
import json
import socket
import threading
from dataclasses import dataclass
from typing import Any

from lockstep.proto import settings


@dataclass(frozen=True)
class Listening:
    """Shard to launcher: the weights are loaded and gRPC is served at this target."""

    address: str


@dataclass(frozen=True)
class Working:
    """Child to launcher: a long job is still under way."""


@dataclass(frozen=True)
class Failed:
    """Child to launcher, before it exits 1: the cause and the remedy, in one line."""

    message: str


@dataclass(frozen=True)
class ReplicaStarted:
    """Launcher to router: every rank listens, for the first time or after a restart."""

    replica: int
    addresses: tuple[str, ...]


@dataclass(frozen=True)
class ReplicaReady:
    """Router to launcher: the replica is warmed up."""

    replica: int


@dataclass(frozen=True)
class ReplicaLost:
    """Either way, from whoever notices first: the start at these addresses is lost. The reason names a rank."""

    replica: int
    addresses: tuple[str, ...]
    reason: str


@dataclass(frozen=True)
class Serving:
    """Router to launcher: the ports are open."""

    url: str
    grpc_port: int | None = None
    fingerprint: str | None = None


@dataclass(frozen=True)
class Changed:
    """Router to launcher: how things stand after a trainer's call, or a replica's return."""

    fingerprint: str
    paused: bool
    without_weights: tuple[int, ...]  # replicas


_TYPES = {
    name: value
    for name, value in {**vars(settings), **globals()}.items()
    if isinstance(value, type) and dataclasses.is_dataclass(value)
}


def encode(message: object) -> bytes:
    return json.dumps(message, default=_to_json).encode() + b"\n"


def decode(line: bytes) -> Any:
    return json.loads(line, object_hook=_from_json)


def _to_json(value: Any) -> dict[str, Any]:
    return {"@type": type(value).__name__, **vars(value)}


def _from_json(entries: dict[str, Any]) -> Any:
    if "@type" not in entries:
        return entries
    kind = _TYPES[entries.pop("@type")]
    return kind(**{name: tuple(value) if isinstance(value, list) else value for name, value in entries.items()})


class Channel:
    """One end, blocking. Any thread may send; one receives."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._lines = connection.makefile("rb")
        self._sending = threading.Lock()

    @classmethod
    def to_launcher(cls) -> "Channel":
        return cls(socket.socket(fileno=0))

    def send(self, message: object) -> None:
        with self._sending:
            self._connection.sendall(encode(message))

    def receive(self) -> Any:
        """The next message, or None once the other end is gone."""
        try:
            line = self._lines.readline()
        except ConnectionError:
            return None
        return decode(line) if line.endswith(b"\n") else None
