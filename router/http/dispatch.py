"""What every request goes through on its way to a handler: its origin, route, API key and body, and errors."""

import logging
import re
from collections.abc import Iterable
from functools import partial
from typing import cast

import orjson
from aiohttp import web

from lockstep.router.errors import HttpError, InvalidRequest, RequestError
from lockstep.router.http.bodies import read_body
from lockstep.router.http.connections import Connection, Phase
from lockstep.router.http.origins import Origins, preflight_response
from lockstep.router.http.routes import PATH_PARAMETER, ErrorShape, Exchange, Route
from lockstep.router.observability.metrics import Metrics
from lockstep.router.observability.reporter import Origin
from lockstep.router.requests.caller import BEARER, X_API_KEY, Caller, KeyHeader
from lockstep.router.requests.parts import Parts

log = logging.getLogger(__name__)

_HEADERS_BY_STATUS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


class Dispatcher:
    def __init__(self, routes: Iterable[Route], error_shape: ErrorShape, parts: Parts, metrics: Metrics) -> None:
        self._error_shape = error_shape
        self._settings, self._streams, self._turns = parts.settings, parts.streams, parts.turns
        self._exchange = partial(Exchange, parts.settings, parts.info, parts.text.tokenizer, parts.turns)
        self._metrics = metrics
        self._origins = Origins(parts.settings.cors_allow_origin, parts.settings.host_name)
        self._routes: dict[str, dict[str, Route]] = {}
        for route in routes:
            methods = ("GET", "HEAD") if route.method == "GET" else (route.method,)
            self._routes.setdefault(route.path, {}).update(dict.fromkeys(methods, route))
        self._patterns = {
            path: re.compile(PATH_PARAMETER.sub(r"(?P<\1>.+)", path)) for path in self._routes if "{" in path
        }

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        path, parameters = self._match(request.path)
        methods = self._routes.get(path, {})
        headers = self._origins.headers(request)
        shape = next((route.error_shape for route in methods.values()), None) or self._error_shape
        refusal = self._origins.refusal(request, self._has_key(request, (BEARER, X_API_KEY)))
        if route := methods.get(request.method):
            response = await self._serve(route, request, headers, parameters, refusal)
        elif refusal:
            response = _error_response(shape, request, refusal, headers)
        elif not methods:
            error = HttpError(404, "There is no such route: see /docs", "not_found")
            response = _error_response(shape, request, error, headers)
        else:
            headers["allow"] = allowed = ", ".join([*methods, "OPTIONS"])
            if request.method == "OPTIONS":
                response = preflight_response(headers)
            else:
                error = HttpError(405, f"{path} takes {allowed}", "method_not_allowed")
                response = _error_response(shape, request, error, headers)
        # Never a path that a client made up: each label is a time series.
        self._metrics.responded(path if methods else "other", response.status)
        connection = cast(Connection, request.protocol)
        if request.content.is_eof():
            connection.enter(Phase.IDLE)
        else:
            connection.enter(Phase.DISCARDING)
            response.force_close()
        return response

    def _match(self, path: str) -> tuple[str, dict[str, str]]:
        for template, pattern in self._patterns.items():
            if found := pattern.fullmatch(path):
                return template, found.groupdict()
        return path, {}

    async def _serve(
        self,
        route: Route,
        request: web.BaseRequest,
        headers: dict[str, str],
        parameters: dict[str, str],
        refusal: HttpError | None,
    ) -> web.StreamResponse:
        settings, connection = self._settings, cast(Connection, request.protocol)
        if not refusal and route.auth and settings.api_keys and not self._has_key(request, route.auth):
            wanted = " or ".join(f"`{each.name}: {f'{each.scheme} <API key>'.strip()}`" for each in route.auth)
            refusal = HttpError(401, f"The request needs the header {wanted}", "unauthorized")
        origin = Origin.of(route.path, route.generates and not refusal, request.headers)
        ticket = self._streams.open(origin, Caller.of(request.headers))
        if route.body:
            headers["x-request-id"] = ticket.origin.request_id or ticket.id
        exchange = self._exchange(ticket, request, headers, route.error_shape or self._error_shape)
        try:
            if refusal:
                raise refusal
            if route.generates:
                ticket.wanted_replica = self._wanted_replica(request)
            connection.enter(Phase.BODY if route.body else Phase.SERVING)
            if not route.body:
                return await route.handler(exchange, **parameters)
            body = await read_body(request, route.body, settings, self._turns, ticket)
            return await exchange.handle(route, body, **parameters)
        except ConnectionError:
            raise  # the client left
        except Exception as error:
            if isinstance(error, RequestError):
                ticket.error = error
            else:
                log.exception("A request to %s failed", route.path)
                ticket.error = RequestError("Internal error: see the server's log")
            origin.statuses = exchange.error_shape.statuses
            if request.writer.output_size:  # the status is out, so only a missing last chunk can tell
                raise ConnectionAbortedError from error
            return _error_response(exchange.error_shape, request, ticket.error, headers)
        finally:
            self._streams.close(ticket)

    def _has_key(self, request: web.BaseRequest, headers: Iterable[KeyHeader]) -> bool:
        return any(header.has_one_of(self._settings.api_keys, request.headers) for header in headers)

    def _wanted_replica(self, request: web.BaseRequest) -> int | None:
        given, count = request.headers.get("x-replica"), self._settings.num_replicas
        if given is not None and given not in map(str, range(count)):
            raise InvalidRequest(f"the header `x-replica` must be a number from 0 to {count - 1}")
        return None if given is None else int(given)


def _error_response(
    shape: ErrorShape, request: web.BaseRequest, error: RequestError, headers: dict[str, str]
) -> web.Response:
    return web.Response(
        status=shape.statuses.get(error.status, error.status),
        body=orjson.dumps(shape.body(error, request.headers)),
        content_type="application/json",
        headers=headers | _HEADERS_BY_STATUS.get(error.status, {}),
    )
