"""POST /v1/embeddings."""

from base64 import b64encode
from collections.abc import Iterable, Sequence
from typing import Any, Literal, cast

from aiohttp import web
from typing_extensions import TypedDict

from lockstep.router.api.common.pooling import EmbedFields, Texts, is_one
from lockstep.router.api.errors import EMBEDDINGS_ERRORS, is_from_openai_sdk
from lockstep.router.errors import InvalidRequest
from lockstep.router.http.bodies import optional
from lockstep.router.http.routes import Exchange, Route
from lockstep.router.requests.pooler import Pooler

_TIKTOKEN_IDS = 100_277  # in cl100k_base, which LangChain uses for embeddings
_FOREIGN_IDS = (
    "`input`[{index}] is token ids that may be of another vocabulary: {sign}. LangChain's OpenAIEmbeddings sends "
    "tiktoken's ids, which would give wrong vectors; pass it `check_embedding_ctx_length=False` so that it sends text. "
    "For this model's own ids, set `add_special_tokens`: true adds them, and false takes the ids as they are"
)


class EmbeddingRequest(EmbedFields):
    input: Texts
    encoding_format: Literal["float", "base64"] | None = optional("base64 is of little-endian float32.")
    add_special_tokens: bool | None = optional(
        "For token ids: true adds the tokenizer's special tokens, and false takes the ids as they are. If unset, the "
        "ids in a list of inputs must have them already."
    )


class Embedding(TypedDict):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class EmbeddingUsage(TypedDict):
    prompt_tokens: int
    total_tokens: int


class EmbeddingResponse(TypedDict):
    object: Literal["list"]
    model: str
    system_fingerprint: str
    usage: EmbeddingUsage
    data: Iterable[Embedding]


async def embeddings(exchange: Exchange, body: EmbeddingRequest, pooler: Pooler) -> web.StreamResponse:
    pooled = await pooler.run(exchange.ticket, body.to_request(_inputs(exchange, body)))
    vectors: Iterable[Any] = pooled.vectors
    if body.encoding_format == "base64":
        vectors = (b64encode(vector).decode() for vector in vectors)
    tokens = sum(pooled.token_counts)
    response = EmbeddingResponse(
        object="list",
        model=body.served_name(exchange, pooled),
        system_fingerprint=pooled.weights.fingerprint,
        usage={"prompt_tokens": tokens, "total_tokens": tokens},
        data=({"object": "embedding", "index": index, "embedding": vector} for index, vector in enumerate(vectors)),
    )
    return await body.answer(exchange, pooled, response)


def _inputs(exchange: Exchange, body: EmbeddingRequest) -> Sequence[str | list[int]]:
    inputs = cast(list[str | list[int]], [body.input] if is_one(body.input) else body.input)
    if body.add_special_tokens:
        opening, closing = exchange.tokenizer.opening, exchange.tokenizer.closing
        return [each if isinstance(each, str) else opening + each + closing for each in inputs]
    if body.add_special_tokens is None:
        if not is_one(body.input):
            _check_vocabulary(exchange, inputs)
    elif any(isinstance(each, str) for each in inputs):
        raise InvalidRequest("`add_special_tokens` can be false only for token ids; POST /tokenize gives those")
    return inputs


def _check_vocabulary(exchange: Exchange, inputs: Sequence[str | list[int]]) -> None:
    """Ids do not say whose they are. But LangChain's always come in a list, and never have special tokens."""
    opening, closing = exchange.tokenizer.opening, exchange.tokenizer.closing
    # One special token with a low id proves nothing: tiktoken's 2 is the `#` of a heading.
    is_telling = bool(opening and closing) or max(opening + closing, default=0) >= _TIKTOKEN_IDS
    for index, ids in enumerate(inputs):
        if isinstance(ids, str):
            continue
        if ids[: len(opening)] != opening or ids[len(ids) - len(closing) :] != closing:
            raise InvalidRequest(_FOREIGN_IDS.format(index=index, sign="they lack this model's special tokens"))
        if not is_telling and is_from_openai_sdk(exchange.request.headers):
            raise InvalidRequest(_FOREIGN_IDS.format(index=index, sign="this model's special tokens cannot tell"))


ROUTES = tuple(
    Route(
        "POST",
        path,
        embeddings,
        "Embed texts, as OpenAI's API does",
        body=EmbeddingRequest,
        response=EmbeddingResponse,
        example={"input": ["What is deep learning?"]},
        error_shape=EMBEDDINGS_ERRORS,
        generates=True,
    )
    for path in ("/v1/embeddings", "/embeddings")
)
