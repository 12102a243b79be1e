"""The OpenAPI document, generated from the route table, and Swagger UI over it."""

import asyncio
import json
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from typing import Any, Literal

from aiohttp import web
from pydantic import TypeAdapter

from lockstep.proto.release import VERSION
from lockstep.router.api.errors import TGI_ERRORS
from lockstep.router.http.routes import PATH_PARAMETER, Exchange, Route
from lockstep.router.requests.caller import KeyHeader

_ERRORS_WITH_A_BODY = {
    400: "The body is not JSON",
    408: "The request arrived too slowly",
    413: "The body is over --payload-limit",
    415: "The body is not sent as application/json",
    422: "A field is wrong or over a limit, or the chat template or a tool refused the request",
    424: "The model failed to compute the answer",
    503: "The server is draining, or has no live replica",
}
_TEXT = {"type": "string", "minLength": 1}
_ASSETS = {"swagger-ui.css": "text/css", "swagger-ui-bundle.js": "text/javascript"}
_NOTHING_EXTERNAL = "default-src 'self' 'unsafe-inline'; img-src 'self' data:; frame-ancestors 'none'"


def document(routes: Sequence[Route], has_key: bool) -> dict[str, Any]:
    wanted: list[tuple[Any, Literal["validation"], TypeAdapter[Any]]] = [
        ((index, part), "validation", TypeAdapter(kind))
        for index, route in enumerate(routes)
        for part, kind in _types(route).items()
        if kind is not None
    ]
    found, shared = TypeAdapter.json_schemas(wanted, ref_template="#/components/schemas/{model}")
    paths: dict[str, dict[str, Any]] = {}
    for index, route in enumerate(routes):
        schemas = {part: found.get(((index, part), "validation")) for part in _types(route)}
        paths.setdefault(route.path, {})[route.method.lower()] = _operation(route, schemas, has_key)
    schemes = dict(_scheme(header) for route in routes for header in route.auth)
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "Lockstep",
            "description": "The routes of the model that is loaded. The same request gets the same answer.",
            "version": VERSION,
            "license": {"name": "Apache-2.0", "identifier": "Apache-2.0"},
        },
        "paths": paths,
        "components": {"schemas": shared["$defs"], "securitySchemes": schemes},
    }


def _types(route: Route) -> dict[str, Any]:
    error = (route.error_shape or TGI_ERRORS).schema
    return {"body": route.body, "response": route.response, "events": route.events, "error": error}


def _scheme(header: KeyHeader) -> tuple[str, dict[str, str]]:
    if header.scheme:
        return "key", {"type": "http", "scheme": header.scheme.lower()}
    return header.name, {"type": "apiKey", "in": "header", "name": header.name}


def _operation(route: Route, schemas: dict[str, Any], has_key: bool) -> dict[str, Any]:
    error = schemas["error"]
    content: dict[str, Any] = {route.content_type: {}} if route.content_type else {}
    if schemas["response"]:
        content["application/json"] = {"schema": schemas["response"]}
    if schemas["events"]:
        content["text/event-stream"] = {"schema": _event(schemas["events"], error)}
    errors = {429: "The server is at a limit; try again", **route.errors}
    operation: dict[str, Any] = {"summary": route.summary}
    if names := PATH_PARAMETER.findall(route.path):
        operation["parameters"] = [{"name": name, "in": "path", "required": True, "schema": _TEXT} for name in names]
    if schemas["body"]:
        media = {"schema": schemas["body"]} | ({"example": route.example} if route.example else {})
        operation["requestBody"] = {"required": True, "content": {"application/json": media}}
        errors |= _ERRORS_WITH_A_BODY
    if has_key and route.auth:
        operation["security"] = [{_scheme(header)[0]: []} for header in route.auth]
        errors[401] = "The API key is missing or wrong"
    for theirs, ours in (route.error_shape or TGI_ERRORS).statuses.items():
        if theirs in errors:
            errors[ours] = ". ".join(filter(None, (errors.get(ours), errors.pop(theirs))))
    operation["responses"] = {"200": {"description": "Success", "content": content}} | {
        str(status): {"description": meaning, "content": {"application/json": {"schema": error}}}
        for status, meaning in sorted(errors.items())
    }
    return operation


def _event(data: dict[str, Any], error: dict[str, Any]) -> dict[str, Any]:
    as_json = {"type": "string", "contentMediaType": "application/json", "contentSchema": {"anyOf": [data, error]}}
    done = {"const": "[DONE]", "description": "Ends the streams of OpenAI's routes only"}
    return {"type": "object", "required": ["data"], "properties": {"data": {"anyOf": [as_json, done]}}}


def docs_routes(described: Sequence[Route], has_key: bool) -> list[Route]:
    encoded = cache(lambda: json.dumps(document(described, has_key)).encode())  # orjson refuses a bound of 2**64

    async def schema(exchange: Exchange) -> web.Response:
        return exchange.respond(await asyncio.to_thread(encoded), "application/json")

    async def page(exchange: Exchange) -> web.Response:
        html = files("lockstep.router.api").joinpath("docs.html").read_bytes()
        return exchange.respond(html, "text/html; charset=utf-8", {"content-security-policy": _NOTHING_EXTERNAL})

    async def folder(exchange: Exchange) -> web.Response:
        return web.Response(status=308, headers={"location": "../docs"})

    return [
        Route("GET", "/api-doc/openapi.json", schema, "The OpenAPI document", auth=()),
        Route("GET", "/docs", page, "Swagger UI", auth=()),
        Route("GET", "/docs/", folder, "Where TGI has Swagger UI", auth=()),
        *(_asset_route(name, content_type) for name, content_type in _ASSETS.items()),
    ]


def _asset_route(name: str, content_type: str) -> Route:
    read = cache(lambda: files("swagger_ui").joinpath(f"static/{name}").read_bytes())

    async def asset(exchange: Exchange) -> web.Response:
        return exchange.respond(read(), f"{content_type}; charset=utf-8", {"cache-control": "max-age=86400"})

    return Route("GET", f"/docs/{name}", asset, "A file of Swagger UI", auth=())
