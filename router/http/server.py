"""The HTTP ports: which routes each serves, and their opening and closing."""

import asyncio
import resource
import socket
from collections.abc import Sequence
from contextlib import suppress

from lockstep.proto.runtime.errors import StartupError
from lockstep.router import limits
from lockstep.router.api import openai, openapi
from lockstep.router.api.tgi import generate, status, tokenize
from lockstep.router.http.connections import ConnectionLimits, Connections
from lockstep.router.http.dispatch import Dispatcher
from lockstep.router.http.routes import Route
from lockstep.router.observability.metrics import Metrics
from lockstep.router.requests.service import Service

ROUTES = (*generate.ROUTES, *openai.ROUTES, *tokenize.ROUTES, *status.ROUTES)

_BACKLOG = 2048
_OTHER_DESCRIPTORS = 256  # shards, gRPC clients, workers, logs


def build_validators() -> None:
    """They are built on first use, which would otherwise fall to each route's first request."""
    for route in ROUTES:
        if route.body is not None:
            route.body.model_rebuild()


class HttpServer:
    def __init__(self, service: Service, metrics: Metrics, bounds: ConnectionLimits) -> None:
        self._service = service
        self._metrics = metrics
        self._connections = Connections(bounds, metrics)
        self._listeners: list[asyncio.Server] = []

    async def listen(self, bound: socket.socket) -> str:
        """Serves every route, and returns the URL."""
        routes = [*ROUTES, status.metrics_route(self._metrics)]
        docs = openapi.docs_routes(routes, has_key=bool(self._service.settings.api_key))
        return await self._serve(bound, [*routes, *docs])

    async def listen_for_scrapes(self, bound: socket.socket) -> str:
        return await self._serve(bound, [status.metrics_route(self._metrics, path) for path in ("/", "/metrics")])

    async def close(self, grace_s: float) -> None:
        """Answers that are still being sent get this long."""
        for listener in self._listeners:
            listener.close()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._connections.flush(), grace_s)
        self._connections.close()

    async def _serve(self, bound: socket.socket, routes: Sequence[Route]) -> str:
        factory = self._connections.factory(Dispatcher(routes, self._service, self._metrics).handle)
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
