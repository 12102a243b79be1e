"""The HTTP ports: their opening and closing."""

import asyncio
import resource
import socket
from contextlib import suppress

from lockstep.proto.runtime.errors import StartupError
from lockstep.router import limits
from lockstep.router.http.connections import ConnectionLimits, Connections
from lockstep.router.http.dispatch import Dispatcher

_BACKLOG = 2048
_OTHER_DESCRIPTORS = 256  # shards, gRPC clients, workers, logs


class HttpServer:
    def __init__(self, connections: Connections) -> None:
        self._connections = connections
        self._listeners: list[asyncio.Server] = []

    async def close(self, grace_s: float) -> None:
        """Answers that are still being sent get this long."""
        for listener in self._listeners:
            listener.close()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._connections.flush(), grace_s)
        self._connections.close()

    async def listen(self, bound: socket.socket, dispatcher: Dispatcher) -> str:
        """Returns the URL."""
        factory = self._connections.factory(dispatcher.handle)
        host, port = bound.getsockname()[:2]
        try:
            bound.listen(_BACKLOG)
        except OSError as error:
            raise StartupError(f"Cannot listen on port {port}: {error.strerror}. Choose another") from None
        self._listeners.append(await asyncio.get_running_loop().create_server(factory, sock=bound, backlog=_BACKLOG))
        return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def claim_connections(max_requests: int) -> ConnectionLimits:
    """Raises the limit on descriptors as far as it goes, and keeps the connections within it."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    wanted = max(limits.MAX_CONNECTIONS, 4 * max_requests)
    return ConnectionLimits(max_connections=min(wanted, max(hard - _OTHER_DESCRIPTORS, hard // 2)))
