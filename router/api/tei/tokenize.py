"""The tokens that a model which embeds or scores is given for a text, in TEI's shape."""

from collections.abc import Iterable

from aiohttp import web
from pydantic import Field
from typing_extensions import TypedDict

from lockstep.router.api.common.pooling import Batch
from lockstep.router.http.bodies import Body, optional
from lockstep.router.http.routes import Exchange
from lockstep.router.requests.pooler import Pooler
from lockstep.router.requests.prompts import Prompts
from lockstep.router.text.tokenizer import Piece


class TokenizeTexts(Body):
    inputs: str | Batch[str] = Field(description="A text, or several.")
    add_special_tokens: bool = Field(default=True, description="Add those that the model is given around a text.")
    prompt_name: str | None = optional("One of the model's prompts, to go before each text. If unset, its default.")


class SimpleToken(TypedDict):
    id: int
    text: str
    special: bool
    start: int | None  # in UTF-8 bytes, with the prompt. Null for a token that the tokenizer added
    stop: int | None


async def tokenize_texts(
    exchange: Exchange, body: TokenizeTexts, pooler: Pooler, prompts: Prompts
) -> web.StreamResponse:
    def token(piece: Piece) -> SimpleToken:
        special = piece.id in exchange.tokenizer.special_ids
        if special and not piece.stop:
            text = exchange.tokenizer.spelling(piece.id) or ""
            return {"id": piece.id, "text": text, "special": True, "start": None, "stop": None}
        return {"id": piece.id, "text": piece.text, "special": special, "start": piece.start, "stop": piece.stop}

    lists: list[Iterable[SimpleToken]] = []
    for given in [body.inputs] if isinstance(body.inputs, str) else body.inputs:
        text, is_framed = await pooler.text_of(exchange.ticket, given, body.prompt_name)
        lists.append(map(token, await prompts.tokenize(exchange.ticket, text, is_framed and body.add_special_tokens)))
        if not len(lists) % 32:  # short texts are tokenized on the event loop
            await exchange.turns.wait()
    return await exchange.answer(iter(lists))
