"""What one client, or a crowd, may hold of the server: connections, time, and bytes on the way in and out."""

import asyncio
import enum
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from http import HTTPStatus
from typing import cast

import orjson
from aiohttp import web

from lockstep.router import limits
from lockstep.router.errors import HttpError
from lockstep.router.http.encoding import PIECE_BYTES
from lockstep.router.observability.metrics import Metrics
from lockstep.router.requests.memory_budget import Hold, MemoryBudget

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]

_END_OF_HEAD = b"\r\n\r\n"
_BUFFER_BYTES = 16 << 10  # what a connection may buffer each way outside the memory budget


@dataclass(frozen=True, kw_only=True)
class ConnectionLimits:
    max_connections: int = limits.MAX_CONNECTIONS
    header_s: float = limits.HEADER_SECONDS
    body_s: float = limits.BODY_SECONDS
    stalled_s: float = limits.STALLED_READER_SECONDS
    sweep_s: float = 1.0


class Phase(enum.Enum):
    IDLE = enum.auto()  # between requests
    HEAD = enum.auto()
    BODY = enum.auto()
    SERVING = enum.auto()  # the only phase in which the client waits for us
    DISCARDING = enum.auto()  # answered before its body ended


class Connections:
    """Every open HTTP connection, on all ports. One timer watches them, and only while there are any."""

    def __init__(self, bounds: ConnectionLimits, budget: MemoryBudget, metrics: Metrics) -> None:
        self._budget = budget
        self._limits = bounds
        self._metrics = metrics
        self._open: dict[Connection, None] = {}  # ordered by when each entered its phase
        self._sweep_timer: asyncio.TimerHandle | None = None

    def factory(self, handler: Handler) -> Callable[[], "Connection"]:
        server = web.Server(handler, handler_cancellation=True)
        return lambda: Connection(self, server, Hold(self._budget))

    async def flush(self) -> None:
        """Waits until every answer has been handed to the kernel."""
        while any(each.phase is Phase.SERVING or each.unsent_bytes for each in self._open):
            await asyncio.sleep(0.02)

    def close(self) -> None:
        for connection in list(self._open):
            connection.abort()

    def add(self, newcomer: "Connection") -> None:
        if len(self._open) >= self._limits.max_connections:
            # Refusing the newcomer would let idle sockets lock everybody out, health probes included.
            holders = (each for each in self._open if each.phase is not Phase.SERVING or each.stalled_s)
            victim = next(holders, newcomer)
            message = f"Too many connections: the limit is {self._limits.max_connections}"
            self.drop(victim, "connections", HttpError(429, message, "overloaded"))
            if victim is newcomer:
                return
        self._open[newcomer] = None
        if self._sweep_timer is None:
            self._sweep_timer = asyncio.get_running_loop().call_later(self._limits.sweep_s, self._sweep)

    def remove(self, connection: "Connection") -> None:
        self._open.pop(connection, None)

    def move_last(self, connection: "Connection") -> None:
        if connection in self._open:
            self._open[connection] = self._open.pop(connection)

    def drop(self, connection: "Connection", reason: str, error: HttpError | None = None) -> None:
        self.remove(connection)
        self._metrics.connection_dropped(reason)
        if error is not None and connection.phase in (Phase.HEAD, Phase.BODY) and not connection.unsent_bytes:
            connection.refuse(error)
        else:
            connection.abort()

    def _sweep(self) -> None:
        # Time is counted in sweeps, so that clients are not blamed for a pause of our own.
        bounds = self._limits
        for connection in list(self._open):
            connection.age(bounds.sweep_s)
            if connection.phase is Phase.HEAD and connection.phase_s > bounds.header_s:
                error = HttpError(408, f"The request's headers did not arrive within {bounds.header_s:g} s")
                self.drop(connection, "header_time", error)
            elif connection.phase is Phase.BODY and connection.phase_s > bounds.body_s:
                error = HttpError(408, f"The request's body did not arrive within {bounds.body_s:g} s")
                self.drop(connection, "body_time", error)
            elif connection.stalled_s > bounds.stalled_s:
                self.drop(connection, "stalled_reader")
        self._sweep_timer = asyncio.get_running_loop().call_later(bounds.sweep_s, self._sweep) if self._open else None


