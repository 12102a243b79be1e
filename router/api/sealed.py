"""A completion that carries another request, which is answered in its place.

Routers in front rewrite the bodies that they know, drop headers and refuse other routes, but they pass on a
completion's unknown fields. It is also how a gRPC call is replayed with no gRPC port.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar, cast, get_args

import orjson
from aiohttp import web
from google.protobuf.json_format import ParseDict, ParseError
from google.protobuf.message import Message
from pydantic import ValidationError

from lockstep.proto import generate_pb2, lockstep_pb2
from lockstep.proto.results import GrpcUrl, Replay
from lockstep.proto.sealed import CARRIER_URL, SealedRequest
from lockstep.router.api.errors import TGI_ERRORS
from lockstep.router.api.grpc.generate_v3 import read_batch
from lockstep.router.api.grpc.text_generation import TextGeneration
from lockstep.router.api.kinds import Served
from lockstep.router.api.openai import completions
from lockstep.router.api.openai.bodies.completion import CompletionRequest
from lockstep.router.chat.reply import Chats
from lockstep.router.errors import HttpError, InvalidRequest
from lockstep.router.http.bodies import held_bytes, optional, parse_json, read_body, validate
from lockstep.router.http.connections import Connection, Phase
from lockstep.router.http.routes import Exchange, Route
from lockstep.router.limits import LARGE_BODY_BYTES
from lockstep.router.requests.parts import Parts

MessageT = TypeVar("MessageT", bound=Message)
_GENERATE, _PREFILL = get_args(GrpcUrl)


class Carrier(CompletionRequest):
    sealed_request: str | None = optional("A request to any route, as JSON, which is answered instead.")


class Unsealer:
    def __init__(self, routes: Sequence[Route], served: Served, parts: Parts, chats: Chats) -> None:
        """`routes` are those of the model's kind, with their parts handed to them."""
        self._routes = {route.path: route for route in routes if route.generates}
        self._served, self._parts = served, parts
        self._generation = TextGeneration(parts, chats)
        Carrier.model_rebuild()

    def route(self) -> Route:
        """In place of the plain one."""
        if CARRIER_URL in self._routes:
            return replace(completions.ROUTE, handler=self._serve, body=Carrier)
        return replace(completions.ROUTE, handler=self._serve_only_sealed, body=None, generates=False)

    async def _serve_only_sealed(self, exchange: Exchange) -> web.StreamResponse:
        """A model that does not generate refuses any other body alike, valid or not."""
        refusal = self._served.refusal(CARRIER_URL)
        cast(Connection, exchange.request.protocol).enter(Phase.BODY)
        try:
            carrier = await read_body(exchange.request, Carrier, exchange.settings, exchange.turns, exchange.ticket)
        except HttpError as error:
            raise error if error.status == 413 else refusal from None
        except InvalidRequest:
            raise refusal from None
        if carrier.sealed_request is None:
            raise refusal
        return await self._serve(exchange, carrier)

    async def _serve(self, exchange: Exchange, carrier: Carrier) -> web.StreamResponse:
        if carrier.sealed_request is None:
            return await self._routes[CARRIER_URL].handler(exchange, carrier)
        sealed = await self._open(exchange, carrier.sealed_request.encode())
        if take := exchange.ticket.take:
            take.keep_request(sealed.url, orjson.dumps(sealed.body))
        if sealed.url in (_GENERATE, _PREFILL) and CARRIER_URL in self._routes:
            return await self._replay_call(exchange, sealed)
        if not (route := self._routes.get(sealed.url)):
            raise self._served.refusal(sealed.url)
        assert route.body
        exchange.error_shape = route.error_shape or TGI_ERRORS
        body = validate(route.body, sealed.body, bool(exchange.settings.images))
        exchange.ticket.hold.reserve(held_bytes(body))
        return await exchange.handle(route, body)

    async def _open(self, exchange: Exchange, raw: bytes) -> SealedRequest:
        hold = exchange.ticket.hold
        hold.reserve(len(raw))
        await exchange.turns.wait()  # parsing holds the GIL
        data = parse_json(raw, LARGE_BODY_BYTES if exchange.settings.images else None)
        hold.reserve(held_bytes(data))
        try:
            sealed = SealedRequest.model_validate(data)
            if sealed.replay is not None:
                exchange.ticket.replay = Replay.model_validate(sealed.replay, strict=False)  # its date is a string
        except ValidationError as error:
            first = error.errors()[0]
            place = ".".join(map(str, first["loc"]))
            raise InvalidRequest(f"`sealed_request` needs a valid `{place or 'url'}`: {first['msg']}") from None
        return sealed

    async def _replay_call(self, exchange: Exchange, sealed: SealedRequest) -> web.StreamResponse:
        """The reply is the proof alone."""
        ticket = exchange.ticket
        if ticket.replay is None:
            raise InvalidRequest("`sealed_request` needs `replay` for a gRPC method; call it on --grpc-port instead")
        if sealed.url == _GENERATE:
            await self._generation.start(_parsed(sealed.body, lockstep_pb2.GenerateRequest()), ticket)
        else:
            batch = _parsed(sealed.body, generate_pb2.PrefillRequest()).batch
            await self._parts.starter.start(ticket, read_batch(batch, self._parts, ticket))
        await ticket.finished()
        return await exchange.answer({})


def _parsed(body: dict[str, Any], message: MessageT) -> MessageT:
    try:
        return ParseDict(body, message)
    except ParseError as error:
        raise InvalidRequest(f"`sealed_request` has no valid {type(message).__name__}: {str(error)[:200]}") from None
