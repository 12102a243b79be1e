"""The routes that show a text's tokens without generating."""

from collections.abc import Iterable

from aiohttp import web
from typing_extensions import TypedDict

from lockstep.router.api.openai.bodies import ChatRequest
from lockstep.router.api.tgi.bodies import GenerateRequest
from lockstep.router.chat.conversation import render
from lockstep.router.http.routes import Exchange, Route
from lockstep.router.text.tokenizer import Piece


class ChatTokenizeResponse(TypedDict):
    tokenize_response: Iterable[Piece]
    templated_text: str


async def tokenize(exchange: Exchange, body: GenerateRequest) -> web.StreamResponse:
    return await exchange.answer(await exchange.service.tokenize(exchange.ticket, body.inputs, add_special_tokens=True))


async def chat_tokenize(exchange: Exchange, body: ChatRequest) -> web.StreamResponse:
    service, ticket = exchange.service, exchange.ticket
    text = str((await render(service, ticket, body.to_conversation(), body.to_request(service.settings))).prompt)
    pieces = await service.tokenize(ticket, text, add_special_tokens=False)
    return await exchange.answer(ChatTokenizeResponse(tokenize_response=pieces, templated_text=text))


ROUTES = (
    Route(
        "POST",
        "/tokenize",
        tokenize,
        "Tokenize a prompt; offsets count UTF-8 bytes",
        body=GenerateRequest,
        response=list[Piece],
        example={"inputs": "What is deep learning?"},
    ),
    Route(
        "POST",
        "/chat_tokenize",
        chat_tokenize,
        "Render a conversation through the chat template, and tokenize it",
        body=ChatRequest,
        response=ChatTokenizeResponse,
        example={"messages": [{"role": "user", "content": "What is deep learning?"}]},
    ),
)
