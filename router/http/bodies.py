"""From a request's socket to its pydantic model, with errors that name the field."""

import json
import re
import sys
from itertools import accumulate
from typing import Annotated, Any, TypeVar, cast

import orjson
from aiohttp import HttpVersion11, web
from aiohttp.http import HttpProcessingError
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from lockstep.proto.sampling import RANGES
from lockstep.proto.settings import RouterSettings
from lockstep.router.errors import HttpError, InvalidRequest
from lockstep.router.http.connections import Connection, Phase
from lockstep.router.http.field_errors import describe
from lockstep.router.images.sent import Image
from lockstep.router.limits import LARGE_BODY_BYTES, MAX_JSON_CONTAINERS, MAX_JSON_DEPTH
from lockstep.router.requests.memory_budget import Hold
from lockstep.router.requests.ticket import Ticket
from lockstep.router.requests.turns import Turns

T = TypeVar("T")
ModelT = TypeVar("ModelT", bound=BaseModel)

# Use this for every list in a body: a million wrong items must cost one error, not a million.
Items = Annotated[list[T], Field(fail_fast=True)]
JsonObject = dict[str, Any]

READS_IMAGES = "the model reads images"  # the context of a body's validators, where it does

_NOT_PUNCTUATION = bytes(set(range(256)) - set(b'"[]{},'))
_NEITHER_THAT_NOR_ESCAPE = _NOT_PUNCTUATION.translate(None, b"\\/bfnrtu")
_DEPTH_CHANGE = dict(zip(b"[{]}", (1, 1, -1, -1), strict=True))
_SCALARS = frozenset({str, int, float, bool, type(None)})
_SLOW_TO_PARSE_BYTES = 64 << 10


class Body(BaseModel):
    """As in TGI, unknown fields are ignored and nothing is coerced: neither "5" nor 0.5 is an integer."""

    model_config = ConfigDict(extra="ignore", strict=True, allow_inf_nan=False, defer_build=True)


def optional(description: str, **options: Any) -> Any:
    """The default of a field that may be left out or null."""
    return Field(None, description=description, **options)


def in_range(parameter: str) -> Any:
    """Annotates a field with the range that its sampling parameter is declared with."""
    bounds: dict[str, Any] = RANGES[parameter].bounds
    return Field(**bounds)


async def read_body(
    request: web.BaseRequest, model: type[ModelT], settings: RouterSettings, turns: Turns, ticket: Ticket
) -> ModelT:
    """The hold gets the bytes as they come, so a header alone reserves nothing, and then the parsed body instead."""
    hold = ticket.hold
    raw = await _receive(request, settings.payload_limit, hold)
    cast(Connection, request.protocol).enter(Phase.SERVING)  # any wait from here on is not the client's fault
    if len(raw) >= _SLOW_TO_PARSE_BYTES:
        await turns.wait()  # parsing holds the GIL, for up to a quarter of a second per megabyte that is not an image
    copies = 2 * len(raw) if len(raw) > LARGE_BODY_BYTES else 0  # the parser's, and the strings
    hold.reserve(copies)
    # A limit that admits a photo must not admit as many bytes of numbers.
    body = validate(model, parse_json(raw, LARGE_BODY_BYTES if settings.images else None), bool(settings.images))
    hold.reserve(held_bytes(body) - len(raw) - copies)
    if ticket.take:
        ticket.take.keep_request(request.path, raw)
    return body


def parse_json(raw: bytes | bytearray, max_punctuation: int | None = None) -> Any:
    try:
        encoding = json.detect_encoding(raw)
        utf8 = raw if encoding == "utf-8" else raw.decode(encoding).encode()
        _check_structure(utf8, max_punctuation)
        return orjson.loads(utf8)
    except ValueError as error:
        raise HttpError(400, f"The body is not valid JSON: {error}") from None


def validate(model: type[ModelT], data: Any, reads_images: bool = False) -> ModelT:
    if not isinstance(data, dict):
        raise InvalidRequest("the body must be a JSON object")
    try:
        return model.model_validate(data, context=READS_IMAGES if reads_images else None)
    except ValidationError as error:
        raise InvalidRequest(describe(error, data)) from None


async def _receive(request: web.BaseRequest, limit: int, hold: Hold) -> bytearray:
    # A browser sends other types from any page without asking first, which would get round the allowed origins.
    if not re.fullmatch(r"application/(.*\+)?json", request.content_type):
        raise HttpError(415, "The request needs the header `Content-Type: application/json`")
    if request.headers.get("content-encoding", "identity").lower() != "identity":
        raise HttpError(415, "The body must not be compressed")
    _check_size(request.content_length or 0, limit)
    if request.version == HttpVersion11 and request.headers.get("expect", "").lower() == "100-continue":
        await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        request.writer.output_size = 0  # the answer itself has not begun
    body = bytearray()
    try:
        while chunk := await request.content.readany():
            _check_size(len(body) + len(chunk), limit)
            hold.reserve(len(chunk))
            body += chunk
    except (web.RequestPayloadError, HttpProcessingError):
        raise HttpError(400, "The body's chunked encoding is not valid") from None
    return body


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise HttpError(413, f"The body must be at most {limit} bytes (--payload-limit)")


def held_bytes(body: object) -> int:
    """What a parsed body takes, which can be twenty times its JSON."""
    total = 0
    level: list[Any] = [body]
    while level:
        total += sum(map(sys.getsizeof, level))
        containers = [each for each in level if type(each) not in _SCALARS]
        level = []
        for each in containers:
            if isinstance(each, tuple):  # a record, whose empty fields are shared
                level += filter(None, each)
            elif isinstance(each, dict):
                level += (*each, *each.values())
            elif isinstance(each, list):
                level += each
            elif isinstance(each, Image):
                level += (each.source, each.name)
            elif isinstance(each, BaseModel):  # its fields' names are shared
                total += sys.getsizeof(vars(each)) + sys.getsizeof(each.model_fields_set)
                level += filter(None, (*vars(each).values(), each.model_extra))
    return total


def _check_structure(utf8: bytes | bytearray, max_punctuation: int | None) -> None:
    """Before parsing, since two bytes of brackets become a hundred bytes of Python, and depth becomes recursion."""
    marks = bytes(utf8.translate(None, _NEITHER_THAT_NOR_ESCAPE))  # the only pass over all of an image's base64
    marks = marks.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_PUNCTUATION)
    if max_punctuation and len(marks) > max_punctuation:
        raise InvalidRequest(f"the body must have at most {max_punctuation} commas, quotes and brackets")
    if marks.count(b"[") + marks.count(b"{") <= MAX_JSON_DEPTH:
        return
    brackets = b"".join(marks.replace(b",", b"").replace(b'""', b"").split(b'"')[::2])
    if max(accumulate(map(_DEPTH_CHANGE.__getitem__, brackets[: 2 * MAX_JSON_CONTAINERS])), default=0) > MAX_JSON_DEPTH:
        raise InvalidRequest(f"the body must not be nested more than {MAX_JSON_DEPTH} deep")
    if len(brackets) > 2 * MAX_JSON_CONTAINERS:
        raise InvalidRequest(f"the body must have at most {MAX_JSON_CONTAINERS} objects and arrays")
