"""The connection between node 0 and another node: JSON lines over TCP, after a handshake.

Each side proves that it knows the secret without sending it. Nothing is encrypted.
"""

import asyncio
import dataclasses
import hmac
import json
import secrets
import socket
from dataclasses import dataclass
from typing import Any

from lockstep.launcher.cli.flags import Flags
from lockstep.launcher.supervise import events
from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.runtime.files import read_text

HANDSHAKE_TIMEOUT_S = 30.0
_SILENCE_S = 15  # after which a host that has vanished counts as lost


@dataclass(frozen=True)
class Challenge:
    nonce: str


@dataclass(frozen=True)
class Hello:
    node: int
    facts: dict[str, str]  # what all nodes must have in common, by a name that the user knows
    nonce: str
    proof: str


@dataclass(frozen=True)
class Welcome:
    instance_id: str
    proof: str


@dataclass(frozen=True)
class Refused:
    reason: str


_TYPES: dict[str, Any] = {
    kind.__name__: kind
    for kind in (Challenge, Hello, Welcome, Refused, *vars(events).values())
    if isinstance(kind, type) and dataclasses.is_dataclass(kind)
}


class Secret:
    def __init__(self, flags: Flags) -> None:
        text = read_text(flags.secret_file) if flags.secret_file else flags.lockstep_secret or ""
        if not text.strip():
            raise StartupError(
                f"--nnodes {flags.nnodes} needs a secret that the nodes share; "
                "put the same random text in LOCKSTEP_SECRET, or in a --secret-file, on each"
            )
        self._key = text.strip().encode(errors="surrogateescape")

    def sign(self, *parts: object) -> str:
        return hmac.new(self._key, json.dumps(parts).encode(), "sha256").hexdigest()

    def verify(self, proof: object, *parts: object) -> bool:
        return hmac.compare_digest(ascii(proof), ascii(self.sign(*parts)))

    def for_shards(self, instance_id: str) -> str:
        """What the router shows the shards. It travels in the clear, so it is good for one launch only."""
        return self.sign("shards", instance_id)


def nonce() -> str:
    return secrets.token_hex(16)


class Link:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        connection = writer.get_extra_info("socket")
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _SILENCE_S // 3)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, _SILENCE_S // 3)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _SILENCE_S * 1000)
        self.local_host: str = writer.get_extra_info("sockname")[0]
        self.peer_host: str = (writer.get_extra_info("peername") or ["a closed connection"])[0]

    def send(self, message: Any) -> None:
        if not self._writer.is_closing():
            self._writer.write(json.dumps([type(message).__name__, vars(message)]).encode() + b"\n")

    async def receive(self) -> Any:
        """The next message; None once the other end is gone or says something that no launcher says."""
        try:
            name, fields = json.loads(await self._reader.readline())
            return _TYPES[name](**fields)
        except (OSError, ValueError, TypeError, KeyError, RecursionError):
            return None

    def close(self) -> None:
        self._writer.close()
