"""A row of the route table, and what its handler is given. Dispatch and the OpenAPI document both read the table."""

import re
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from inspect import get_annotations
from itertools import chain
from typing import Any, Literal

from aiohttp import web
from pydantic import BaseModel

from lockstep.proto.results import PROOF_MEMBER
from lockstep.proto.settings import RouterSettings
from lockstep.router.engine.replica import FleetInfo
from lockstep.router.errors import InvalidField, InvalidRequest, RequestError
from lockstep.router.http import sse
from lockstep.router.http.encoding import PIECE_BYTES, json_parts, pieces
from lockstep.router.http.field_errors import own_names
from lockstep.router.requests.caller import BEARER, KeyHeader
from lockstep.router.requests.proof import proof
from lockstep.router.requests.ticket import Ticket
from lockstep.router.requests.turns import Turns
from lockstep.router.text.tokenizer import Tokenizer

PATH_PARAMETER = re.compile(r"\{(\w+)\}")

_TURN_S = 0.001  # of encoding an answer, before other clients have theirs. Waiting for a turn takes as long


@dataclass(frozen=True, kw_only=True)
class ErrorShape:
    """How an API tells its clients of an error."""

    body: Callable[[RequestError, Mapping[str, str]], Any]  # the JSON, given the request's headers
    last_frames: Callable[[RequestError], bytes]  # of a stream that has begun
    schema: Any  # of that JSON, for the OpenAPI document
    statuses: Mapping[int, int] = field(default_factory=dict)  # those that it has in place of TGI's
    field_names: Mapping[str, Sequence[str]] = field(default_factory=dict)  # by TGI's name, those a body may have


@dataclass(frozen=True)
class Route:
    """The handler is called as `handler(exchange, body, **path_parameters)`, with no `body` if the route takes none.

    `response` and `events` only describe: TypedDicts (from typing_extensions), models, or lists and unions of them.
    """

    method: Literal["GET", "POST"]
    path: str  # a `{name}` in it matches any text, slashes included
    handler: Callable[..., Awaitable[web.StreamResponse]]
    summary: str
    body: type[BaseModel] | None = None
    response: Any = None  # the JSON of a 200
    events: Any = None  # the JSON of each event, where the route can stream
    content_type: str | None = None  # of a 200 that is not JSON
    errors: Mapping[int, str] = field(default_factory=dict)  # statuses beyond those that any body or key can cause
    example: Mapping[str, Any] | None = None  # a body that works, shown at /docs
    auth: tuple[KeyHeader, ...] = (BEARER,)  # any one of them will do; empty if the route needs no key
    error_shape: ErrorShape | None = None  # None: the server's, as for a path that has no route
    generates: bool = False

    def handed(self, *parts: object) -> Callable[..., Awaitable[web.StreamResponse]]:
        """The handler, with each of these parts for which it has a parameter of that type."""
        by_type, hints = {type(part): part for part in parts}, get_annotations(self.handler)
        return partial(self.handler, **{name: by_type[hint] for name, hint in hints.items() if hint in by_type})


@dataclass
class Exchange:
    """One HTTP request. Its ticket is closed when the handler returns, raises, or is cancelled by a disconnect."""

    settings: RouterSettings
    info: FleetInfo
    tokenizer: Tokenizer
    turns: Turns
    ticket: Ticket
    request: web.BaseRequest
    headers: dict[str, str]  # of any response to it
    error_shape: ErrorShape

    async def handle(self, route: Route, body: BaseModel, **parameters: str) -> web.StreamResponse:
        """Calls the route's handler. An error about a field gets the name that this body has for it."""
        try:
            return await route.handler(self, body, **parameters)
        except InvalidField as error:
            error.rename(own_names(body, self.error_shape.field_names))
            raise

    async def answer(self, payload: Any, headers: Mapping[str, str] | None = None) -> web.StreamResponse:
        """JSON of any size: see `json_parts`. Unless it turns out small, it is sent in chunks as it is made."""
        if self._wants_proof() or (self.ticket.replay and self.ticket.generations):
            payload = self._proven(payload)
        body = pieces(json_parts(payload))
        if take := self.ticket.take:
            body = take.keep_reply(body)
        first = next(body)
        if len(first) < PIECE_BYTES:
            next(body, None)  # its end
            return self.respond(first, "application/json", headers)
        response = web.StreamResponse(headers={**self.headers, **(headers or {}), "content-type": "application/json"})
        await response.prepare(self.request)
        began = time.monotonic()
        for piece in chain([first], body):
            await response.write(piece)
            if time.monotonic() - began > _TURN_S:
                await self.turns.wait()  # a write waits only for a reader that is behind
                began = time.monotonic()
        return response

    def respond(self, body: bytes, content_type: str, headers: Mapping[str, str] | None = None) -> web.Response:
        return web.Response(body=body, headers={**self.headers, **(headers or {}), "content-type": content_type})

    async def stream(
        self,
        rounds: AsyncGenerator[Iterable[bytes], None],
        headers: Mapping[str, str] | None = None,
        keep_alive: Callable[[], Iterable[bytes]] = sse.comment,
    ) -> web.StreamResponse:
        """Each round is the `sse.frame`s at hand. Start generating before this, so that a refusal gets a status."""
        if self._wants_proof():
            raise InvalidRequest("`return_proof` is not supported when streaming; leave out one of them")
        if self.ticket.take:
            self.ticket.take.streamed = True
        response = web.StreamResponse(headers={**self.headers, **(headers or {}), **sse.HEADERS})
        await sse.send(self.request, response, rounds, self.error_shape.last_frames, keep_alive, self.turns)
        return response

    def _wants_proof(self) -> bool:
        return any(generation.request.return_proof for generation in self.ticket.generations)

    def _proven(self, payload: Any) -> Any:
        if isinstance(payload, list):  # TGI's `/` has its one reply in a list
            return list(map(self._proven, payload))
        return {**payload, PROOF_MEMBER: proof(self.ticket, self.tokenizer)}
