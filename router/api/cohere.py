"""Reranking in the shape that Cohere and Jina share. The reply has the members of both."""

from collections.abc import Iterable
from typing import Annotated, ClassVar, Literal, NotRequired

from aiohttp import web
from pydantic import ConfigDict, Field
from typing_extensions import TypedDict

from lockstep.router.api.common.pooling import Batch, RerankFields, ranking
from lockstep.router.api.common.screening import Ignored, ScreenedBody
from lockstep.router.api.errors import POOLING_ERRORS
from lockstep.router.http.bodies import Items, JsonObject, optional
from lockstep.router.http.routes import Exchange, Route
from lockstep.router.requests.pooler import Pooler


class RerankDocument(ScreenedBody):
    model_config = ConfigDict(extra="allow")
    refused: ClassVar[dict[str, str]] = {"image": "this model reads only text"}

    text: str = Field(description="What is scored. Any other members come back with it.")


class CohereRerankRequest(RerankFields):
    refused: ClassVar[dict[str, str]] = {
        **RerankFields.refused,
        "top_k": "use `top_n`",
        **dict.fromkeys(("relevant_spans", "return_embeddings"), "each document gets one score"),
    }

    documents: Batch[str | RerankDocument] = Field(description="Texts, or objects with a `text`.")
    return_documents: bool | None = optional("Put its document into each result. If unset, only /v1/rerank does.")
    rank_fields: Annotated[Items[Literal["text"]], Field(max_length=1)] | None = optional("Only `text` is scored.")

    max_chunks_per_doc: Ignored = None  # a document that would need a second chunk is refused


class RerankResult(TypedDict):
    index: int
    relevance_score: float
    document: NotRequired[JsonObject]


class RerankUsage(TypedDict):
    prompt_tokens: int
    total_tokens: int


class RerankMeta(TypedDict):
    tokens: dict[Literal["input_tokens"], int]


class CohereRerankResponse(TypedDict):
    id: str
    model: str
    system_fingerprint: str
    usage: RerankUsage
    meta: RerankMeta
    results: Iterable[RerankResult]


async def rerank(exchange: Exchange, body: CohereRerankRequest, pooler: Pooler) -> web.StreamResponse:
    texts = [each if isinstance(each, str) else each.text for each in body.documents]
    pooled = await pooler.run(exchange.ticket, body.to_pairs(texts))
    scores, tokens = pooled.vectors[:, 0], sum(pooled.token_counts)

    def result(index: int) -> RerankResult:
        found, document = RerankResult(index=index, relevance_score=scores[index]), body.documents[index]
        if body.return_documents:
            found["document"] = {"text": document} if isinstance(document, str) else document.model_dump()
        return found

    response = CohereRerankResponse(
        id=exchange.ticket.id,
        model=body.served_name(exchange, pooled),
        system_fingerprint=pooled.weights.fingerprint,
        usage={"prompt_tokens": tokens, "total_tokens": tokens},
        meta={"tokens": {"input_tokens": tokens}},
        results=map(result, ranking(scores, body.top_n)),
    )
    return await body.answer(exchange, pooled, response)


async def rerank_v1(exchange: Exchange, body: CohereRerankRequest, pooler: Pooler) -> web.StreamResponse:
    """Jina's clients count on the documents, and Cohere's take no harm from them."""
    body.return_documents = body.return_documents is not False
    return await rerank(exchange, body, pooler)


ROUTES = tuple(
    Route(
        "POST",
        path,
        handler,
        "Rank documents by a query, as Cohere's and Jina's APIs do",
        body=CohereRerankRequest,
        response=CohereRerankResponse,
        example={"query": "What is deep learning?", "documents": ["A cheese.", "A kind of machine learning."]},
        error_shape=POOLING_ERRORS,
        generates=True,
    )
    for path, handler in (("/v1/rerank", rerank_v1), ("/v2/rerank", rerank))
)
