"""What every request goes through on its way to a handler: CORS, routing, the API key, its body, and errors."""

import hmac
import logging
from collections.abc import Iterable
from typing import cast

import orjson
from aiohttp import web

from lockstep.router.api.openai.common import openai_error_body
from lockstep.router.errors import RequestError
from lockstep.router.http.connections import Connection, Phase
from lockstep.router.http.errors import HttpError, error_body
from lockstep.router.http.parsing import held_bytes, parse
from lockstep.router.http.routes import Call, Route
from lockstep.router.http.turns import Turns
from lockstep.router.http.uploads import Upload, UploadBudget
from lockstep.router.observability.metrics import Metrics
from lockstep.router.observability.observer import Origin, origin
from lockstep.router.requests.service import Service

log = logging.getLogger(__name__)

_HEADERS_BY_STATUS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


class Dispatcher:
    def __init__(self, routes: Iterable[Route], service: Service, metrics: Metrics) -> None:
        self._service = service
        self._metrics = metrics
        self._uploads = UploadBudget(service.settings.payload_limit)
        self._turns = Turns()
        self._api_key = service.settings.api_key
        self._origins = frozenset(service.settings.cors_allow_origin or ["*"])
        self._routes: dict[str, dict[str, Route]] = {}
        for route in routes:
            methods = ("GET", "HEAD") if route.method == "GET" else (route.method,)
            self._routes.setdefault(route.path, {}).update(dict.fromkeys(methods, route))

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        connection = cast(Connection, request.protocol)
        headers = self._cors_headers(request)
        try:
            response = await self._answer(request, headers)
        except ConnectionError:
            raise  # the client left
        except Exception as error:
            if isinstance(error, RequestError):
                shown = error
            else:
                log.exception("A request to %s failed", self._label(request))
                shown = RequestError("Internal error: see the server's log")
            if request.writer.output_size:  # the status is out, so only a missing last chunk can tell
                raise ConnectionAbortedError from error
            response = _error_response(request, shown, headers)
        self._metrics.responded(self._label(request), response.status)
        if request.content.is_eof():
            connection.enter(Phase.IDLE)
        else:
            connection.enter(Phase.DISCARDING)
            response.force_close()
        return response

    async def _answer(self, request: web.BaseRequest, headers: dict[str, str]) -> web.StreamResponse:
        methods = self._routes.get(request.path)
        if methods is None:
            raise HttpError(404, "There is no such route: see /docs", "not_found")
        if request.method not in methods:
            headers["allow"] = allowed = ", ".join([*methods, "OPTIONS"])
            if request.method == "OPTIONS":
                return _preflight_response(headers)
            raise HttpError(405, f"{request.path} takes {allowed}", "method_not_allowed")
        route = methods[request.method]
        source = Origin(route.path, request.headers.get("traceparent"), request.headers.get("tracestate"))
        origin.set(source)

        connection = cast(Connection, request.protocol)
        upload = Upload(self._uploads)
        call = Call(self._service, request, headers, self._turns)
        try:
            if route.needs_key:
                self._check_key(request)
            if route.body is None:
                connection.enter(Phase.SERVING)
                return await route.handler(call)
            connection.enter(Phase.BODY)
            body = await parse(route.body, await upload.read(request), self._turns)
            upload.release()
            call.hold(held_bytes(body))
            connection.enter(Phase.SERVING)
            return await route.handler(call, body)
        except RequestError as error:
            if not source.observed:
                fields = {"route": route.path, "status": error.status, "err": error.error_type}
                log.log(logging.INFO if route.body else logging.DEBUG, "Refused", extra={"fields": fields})
            raise
        finally:
            call.close()
            upload.release()

    def _check_key(self, request: web.BaseRequest) -> None:
        if not self._api_key:
            return
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        matches = hmac.compare_digest(_raw(given.strip()), _raw(self._api_key))
        if not matches or scheme.lower() != "bearer":
            raise HttpError(401, "The request needs the header `Authorization: Bearer <API key>`", "unauthorized")

    def _cors_headers(self, request: web.BaseRequest) -> dict[str, str]:
        if "*" in self._origins:
            return {"access-control-allow-origin": "*", "access-control-expose-headers": "*"}
        page = request.headers.get("origin")
        if page in self._origins:
            return {"access-control-allow-origin": page, "access-control-expose-headers": "*", "vary": "origin"}
        return {"vary": "origin"}

    def _label(self, request: web.BaseRequest) -> str:
        """Never a path that a client made up: each label is a time series."""
        return request.path if request.path in self._routes else "other"


def _raw(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _preflight_response(headers: dict[str, str]) -> web.Response:
    if "access-control-allow-origin" in headers:
        headers["access-control-allow-methods"] = "GET, POST"
        # The wildcard, for the headers that SDKs add, does not cover `authorization`.
        headers["access-control-allow-headers"] = "authorization, content-type, *"
        headers["access-control-max-age"] = "600"
    return web.Response(headers=headers)


def _error_response(request: web.BaseRequest, error: RequestError, headers: dict[str, str]) -> web.Response:
    # TGI's clients need `error` to be a string, and OpenAI's show the cause only if it is an object.
    shape = openai_error_body if "OpenAI/" in request.headers.get("user-agent", "") else error_body
    return web.Response(
        status=error.status,
        body=orjson.dumps(shape(error)),
        content_type="application/json",
        headers=headers | _HEADERS_BY_STATUS.get(error.status, {}),
    )