class Connection(web.RequestHandler):
    """aiohttp's protocol, told apart into phases. The dispatcher moves it on once a head is complete."""

    def __init__(self, connections: Connections, server: web.Server, unsent: Hold) -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            access_log=None,  # type: ignore[arg-type]
            auto_decompress=False,
            keepalive_timeout=limits.IDLE_SECONDS,
            max_line_size=limits.MAX_HEADER_BYTES,
            max_field_size=limits.MAX_HEADER_BYTES,
            read_bufsize=_BUFFER_BYTES,
        )
        self._connections = connections
        self._unsent = unsent
        self._wire: asyncio.Transport  # aiohttp forgets its own when it closes, though bytes may remain unsent
        self.phase = Phase.HEAD
        self.phase_s = 0.0
        self.stalled_s = 0.0  # for how long bytes have waited to be sent and not become fewer
        self._phase_bytes = 0
        self._head_tail = b""
        self._unsent_before = 0

    @property
    def unsent_bytes(self) -> int:
        return self._wire.get_write_buffer_size()

    def enter(self, phase: Phase) -> None:
        self.phase, self.phase_s = phase, 0.0
        self._phase_bytes, self._head_tail = 0, b""
        self._connections.move_last(self)

    def age(self, seconds: float) -> None:
        unsent = self.unsent_bytes
        self.phase_s += seconds
        self.stalled_s = self.stalled_s + seconds if 0 < self._unsent_before <= unsent else 0.0
        self._unsent_before = unsent

    def refuse(self, error: HttpError) -> None:
        """Answers where there is no complete request for aiohttp to answer."""
        body = orjson.dumps(error.body())
        head = (
            f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\nConnection: close\r\n\r\n"
        )
        if not self._wire.is_closing():
            self._wire.write(head.encode() + body)
        self.force_close()

    def abort(self) -> None:
        self._wire.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._wire = cast(asyncio.Transport, transport)
        self._wire.set_write_buffer_limits(_BUFFER_BYTES)
        super().connection_made(transport)
        self._connections.add(self)

    def connection_lost(self, exc: BaseException | None) -> None:
        self._connections.remove(self)
        self._unsent.release()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if data and self.phase is Phase.IDLE:
            self.enter(Phase.HEAD)
        if self.phase is Phase.HEAD:
            self._receive_head(data)
        elif self.phase is Phase.SERVING and self._phase_bytes + len(data) > limits.MAX_HEADER_BYTES:
            self._connections.drop(self, "pipelining")
        else:
            self._phase_bytes += len(data)
            super().data_received(data)

    def _receive_head(self, data: bytes) -> None:
        # aiohttp bounds each header and their number, which still allows megabytes a connection.
        window = (self._head_tail + data) if self._head_tail else data.lstrip(b"\r\n")
        end = window.find(_END_OF_HEAD)
        self._phase_bytes += len(data) if end < 0 else end
        if self._phase_bytes > limits.MAX_HEADER_BYTES:
            error = HttpError(431, f"The request's headers must be at most {limits.MAX_HEADER_BYTES} bytes")
            self._connections.drop(self, "header_size", error)
            return
        self._head_tail = window[1 - len(_END_OF_HEAD) :]
        if end >= 0:
            self.enter(Phase.BODY)
        super().data_received(data)

    def pause_writing(self) -> None:
        super().pause_writing()
        # A handler may write one piece more before aiohttp makes it wait.
        self._unsent.grow(self.unsent_bytes + PIECE_BYTES, lambda _: self._connections.drop(self, "unsent_output"))

    def resume_writing(self) -> None:
        super().resume_writing()
        self._unsent.release()

    def handle_error(
        self, request: web.BaseRequest, status: int = 500, exc: BaseException | None = None, message: str | None = None
    ) -> web.StreamResponse:
        """aiohttp would answer bad HTTP in plain text, and log that, or a client's leaving, as an error of ours."""
        if isinstance(exc, ConnectionError):
            raise exc
        if status != HTTPStatus.BAD_REQUEST:
            return super().handle_error(request, status, exc, message)
        cause = (message or "").strip().partition("\n")[0].rstrip(":")[:200]
        body = orjson.dumps(HttpError(status, f"The request is not valid HTTP: {cause}").body())
        response = web.Response(status=status, body=body, content_type="application/json")
        response.force_close()
        return response
