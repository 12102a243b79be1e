"""The routes that go between a text and its tokens without generating."""

from collections.abc import Iterable

from aiohttp import web
from typing_extensions import TypedDict

from lockstep.router.api.openai.bodies.chat import ChatRequest
from lockstep.router.api.tgi.bodies import DetokenizeRequest, GenerateRequest
from lockstep.router.chat.conversation import render
from lockstep.router.http.routes import Exchange, Route
from lockstep.router.text.tokenizer import Piece


class ChatTokenizeResponse(TypedDict):
    tokenize_response: Iterable[Piece]
    templated_text: str


class DetokenizeResponse(TypedDict):
    prompt: str


async def tokenize(exchange: Exchange, body: GenerateRequest) -> web.StreamResponse:
    return await exchange.answer(
        await exchange.service.prompts.tokenize(exchange.ticket, body.inputs, add_special_tokens=True)
    )


async def chat_tokenize(exchange: Exchange, body: ChatRequest) -> web.StreamResponse:
    service, ticket = exchange.service, exchange.ticket
    text = str((await render(service, ticket, body.to_conversation(), body.to_request(service))).prompt)
    pieces = await service.prompts.tokenize(ticket, text, add_special_tokens=bool(body.add_special_tokens))
    return await exchange.answer(ChatTokenizeResponse(tokenize_response=pieces, templated_text=text))


async def detokenize(exchange: Exchange, body: DetokenizeRequest) -> web.StreamResponse:
    return await exchange.answer(
        DetokenizeResponse(prompt=await exchange.service.prompts.detokenize(exchange.ticket, body.tokens))
    )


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
    Route(
        "POST",
        "/detokenize",
        detokenize,
        "Turn token ids into text, special tokens included",
        body=DetokenizeRequest,
        response=DetokenizeResponse,
        example={"tokens": [72, 105]},
    ),
)
