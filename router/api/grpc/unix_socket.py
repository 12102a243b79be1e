"""The socket at --grpc-uds.

gRPC would replace a socket that another server is listening on, and it gives every client of a Unix socket the same
name. So we hold the path ourselves and relay each connection to gRPC under a name of its own.
"""

import asyncio
import fcntl
import os
import secrets
import socket
import stat
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from lockstep.proto.runtime.errors import StartupError
from lockstep.router.limits import MAX_GRPC_CONNECTIONS

_RELAY_BYTES = 1 << 16


class UnixRelay:
    """Listens at `path` and forwards to `grpc_address`, which the gRPC server must listen on."""

    def __init__(self, path: str, on_disconnect: Callable[[str], None]) -> None:
        self.path = Path(path).absolute()
        self._on_disconnect = on_disconnect
        self._name = f"lockstep-{secrets.token_hex(12)}"
        self.grpc_address = f"unix-abstract:{self._name}"
        self._connections: dict[str, asyncio.Task[None]] = {}  # by the peer name that gRPC reports
        self._held = ExitStack()

    def is_bypassed_by(self, peer: str) -> bool:
        """An abstract socket has no permissions, so a caller who went round the path must be turned away."""
        return peer.startswith("unix") and peer not in self._connections

    async def listen(self) -> None:
        with ExitStack() as held:
            try:
                _lock(self.path, held)
                _remove_if_stale(self.path)
                listener = held.enter_context(socket.socket(socket.AF_UNIX))
                listener.bind(str(self.path))
            except OSError as error:
                raise StartupError(f"Cannot listen on {self.path}: {error}. Choose another --grpc-uds.") from None
            held.callback(self.path.unlink, missing_ok=True)
            server = await asyncio.start_unix_server(self._relay, sock=listener.dup())
            held.callback(server.close)
            self._held = held.pop_all()

    async def close(self) -> None:
        self._held.close()
        tasks = list(self._connections.values())
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _relay(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if len(self._connections) >= MAX_GRPC_CONNECTIONS:
            writer.close()
            return
        name = f"lockstep-peer-{secrets.token_hex(12)}"
        peer = f"unix-abstract:{name}"

        def disconnected(_: object) -> None:
            writer.close()
            del self._connections[peer]
            self._on_disconnect(peer)

        self._connections[peer] = asyncio.create_task(self._forward(name, reader, writer))
        self._connections[peer].add_done_callback(disconnected)

    async def _forward(self, name: str, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError), ExitStack() as stack:
            inner = stack.enter_context(socket.socket(socket.AF_UNIX))
            inner.setblocking(False)
            inner.bind(f"\0{name}")
            inner.connect(f"\0{self._name}")  # on a Unix socket this succeeds or fails at once
            inner_reader, inner_writer = await asyncio.open_unix_connection(sock=inner.dup())
            stack.callback(inner_writer.close)
            copies = [asyncio.create_task(_copy(*ends)) for ends in ((reader, inner_writer), (inner_reader, writer))]
            for copy in copies:
                stack.callback(copy.cancel)
            await asyncio.wait(copies, return_when=asyncio.FIRST_COMPLETED)


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with suppress(OSError):
        while (data := await reader.read(_RELAY_BYTES)) and not writer.is_closing():
            writer.write(data)
            await writer.drain()


def _lock(path: Path, held: ExitStack) -> None:
    """Of launches that start together, one gets the path. The kernel frees the lock of one that is killed."""
    lock = path.with_name(f"{path.name}.lock")
    while True:
        descriptor = os.open(lock, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        held.callback(os.close, descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StartupError(f"Another launch is serving {path}. Stop it, or choose another --grpc-uds.") from None
        if os.fstat(descriptor).st_nlink:  # else its last holder removed it just now
            held.callback(lock.unlink, missing_ok=True)
            return


def _remove_if_stale(path: Path) -> None:
    try:
        mode = path.lstat().st_mode
    except FileNotFoundError:
        return
    if not stat.S_ISSOCK(mode):
        raise StartupError(f"{path} exists and is not a socket. Choose another --grpc-uds.")
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(str(path))
        except ConnectionRefusedError:
            path.unlink()
            return
    raise StartupError(f"Another server is listening on {path}. Stop it, or choose another --grpc-uds.")
