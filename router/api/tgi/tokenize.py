"""The routes that show a text's tokens without generating."""

from collections.abc import Iterable

from aiohttp import web
from typing_extensions import TypedDict

from lockstep.router.api.openai.bodies import ChatRequest
from lockstep.router.api.openai.prompt import prepare_chat
from lockstep.router.api.tgi.bodies import GenerateRequest
from lockstep.router.http.routes import Call, Route
from lockstep.router.text.tokenizer import Piece


class ChatTokenizeResponse(TypedDict):
    tokenize_response: Iterable[Piece]
    templated_text: str


async def tokenize(call: Call, body: GenerateRequest) -> web.StreamResponse:
    pieces = await call.service.tokenize(body.inputs, add_special_tokens=True)
    call.hold(pieces.held_bytes)
    return await call.answer(pieces)


async def chat_tokenize(call: Call, body: ChatRequest) -> web.StreamResponse:
    text = (await prepare_chat(call.service, body)).text
    pieces = await call.service.tokenize(text, add_special_tokens=False)
    call.hold(pieces.held_bytes + len(text))
    return await call.answer(ChatTokenizeResponse(tokenize_response=pieces, templated_text=text))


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
