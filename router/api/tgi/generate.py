"""TGI's routes that generate, and the two that wrap them for SageMaker and Vertex AI."""

from collections.abc import AsyncGenerator, Iterable
from itertools import groupby

from aiohttp import web
from typing_extensions import TypedDict

from lockstep.router.api.headers import answer_headers, stream_headers
from lockstep.router.api.openai import chat, completions
from lockstep.router.api.openai.bodies.chat import ChatRequest
from lockstep.router.api.tgi import replies
from lockstep.router.api.tgi.bodies import CompatGenerateRequest, GenerateRequest, Invocation, VertexRequest
from lockstep.router.api.tgi.replies import GenerateResponse, StreamResponse
from lockstep.router.chat.conversation import render
from lockstep.router.errors import InvalidRequest
from lockstep.router.http.routes import Exchange, Route
from lockstep.router.requests.generation import ranked
from lockstep.router.requests.request import Request
from lockstep.router.requests.service import Service


class VertexResponse(TypedDict):
    predictions: Iterable[str]


async def generate(exchange: Exchange, body: GenerateRequest) -> web.StreamResponse:
    return await exchange.answer(*await _answer(exchange, body))


async def generate_stream(exchange: Exchange, body: GenerateRequest) -> web.StreamResponse:
    service, ticket = exchange.service, exchange.ticket
    (generation,) = await service.start(ticket, [body.to_request(service.settings.max_best_of, streamed=True)])
    prefix = _prefix(body)

    async def rounds() -> AsyncGenerator[Iterable[bytes], None]:
        async for [(_, tokens)] in ticket.stream():
            yield replies.frames(generation, tokens, body.parameters, prefix)

    return await exchange.stream(rounds(), stream_headers(exchange, [generation]))


async def compat_generate(exchange: Exchange, body: CompatGenerateRequest) -> web.StreamResponse:
    if body.parameters.return_full_text is None:
        body.parameters.return_full_text = exchange.service.settings.model.pipeline_tag in (None, "text-generation")
    if body.stream:
        return await generate_stream(exchange, body)
    response, headers = await _answer(exchange, body)
    return await exchange.answer([response], headers)


async def invocations(exchange: Exchange, body: Invocation) -> web.StreamResponse:
    route = next(route for route in _INVOCABLE if route.body is type(body.root))
    exchange.error_shape = route.error_shape or exchange.error_shape
    return await route.handler(exchange, body.root)


async def vertex(exchange: Exchange, body: VertexRequest) -> web.StreamResponse:
    service, ticket = exchange.service, exchange.ticket
    limit = service.settings.limits.max_concurrent_requests
    if len(body.instances) > limit:
        raise InvalidRequest(f"`instances` must have at most {limit} items. Given: {len(body.instances)}")
    requests = [_instance_request(instance, service) for instance in body.instances]
    service.admit(ticket, requests)
    for index, instance in enumerate(body.instances):
        if isinstance(instance, ChatRequest):
            requests[index] = await render(service, ticket, instance.to_conversation(), requests[index])
    await service.start(ticket, requests)
    generations = await ticket.finished()
    best = [ranked(list(group))[0] for _, group in groupby(generations, key=lambda each: id(each.request))]
    predictions = (_prefix(instance) + each.text() for instance, each in zip(body.instances, best, strict=True))
    return await exchange.answer(VertexResponse(predictions=predictions), answer_headers(exchange, generations))


def _instance_request(instance: GenerateRequest | ChatRequest, service: Service) -> Request:
    if isinstance(instance, GenerateRequest):
        return instance.to_request(service.settings.max_best_of)
    if (instance.n or 1) > 1 or instance.stream:
        raise InvalidRequest("an instance has one whole prediction, so `n` and `stream` are not supported here")
    return instance.to_request(service)


async def _answer(exchange: Exchange, body: GenerateRequest) -> tuple[GenerateResponse, dict[str, str]]:
    await exchange.service.start(exchange.ticket, [body.to_request(exchange.service.settings.max_best_of)])
    candidates = ranked(await exchange.ticket.finished())
    return replies.whole(candidates, body.parameters, _prefix(body)), answer_headers(exchange, candidates[:1])


def _prefix(body: GenerateRequest | ChatRequest) -> str:
    return body.inputs if isinstance(body, GenerateRequest) and body.parameters.return_full_text else ""


_EXAMPLE = {"inputs": "The capital of France is", "parameters": {"max_new_tokens": 20, "details": True}}
_COMPAT = Route(
    "POST",
    "/",
    compat_generate,
    "Generate, streamed or not: what TGI's clients call",
    body=CompatGenerateRequest,
    response=list[GenerateResponse],
    events=StreamResponse,
    example=_EXAMPLE,
    generates=True,
)
_INVOCABLE = (_COMPAT, chat.ROUTE, completions.ROUTE)

ROUTES = (
    _COMPAT,
    Route(
        "POST", "/generate", generate, "Generate", GenerateRequest, GenerateResponse, example=_EXAMPLE, generates=True
    ),
    Route(
        "POST",
        "/generate_stream",
        generate_stream,
        "Generate, one event a token",
        body=GenerateRequest,
        events=StreamResponse,
        example=_EXAMPLE,
        generates=True,
    ),
    Route(
        "POST",
        "/invocations",
        invocations,
        "SageMaker: a body of /, /v1/chat/completions or /v1/completions",
        body=Invocation,
        response=_COMPAT.response | chat.ROUTE.response | completions.ROUTE.response,
        events=_COMPAT.events | chat.ROUTE.events | completions.ROUTE.events,
        example=_EXAMPLE,
        generates=True,
    ),
    Route(
        "POST",
        "/vertex",
        vertex,
        "Vertex AI: several generate or chat bodies",
        body=VertexRequest,
        response=VertexResponse,
        example={"instances": [_EXAMPLE]},
        generates=True,
    ),
)
