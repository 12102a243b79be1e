"""An embedding model's routes: /embed and /similarity."""

import re
from dataclasses import replace
from typing import Annotated, Any, Literal, cast

from aiohttp import web
from pydantic import Discriminator, Field, RootModel, Tag

from lockstep.router.api.common.pooling import Batch, EmbedFields, ProvenList, Texts, is_one
from lockstep.router.api.kinds import Served, dimensions
from lockstep.router.api.tei.parameters import WithParameters
from lockstep.router.api.tei.routes import pooling_route, with_roots
from lockstep.router.errors import InvalidField
from lockstep.router.http.bodies import Body, optional
from lockstep.router.http.routes import Exchange
from lockstep.router.requests.pool_request import Input, PoolRequest
from lockstep.router.requests.pooler import Pooler


class EmbedRequest(EmbedFields, WithParameters):
    inputs: Texts
    encoding_format: Literal["float"] | None = optional("For base64, use /v1/embeddings.")


class Sentences(Body):
    source_sentence: str = Field(description="The text to compare with.")
    sentences: Annotated[Batch[str], Field(min_length=1, description="Each gets its cosine with that text.")]


class SimilarityRequest(EmbedFields, WithParameters):
    inputs: Sentences = Field(description="The texts.")


def _choose(body: Any) -> str:
    return "sentences" if isinstance(body, dict) and isinstance(body.get("inputs"), dict) else "texts"


class EmbedOrSimilarity(RootModel[Any], defer_build=True):
    root: Annotated[
        Annotated[EmbedRequest, Tag("texts")] | Annotated[SimilarityRequest, Tag("sentences")], Discriminator(_choose)
    ]


async def embed(exchange: Exchange, body: EmbedRequest, pooler: Pooler, served: Served) -> web.StreamResponse:
    body.check_not_generating(served)
    inputs = cast(list[Input], [body.inputs] if is_one(body.inputs) else body.inputs)
    pooled = await pooler.run(exchange.ticket, _request(exchange, body, inputs))
    return await body.answer(exchange, pooled, iter(pooled.vectors))


async def similarity(exchange: Exchange, body: SimilarityRequest, pooler: Pooler) -> web.StreamResponse:
    request = _request(exchange, body, [body.inputs.source_sentence, *body.inputs.sentences])
    try:
        pooled = await pooler.run(exchange.ticket, request)
    except InvalidField as error:
        error.args = (re.sub(r"`inputs`\[(\d+)\]", _sentence_name, error.args[0]),)
        raise
    source = pooled.vectors[0].astype("float64")
    # A running sum has one order on every CPU, which a dot product does not.
    cosines = ((source * vector).cumsum()[-1].astype("float32") for vector in pooled.vectors[1:])
    return await body.answer(exchange, pooled, cosines)


def _request(exchange: Exchange, body: EmbedFields, inputs: list[Input]) -> PoolRequest:
    """TEI's vectors have unit length by default, so a model's own `dimensions` are cut before the scaling."""
    width = body.dimensions or dimensions(exchange.info.task, exchange.info.vector_width)
    return replace(body.to_request(inputs), dimensions=width, normalize=body.normalize is not False)


def _sentence_name(place: re.Match[str]) -> str:
    return f"`sentences`[{int(place[1]) - 1}]" if int(place[1]) else "`source_sentence`"


ROUTES = with_roots(
    pooling_route(
        "/embed",
        embed,
        "Embed texts",
        body=EmbedRequest,
        response=list[list[float]] | ProvenList,
        example={"inputs": ["What is deep learning?"]},
    ),
    pooling_route(
        "/similarity",
        similarity,
        "The cosine of one text's embedding with each of several",
        body=SimilarityRequest,
        response=list[float] | ProvenList,
        example={"inputs": {"source_sentence": "A cat", "sentences": ["A kitten", "A car"]}},
    ),
    either=EmbedOrSimilarity,
)
