"""The gRPC server for clients, on the router's event loop. Imported only when a gRPC flag is given."""

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from lockstep.proto import generate_pb2, lockstep_pb2
from lockstep.proto.runtime.errors import StartupError
from lockstep.router.api.grpc.batches import ClientBatches
from lockstep.router.api.grpc.gate import Gate
from lockstep.router.api.grpc.generate_v3 import TextGenerationService
from lockstep.router.api.grpc.health import Health
from lockstep.router.api.grpc.pooling import Pooling
from lockstep.router.api.grpc.text_generation import TextGeneration
from lockstep.router.api.grpc.unix_socket import UnixRelay
from lockstep.router.api.kinds import kind_of
from lockstep.router.chat.reply import Chats
from lockstep.router.limits import (
    BATCH_IDLE_SECONDS,
    DRAINING_BATCH_IDLE_SECONDS,
    MAX_GRPC_CONNECTIONS,
    SPARE_GRPC_CALLS,
)
from lockstep.router.requests.parts import Parts

_OURS = lockstep_pb2.DESCRIPTOR.services_by_name["TextGeneration"]
_POOLING = lockstep_pb2.DESCRIPTOR.services_by_name["Pooling"]
_TGIS = generate_pb2.DESCRIPTOR.services_by_name["TextGenerationService"]
_HEALTH = health_pb2.DESCRIPTOR.services_by_name["Health"]

_DRAIN_POLL_S = 0.02
_STALLED_READER_S = 5.0  # for clients to take what was generated for them, once generating has ended
_FLUSH_S = 1.0  # for the last replies to leave; health watchers and reflection streams are cut off after it


class RpcServer:
    def __init__(self, parts: Parts, chats: Chats) -> None:
        self.port: int | None = None
        self._parts, self._chats = parts, chats
        self._settings = settings = parts.settings
        self._batches = ClientBatches(parts.admission.max_sequences, BATCH_IDLE_SECONDS)
        self._relay = UnixRelay(settings.grpc_uds, self._batches.drop_connection) if settings.grpc_uds else None
        is_refused = self._relay.is_bypassed_by if self._relay else lambda peer: False
        self._gate = Gate(parts.streams, kind_of(parts.info.task), settings.api_keys, is_refused)
        self._server = grpc.aio.server(
            options=[
                ("grpc.so_reuseport", 0),  # on by default, which would let two launches share a port and its traffic
                ("grpc.max_receive_message_length", min(settings.payload_limit, 2**31 - 1)),
                ("grpc.max_allowed_incoming_connections", MAX_GRPC_CONNECTIONS),
            ],
            maximum_concurrent_rpcs=parts.admission.max_sequences + SPARE_GRPC_CALLS,
        )

    async def listen(self) -> None:
        """Raises StartupError."""
        unix_url = tcp_url = None
        if self._settings.grpc_port is not None:
            self.port = self._bind(self._settings.hostname, self._settings.grpc_port)
            everywhere = self._settings.hostname in ("0.0.0.0", "::")
            tcp_url = _address(socket.gethostname() if everywhere else self._settings.hostname, self.port)
        if self._relay:
            self._server.add_insecure_port(self._relay.grpc_address)
            unix_url = f"unix://{self._relay.path}"
        tgi = TextGenerationService(self._parts, self._batches, unix_url, tcp_url)
        self._server.add_generic_rpc_handlers(
            [
                self._gate.handler(_OURS, TextGeneration(self._parts, self._chats), generating=["Generate"]),
                self._gate.handler(_POOLING, Pooling(self._parts), generating=["Embed", "Score"]),
                self._gate.handler(_TGIS, tgi, generating=["Prefill"]),
            ]
        )
        names = [_OURS.full_name, _POOLING.full_name, _TGIS.full_name]
        health_pb2_grpc.add_HealthServicer_to_server(Health(self._parts.admission, names), self._server)
        reflection.enable_server_reflection([*names, _HEALTH.full_name, reflection.SERVICE_NAME], self._server)
        await self._server.start()
        if self._relay:
            try:
                await self._relay.listen()
            except StartupError:
                await self._server.stop(None)
                raise

    async def stop(self, grace: float) -> None:
        """Drains. A batch that its client still drives may finish, so calls are served until the end."""
        self._batches.expire_after(DRAINING_BATCH_IDLE_SECONDS)
        with suppress(TimeoutError):
            async with asyncio.timeout(grace):
                await self._parts.streams.drain()
                await _wait_while(lambda: len(self._batches))
                await asyncio.wait_for(_wait_while(lambda: self._gate.calls_in_flight), _STALLED_READER_S)
        await self._server.stop(_FLUSH_S)
        if self._relay:
            await self._relay.close()

    def _bind(self, hostname: str, port: int) -> int:
        try:
            return self._server.add_insecure_port(_address(hostname, port))
        except RuntimeError:
            raise StartupError(
                f"Cannot listen for gRPC on {_address(hostname, port)}: the port is taken or not allowed. "
                "Choose another --grpc-port, or 0 for a free one."
            ) from None


async def _wait_while(count: Callable[[], int]) -> None:
    while count():
        await asyncio.sleep(_DRAIN_POLL_S)


def _address(hostname: str, port: int) -> str:
    return f"[{hostname}]:{port}" if ":" in hostname else f"{hostname}:{port}"
