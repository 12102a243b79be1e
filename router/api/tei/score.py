"""The routes of a model that scores: /predict, and /rerank where it has one label."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Annotated, Any, Literal, NotRequired

from aiohttp import web
from pydantic import Discriminator, Field, RootModel, Tag
from typing_extensions import TypedDict

from lockstep.router.api.common.pooling import Batch, PoolFields, ProvenList, RerankFields, ranking
from lockstep.router.api.common.sampling import AtLeastOne
from lockstep.router.api.common.unions import by_key
from lockstep.router.api.kinds import Served
from lockstep.router.api.tei.parameters import WithParameters
from lockstep.router.api.tei.routes import pooling_route, with_roots
from lockstep.router.errors import InvalidRequest
from lockstep.router.http.bodies import Items, optional
from lockstep.router.http.routes import Exchange
from lockstep.router.requests.pool_request import Input, Pair
from lockstep.router.requests.pooler import Pooler

TextOrPair = Annotated[Items[str], Field(min_length=1, max_length=2)]


def _shape(inputs: Any) -> str:
    if not isinstance(inputs, list):
        return "a text"
    return "texts" if inputs and isinstance(inputs[0], str) else "lists"


Sequences = Annotated[
    Annotated[str, Tag("a text")] | Annotated[Batch[str], Tag("texts")] | Annotated[Batch[TextOrPair], Tag("lists")],
    Discriminator(_shape),
]


class PredictRequest(PoolFields, WithParameters):
    inputs: Sequences = Field(
        description="A text, a pair `[a, b]`, or a batch such as `[[a], [b, c]]`. With `parameters`, as Hugging "
        "Face's clients send, a list of texts is a batch, and the reply always has a list for each input."
    )
    raw_scores: bool | None = optional("The model's logits, without its softmax or sigmoid.")
    function_to_apply: Literal["sigmoid", "softmax", "none"] | None = optional("In place of the model's own.")
    top_k: AtLeastOne | None = optional("Return only this many of the likeliest labels.")

    @property
    def is_batch(self) -> bool:
        return _shape(self.inputs) == "lists" or self.parameters is not None

    def sequences(self) -> list[Input]:
        if isinstance(self.inputs, str):
            return [self.inputs]
        if not self.is_batch and len(self.inputs) > 2:
            raise InvalidRequest("`inputs` as a list of texts is one pair; write a batch as [[a], [b], [c]]")
        items: Any = self.inputs if self.is_batch else [self.inputs]
        return [each if isinstance(each, str) else Pair(*each) if each[1:] else each[0] for each in items]


class RerankRequest(RerankFields):
    texts: Batch[str] = Field(description="The texts to rank.")
    return_text: bool | None = optional("Put its text into each result.")


class RerankOrPredict(RootModel[Any], defer_build=True):
    root: Annotated[
        Annotated[RerankRequest, Tag("with query")] | Annotated[PredictRequest, Tag("with inputs")],
        by_key("query", "inputs"),
    ]


class Prediction(TypedDict):
    score: float
    label: str


class Rank(TypedDict):
    index: int
    score: float
    text: NotRequired[str]


async def predict(exchange: Exchange, body: PredictRequest, pooler: Pooler, served: Served) -> web.StreamResponse:
    body.check_not_generating(served)
    if body.raw_scores and body.function_to_apply not in (None, "none"):
        raise InvalidRequest("give `raw_scores` or `function_to_apply`, not both")
    activation = "none" if body.raw_scores else body.function_to_apply
    pooled = await pooler.run(exchange.ticket, replace(body.to_request(body.sequences()), activation=activation))
    labels = exchange.info.task.labels

    def predictions(scores: Any) -> Iterable[Prediction]:
        return ({"score": scores[index], "label": labels[index]} for index in ranking(scores, body.top_k))

    lists = map(predictions, pooled.vectors)
    return await body.answer(exchange, pooled, lists if body.is_batch else next(lists))


async def rerank(exchange: Exchange, body: RerankRequest, pooler: Pooler) -> web.StreamResponse:
    pooled = await pooler.run(exchange.ticket, body.to_pairs(body.texts))
    scores = pooled.vectors[:, 0]

    def rank(index: int) -> Rank:
        found = Rank(index=index, score=scores[index])
        if body.return_text:
            found["text"] = body.texts[index]
        return found

    return await body.answer(exchange, pooled, map(rank, ranking(scores, body.top_n)))


_PREDICT = pooling_route(
    "/predict",
    predict,
    "Score each label for a text or a pair of texts, best first",
    body=PredictRequest,
    response=list[Prediction] | list[list[Prediction]] | ProvenList,
    example={"inputs": [["What is deep learning?", "A kind of machine learning."]]},
)
CLASSIFIER_ROUTES = with_roots(_PREDICT)

_RERANK = pooling_route(
    "/rerank",
    rerank,
    "Rank texts by a query, best first",
    body=RerankRequest,
    response=list[Rank] | ProvenList,
    example={"query": "What is deep learning?", "texts": ["A cheese.", "A kind of machine learning."]},
)
RERANKER_ROUTES = with_roots(_RERANK, _PREDICT, either=RerankOrPredict)
