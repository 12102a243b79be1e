"""The routes that go between a text or a conversation and its tokens, in TGI's shapes, TEI's and vLLM's."""

from collections.abc import Iterable
from typing import Annotated, Any

from aiohttp import web
from pydantic import Field, RootModel, Tag
from typing_extensions import TypedDict

from lockstep.router.api.common.images import read_markdown
from lockstep.router.api.common.unions import by_key
from lockstep.router.api.openai.bodies.chat import ChatRequest
from lockstep.router.api.tei.tokenize import SimpleToken, TokenizeTexts, tokenize_texts
from lockstep.router.api.tgi.bodies import GenerateRequest
from lockstep.router.chat.reply import Chats
from lockstep.router.http.bodies import Body, Items, optional
from lockstep.router.http.routes import Exchange, Route
from lockstep.router.requests.catalog import Catalog
from lockstep.router.requests.pooler import Pooler
from lockstep.router.requests.prompts import Prompts
from lockstep.router.requests.request import Request
from lockstep.router.text.tokenizer import Piece, Pieces


class TokenizeOptions(Body):
    return_token_strs: bool | None = optional("Adds each token's spelling in the vocabulary.")


class Named(Body):
    model: str | None = optional("With --served-model-name, a name from /v1/models.")


class TokenizePrompt(TokenizeOptions, Named):
    prompt: str = Field(description="The text.")
    add_special_tokens: bool = Field(default=True, description="Add the tokenizer's BOS.")


class TokenizeChat(ChatRequest, TokenizeOptions):
    pass


class TokenizeRequest(RootModel[Any], defer_build=True):
    root: Annotated[
        Annotated[GenerateRequest, Tag("with inputs")]
        | Annotated[TokenizePrompt, Tag("with prompt")]
        | Annotated[TokenizeChat, Tag("with messages")],
        by_key("inputs", "prompt", "messages"),
    ]


class TokenizeInputs(RootModel[Any], defer_build=True):
    root: Annotated[
        Annotated[TokenizeTexts, Tag("with inputs")] | Annotated[TokenizePrompt, Tag("with prompt")],
        by_key("inputs", "prompt"),
    ]


class DetokenizeRequest(Named):
    tokens: Items[Annotated[int, Field(ge=0, lt=2**31)]] = Field(description="Token ids.")


class TokenIds(TypedDict):
    count: int
    max_model_len: int
    tokens: Iterable[int]
    token_strs: Iterable[str | None] | None


class ChatTokenizeResponse(TypedDict):
    tokenize_response: Iterable[Piece]
    templated_text: str


class DetokenizeResponse(TypedDict):
    prompt: str


async def tokenize(
    exchange: Exchange, body: TokenizeRequest, chats: Chats, prompts: Prompts, catalog: Catalog
) -> web.StreamResponse:
    given = body.root
    if isinstance(given, GenerateRequest):
        return await exchange.answer(await prompts.pieces(exchange.ticket, given.with_inputs(exchange, Request())))
    catalog.check_name(given.model)
    if isinstance(given, TokenizeChat):
        pieces = await _rendered(exchange, given, chats, prompts)
    else:
        ticket, request = exchange.ticket, Request(prompt=given.prompt, add_special_tokens=given.add_special_tokens)
        pieces = await prompts.pieces(ticket, read_markdown(request, "prompt", exchange.settings.images, ticket.hold))
    return await _answer_ids(exchange, pieces, given)


async def tokenize_inputs(
    exchange: Exchange, body: TokenizeInputs, pooler: Pooler, prompts: Prompts, catalog: Catalog
) -> web.StreamResponse:
    given = body.root
    if isinstance(given, TokenizeTexts):
        return await tokenize_texts(exchange, given, pooler, prompts)
    catalog.check_name(given.model)
    text, is_framed = await pooler.text_of(exchange.ticket, given.prompt, None)
    pieces = await prompts.tokenize(exchange.ticket, text, is_framed and given.add_special_tokens)
    return await _answer_ids(exchange, pieces, given)


async def _answer_ids(exchange: Exchange, pieces: Pieces, given: TokenizeOptions) -> web.StreamResponse:
    return await exchange.answer(
        TokenIds(
            count=len(pieces),
            max_model_len=exchange.info.max_total_tokens,
            tokens=iter(pieces.ids),
            token_strs=map(exchange.tokenizer.spelling, pieces.ids) if given.return_token_strs else None,
        )
    )


async def chat_tokenize(
    exchange: Exchange, body: ChatRequest, chats: Chats, prompts: Prompts, catalog: Catalog
) -> web.StreamResponse:
    catalog.check_name(body.model)
    pieces = await _rendered(exchange, body, chats, prompts)
    return await exchange.answer(ChatTokenizeResponse(tokenize_response=pieces, templated_text=pieces.text))


async def detokenize(
    exchange: Exchange, body: DetokenizeRequest, prompts: Prompts, catalog: Catalog
) -> web.StreamResponse:
    catalog.check_name(body.model)
    return await exchange.answer(DetokenizeResponse(prompt=await prompts.detokenize(exchange.ticket, body.tokens)))


async def _rendered(exchange: Exchange, body: ChatRequest, chats: Chats, prompts: Prompts) -> Pieces:
    ticket, request = exchange.ticket, body.to_request(exchange.settings, exchange.info)
    return await prompts.pieces(ticket, await chats.render(ticket, body.to_conversation(), request))


_DETOKENIZE = Route(
    "POST",
    "/detokenize",
    detokenize,
    "Turn token ids into text, special tokens included",
    body=DetokenizeRequest,
    response=DetokenizeResponse,
    example={"tokens": [72, 105]},
)
ROUTES = (
    Route(
        "POST",
        "/tokenize",
        tokenize,
        "Tokenize `inputs` as TGI does, with offsets in UTF-8 bytes; or `prompt` or `messages` as vLLM does",
        body=TokenizeRequest,
        response=list[Piece] | TokenIds,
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
    _DETOKENIZE,
)
POOLING_ROUTES = (
    Route(
        "POST",
        "/tokenize",
        tokenize_inputs,
        "The tokens that the model is given for `inputs`, in TEI's shape; or for `prompt`, in vLLM's",
        body=TokenizeInputs,
        response=list[list[SimpleToken]] | TokenIds,
        example={"inputs": "What is deep learning?"},
    ),
    _DETOKENIZE,
)
