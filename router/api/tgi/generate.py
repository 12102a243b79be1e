"""TGI's routes that generate."""

from collections.abc import AsyncGenerator, Iterable

from aiohttp import web

from lockstep.router.api.headers import answer_headers, stream_headers
from lockstep.router.api.tgi import replies
from lockstep.router.api.tgi.bodies import CompatGenerateRequest, GenerateRequest
from lockstep.router.api.tgi.replies import GenerateResponse, StreamResponse
from lockstep.router.http.routes import Exchange, Route
from lockstep.router.requests.generation import ranked
from lockstep.router.requests.starter import Starter


async def generate(exchange: Exchange, body: GenerateRequest, starter: Starter) -> web.StreamResponse:
    return await exchange.answer(*await _answer(exchange, body, starter))


async def generate_stream(exchange: Exchange, body: GenerateRequest, starter: Starter) -> web.StreamResponse:
    ticket = exchange.ticket
    (generation,) = await starter.start(ticket, [body.to_request(exchange, streamed=True)])

    async def rounds() -> AsyncGenerator[Iterable[bytes], None]:
        async for [(_, tokens)] in ticket.stream():
            yield replies.frames(generation, tokens, body.parameters, body.prefix)

    return await exchange.stream(rounds(), stream_headers(exchange, [generation]))


async def compat_generate(exchange: Exchange, body: CompatGenerateRequest, starter: Starter) -> web.StreamResponse:
    if body.parameters.return_full_text is None:
        body.parameters.return_full_text = exchange.settings.model.pipeline_tag in (None, "text-generation")
    if body.stream:
        return await generate_stream(exchange, body, starter)
    response, headers = await _answer(exchange, body, starter)
    return await exchange.answer([response], headers)


async def _answer(
    exchange: Exchange, body: GenerateRequest, starter: Starter
) -> tuple[GenerateResponse, dict[str, str]]:
    await starter.start(exchange.ticket, [body.to_request(exchange)])
    candidates = ranked(await exchange.ticket.finished())
    return replies.whole(candidates, body.parameters, body.prefix), answer_headers(exchange, candidates[:1])


EXAMPLE = {"inputs": "The capital of France is", "parameters": {"max_new_tokens": 20, "details": True}}
COMPAT = Route(
    "POST",
    "/",
    compat_generate,
    "Generate, streamed or not: what TGI's clients call",
    body=CompatGenerateRequest,
    response=list[GenerateResponse],
    events=StreamResponse,
    example=EXAMPLE,
    generates=True,
)

ROUTES = (
    COMPAT,
    Route(
        "POST", "/generate", generate, "Generate", GenerateRequest, GenerateResponse, example=EXAMPLE, generates=True
    ),
    Route(
        "POST",
        "/generate_stream",
        generate_stream,
        "Generate, one event a token",
        body=GenerateRequest,
        events=StreamResponse,
        example=EXAMPLE,
        generates=True,
    ),
)
