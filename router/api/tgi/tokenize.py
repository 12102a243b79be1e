"""The routes that go between a text and its tokens without generating."""

from aiohttp import web
from typing_extensions import TypedDict

from lockstep.router.api.tgi.bodies import DetokenizeRequest, GenerateRequest
from lockstep.router.http.routes import Exchange, Route
from lockstep.router.requests.prompts import Prompts
from lockstep.router.text.tokenizer import Piece


class DetokenizeResponse(TypedDict):
    prompt: str


async def tokenize(exchange: Exchange, body: GenerateRequest, prompts: Prompts) -> web.StreamResponse:
    return await exchange.answer(await prompts.tokenize(exchange.ticket, body.inputs, add_special_tokens=True))


async def detokenize(exchange: Exchange, body: DetokenizeRequest, prompts: Prompts) -> web.StreamResponse:
    return await exchange.answer(DetokenizeResponse(prompt=await prompts.detokenize(exchange.ticket, body.tokens)))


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
        "/detokenize",
        detokenize,
        "Turn token ids into text, special tokens included",
        body=DetokenizeRequest,
        response=DetokenizeResponse,
        example={"tokens": [72, 105]},
    ),
)
