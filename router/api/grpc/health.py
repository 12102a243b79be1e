"""grpc.health.v1, with the answers of GET /health."""

import asyncio
from collections.abc import AsyncIterator, Collection

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthServicer

from lockstep.router.api.grpc.gate import Context
from lockstep.router.requests.admission import Admission

_WATCH_INTERVAL_S = 1.0


class Health(HealthServicer):
    def __init__(self, admission: Admission, names: Collection[str]) -> None:
        self._admission = admission
        self._names = {"", *names}

    async def Check(self, request: HealthCheckRequest, context: Context) -> HealthCheckResponse:
        if request.service not in self._names:
            await context.abort(grpc.StatusCode.NOT_FOUND, "unknown service")
        return HealthCheckResponse(status=self._status(request.service))

    async def Watch(self, request: HealthCheckRequest, context: Context) -> AsyncIterator[HealthCheckResponse]:
        reported = None
        while True:
            if (status := self._status(request.service)) != reported:
                reported = status
                yield HealthCheckResponse(status=status)
            await asyncio.sleep(_WATCH_INTERVAL_S)

    def _status(self, name: str) -> str:
        if name not in self._names:
            return "SERVICE_UNKNOWN"
        return "SERVING" if self._admission.healthy else "NOT_SERVING"
