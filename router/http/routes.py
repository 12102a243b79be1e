"""A row of the route table, and what its handler is given. Dispatch and the OpenAPI document both read the table."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import TYPE_CHECKING, Any, Literal

from aiohttp import web
from pydantic import BaseModel

from lockstep.router.errors import InvalidRequest, RequestError
from lockstep.router.http import sse
from lockstep.router.http.encoding import PIECE_BYTES, json_parts, pieces
from lockstep.router.http.turns import Turns
from lockstep.router.requests.ledger import Hold
from lockstep.router.requests.request import Request

if TYPE_CHECKING:
    from lockstep.router.requests.generation import Generation
    from lockstep.router.requests.service import Service


class Call:
    """One HTTP request. What it starts is closed when its handler returns, raises, or is cancelled by a disconnect."""

    def __init__(self, service: "Service", request: web.BaseRequest, headers: Mapping[str, str], turns: Turns) -> None:
        self.service = service
        self._request = request
        self._headers = headers
        self._turns = turns
        self._holds: list[Hold] = []
        self._generations: list[Generation] = []

    def hold(self, size: int) -> None:
        """Enters bytes in the ledger until the call ends, or raises if they do not fit."""
        self._holds.append(self.service.ledger.take(size))

    async def start(self, requests: Sequence[Request]) -> "list[Generation]":
        """Call this before `stream`, so that a refusal gets a real status."""
        generations = await self.service.start(list(requests), replica=self._wanted_replica())
        self._generations += generations
        return generations

    def _wanted_replica(self) -> int | None:
        given, count = self._request.headers.get("x-replica"), self.service.settings.num_replicas
        if given is not None and given not in map(str, range(count)):
            raise InvalidRequest(f"the header `x-replica` must be a number from 0 to {count - 1}")
        return None if given is None else int(given)

    async def answer(self, payload: Any, headers: Mapping[str, str] | None = None) -> web.StreamResponse:
        """JSON of any size: see `json_parts`. Unless it turns out small, it is sent in chunks as it is made."""
        body = pieces(json_parts(payload))
        first = next(body)
        if len(first) < PIECE_BYTES:
            return self.respond(first, "application/json", headers)
        response = web.StreamResponse(headers={**self._headers, **(headers or {}), "content-type": "application/json"})
        await response.prepare(self._request)
        for piece in chain([first], body):
            await response.write(piece)
            await self._turns.wait()  # a write waits only for a reader that is behind
        return response

    def respond(self, body: bytes, content_type: str, headers: Mapping[str, str] | None = None) -> web.Response:
        return web.Response(body=body, headers={**self._headers, **(headers or {}), "content-type": content_type})

    async def stream(
        self,
        batches: AsyncGenerator[bytes, None],
        headers: Mapping[str, str] | None = None,
        error_frames: Callable[[RequestError], bytes] = sse.native_error,
    ) -> web.StreamResponse:
        """Each batch is one write: the `sse.frame`s of the outputs at hand, or a piece of a large one."""
        response = web.StreamResponse(headers={**self._headers, **(headers or {}), **sse.HEADERS})
        await sse.send(self._request, response, batches, error_frames, self._turns)
        return response

    def close(self) -> None:
        for generation in self._generations:
            generation.close()
        for hold in self._holds:
            hold.release()


@dataclass(frozen=True)
class Route:
    """The handler is called as `handler(call, body)`, or as `handler(call)` where the route takes no body.

    `response` and `events` only describe: TypedDicts (from typing_extensions), models, or lists and unions of them.
    """

    method: Literal["GET", "POST"]
    path: str
    handler: Callable[..., Awaitable[web.StreamResponse]]
    summary: str
    body: type[BaseModel] | None = None
    response: Any = None  # the JSON of a 200
    events: Any = None  # the JSON of each event, where the route can stream
    content_type: str | None = None  # of a 200 that is not JSON
    errors: Mapping[int, str] = field(default_factory=dict)  # statuses beyond those that any body or key can cause
    example: Mapping[str, Any] | None = None  # a body that works, shown at /docs
    needs_key: bool = True
