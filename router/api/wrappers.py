"""The routes that take the bodies of several APIs: SageMaker's and Vertex AI's."""

from collections.abc import Iterable
from itertools import groupby
from typing import Annotated, Any

from aiohttp import web
from pydantic import Field, RootModel, Tag
from typing_extensions import TypedDict

from lockstep.router.api.common.unions import by_key
from lockstep.router.api.headers import answer_headers
from lockstep.router.api.openai import chat, completions
from lockstep.router.api.openai.bodies.chat import ChatRequest
from lockstep.router.api.openai.bodies.completion import CompletionRequest
from lockstep.router.api.tgi.bodies import CompatGenerateRequest, GenerateRequest
from lockstep.router.api.tgi.generate import COMPAT, EXAMPLE
from lockstep.router.chat.reply import Chats
from lockstep.router.errors import InvalidRequest
from lockstep.router.http.bodies import Body, Items
from lockstep.router.http.routes import Exchange, Route
from lockstep.router.requests.admission import Admission
from lockstep.router.requests.generation import ranked
from lockstep.router.requests.request import Request
from lockstep.router.requests.starter import Starter


class Invocation(RootModel[Any], defer_build=True):
    root: Annotated[
        Annotated[CompatGenerateRequest, Tag("with inputs")]
        | Annotated[ChatRequest, Tag("with messages")]
        | Annotated[CompletionRequest, Tag("with prompt")],
        by_key("inputs", "messages", "prompt"),
    ]


VertexInstance = Annotated[
    Annotated[GenerateRequest, Tag("with inputs")] | Annotated[ChatRequest, Tag("with messages")],
    by_key("inputs", "messages"),
]


class VertexRequest(Body):
    instances: Annotated[Items[VertexInstance], Field(min_length=1, description="Each gets one prediction.")]


class VertexResponse(TypedDict):
    predictions: Iterable[str]


async def invocations(exchange: Exchange, body: Invocation, starter: Starter, chats: Chats) -> web.StreamResponse:
    route = next(route for route in _INVOCABLE if route.body is type(body.root))
    exchange.error_shape = route.error_shape or exchange.error_shape
    return await route.handed(starter, chats)(exchange, body.root)


async def vertex(
    exchange: Exchange, body: VertexRequest, admission: Admission, chats: Chats, starter: Starter
) -> web.StreamResponse:
    ticket, limit = exchange.ticket, exchange.settings.limits.max_concurrent_requests
    if len(body.instances) > limit:
        raise InvalidRequest(f"`instances` must have at most {limit} items. Given: {len(body.instances)}")
    requests = [_instance_request(index, instance, exchange) for index, instance in enumerate(body.instances)]
    admission.admit(ticket, requests)
    for index, instance in enumerate(body.instances):
        if isinstance(instance, ChatRequest):
            requests[index] = await chats.render(ticket, instance.to_conversation(), requests[index])
    await starter.start_admitted(ticket, requests)
    generations = await ticket.finished()
    best = [ranked(list(group))[0] for _, group in groupby(generations, key=lambda each: id(each.request))]
    prefixes = (each.prefix if isinstance(each, GenerateRequest) else "" for each in body.instances)
    predictions = (prefix + each.text() for prefix, each in zip(prefixes, best, strict=True))
    return await exchange.answer(VertexResponse(predictions=predictions), answer_headers(exchange, generations))


def _instance_request(index: int, instance: GenerateRequest | ChatRequest, exchange: Exchange) -> Request:
    if isinstance(instance, GenerateRequest):
        return instance.to_request(exchange, field=f"instances[{index}].inputs")
    if (instance.n or 1) > 1 or instance.stream:
        raise InvalidRequest("an instance has one whole prediction, so `n` and `stream` are not supported here")
    return instance.to_request(exchange.settings, exchange.info)


_INVOCABLE = (COMPAT, chat.ROUTE, completions.ROUTE)

ROUTES = (
    Route(
        "POST",
        "/invocations",
        invocations,
        "SageMaker: a body of /, /v1/chat/completions or /v1/completions",
        body=Invocation,
        response=COMPAT.response | chat.ROUTE.response | completions.ROUTE.response,
        events=COMPAT.events | chat.ROUTE.events | completions.ROUTE.events,
        example=EXAMPLE,
        generates=True,
    ),
    Route(
        "POST",
        "/vertex",
        vertex,
        "Vertex AI: several generate or chat bodies",
        body=VertexRequest,
        response=VertexResponse,
        example={"instances": [EXAMPLE]},
        generates=True,
    ),
)
