"""TGI's routes that generate, and the two that wrap them for SageMaker and Vertex AI."""

from collections.abc import Iterable
from itertools import islice

from aiohttp import web
from typing_extensions import TypedDict

from lockstep.router.api.headers import answer_headers, stream_headers
from lockstep.router.api.openai import ROUTES as OPENAI_ROUTES
from lockstep.router.api.openai.bodies import ChatRequest
from lockstep.router.api.openai.prompt import prepare_chat
from lockstep.router.api.tgi import replies
from lockstep.router.api.tgi.bodies import CompatGenerateRequest, GenerateRequest, Invocation, VertexRequest
from lockstep.router.api.tgi.replies import GenerateResponse, StreamResponse
from lockstep.router.errors import InvalidRequest
from lockstep.router.http.routes import Call, Route
from lockstep.router.requests.generation import ranked
from lockstep.router.requests.request import Request


class VertexResponse(TypedDict):
    predictions: Iterable[str]


async def generate(call: Call, body: GenerateRequest) -> web.StreamResponse:
    return await call.answer(*await _answer(call, body))


async def generate_stream(call: Call, body: GenerateRequest) -> web.StreamResponse:
    (generation,) = await call.start(body.to_requests(call.service.settings.max_best_of, streamed=True))
    headers = stream_headers(call.service, [generation], len(body.inputs))
    return await call.stream(replies.frames(generation, body.parameters, _prefix(body)), headers)


async def compat_generate(call: Call, body: CompatGenerateRequest) -> web.StreamResponse:
    if body.parameters.return_full_text is None:
        body.parameters.return_full_text = call.service.settings.model.pipeline_tag in (None, "text-generation")
    if body.stream:
        return await generate_stream(call, body)
    response, headers = await _answer(call, body)
    return await call.answer([response], headers)


async def invocations(call: Call, body: Invocation) -> web.StreamResponse:
    route = next(route for route in _INVOCABLE if route.body is type(body.root))
    return await route.handler(call, body.root)


async def vertex(call: Call, body: VertexRequest) -> web.StreamResponse:
    limit = call.service.settings.limits.max_concurrent_requests
    if len(body.instances) > limit:
        raise InvalidRequest(f"`instances` must have at most {limit} items. Given: {len(body.instances)}")
    groups = [await _instance_requests(call, instance) for instance in body.instances]
    requests = [request for group in groups for request in group]
    generations = await call.start(requests)
    remaining = iter(generations)
    best = [(await ranked(list(islice(remaining, len(group)))))[0] for group in groups]
    prefixes = ["" if isinstance(instance, ChatRequest) else _prefix(instance) for instance in body.instances]
    predictions = (prefix + each.transcript.text() for prefix, each in zip(prefixes, best, strict=True))
    characters = sum(len(group[0].prompt) for group in groups)
    return await call.answer(
        VertexResponse(predictions=predictions), answer_headers(call.service, generations, characters)
    )


async def _instance_requests(call: Call, instance: GenerateRequest | ChatRequest) -> list[Request]:
    if isinstance(instance, GenerateRequest):
        return instance.to_requests(call.service.settings.max_best_of)
    if (instance.n or 1) > 1 or instance.stream:
        raise InvalidRequest("an instance has one whole prediction, so `n` and `stream` are not supported here")
    return [(await prepare_chat(call.service, instance)).request]


async def _answer(call: Call, body: GenerateRequest) -> tuple[GenerateResponse, dict[str, str]]:
    candidates = await ranked(await call.start(body.to_requests(call.service.settings.max_best_of)))
    headers = answer_headers(call.service, candidates[:1], len(body.inputs))
    return replies.whole(candidates, body.parameters, _prefix(body)), headers


def _prefix(body: GenerateRequest) -> str:
    return body.inputs if body.parameters.return_full_text else ""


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
)
_INVOCABLE = (_COMPAT, *(route for route in OPENAI_ROUTES if route.path.endswith("/completions")))

ROUTES = (
    _COMPAT,
    Route("POST", "/generate", generate, "Generate", GenerateRequest, GenerateResponse, example=_EXAMPLE),
    Route(
        "POST",
        "/generate_stream",
        generate_stream,
        "Generate, one event a token",
        body=GenerateRequest,
        events=StreamResponse,
        example=_EXAMPLE,
    ),
    Route(
        "POST",
        "/invocations",
        invocations,
        "SageMaker: a body of /, /v1/chat/completions or /v1/completions",
        body=Invocation,
        response=_COMPAT.response | _INVOCABLE[1].response | _INVOCABLE[2].response,
        events=_COMPAT.events | _INVOCABLE[1].events | _INVOCABLE[2].events,
        example=_EXAMPLE,
    ),
    Route(
        "POST",
        "/vertex",
        vertex,
        "Vertex AI: several generate or chat bodies",
        body=VertexRequest,
        response=VertexResponse,
        example={"instances": [_EXAMPLE]},
    ),
)
