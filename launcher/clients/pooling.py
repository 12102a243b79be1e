"""Sends texts to a server that embeds, reranks or classifies, and reads the numbers that it gives for each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

from lockstep.launcher.clients.http import HttpClient
from lockstep.launcher.clients.terminal import ServerError

_QUERY = "Where does the river meet the sea?"
_API_OF_KIND = {"embedding": "embeddings", "reranker": "rerank", "classifier": "predict"}

Numbers = tuple[float, ...]


@dataclass(frozen=True)
class PoolingApi:
    """Its bodies ask for truncation, since a word may be several tokens and the model may take few."""

    path: str
    body: Callable[[Sequence[str], str], dict[str, Any]]  # of the texts and the model's name
    read: Callable[[list[Any]], list[Numbers]]  # of the reply's list

    async def numbers(self, client: HttpClient, model: str, texts: Sequence[str], replica: int | None) -> list[Numbers]:
        reply = await client.call(self.path, self.body(texts, model), replica)
        try:
            return [each for _, each in zip(texts, self.read(reply["data"]), strict=True)]
        except (LookupError, TypeError, ValueError):
            raise ServerError(f"{client.url}{self.path} answered in an unknown shape; try another --api") from None


def pooling_kind(info: dict[str, Any]) -> str | None:
    """From Lockstep's `/info` or TEI's. None for a model that generates, and for a server that does not say."""
    kinds = info.get("model_type")
    return next((kind for kind in _API_OF_KIND if isinstance(kinds, dict) and kind in kinds), None)


def pooling_api(info: dict[str, Any]) -> str | None:
    return _API_OF_KIND.get(pooling_kind(info) or "")


def _in_order(items: list[Any], key: str = "index") -> list[Any]:
    return sorted(items, key=itemgetter(key))


POOLING_APIS = {
    "embeddings": PoolingApi(
        "/v1/embeddings",
        lambda texts, model: {"model": model, "input": texts, "truncate_prompt_tokens": -1},
        lambda items: [tuple(map(float, item["embedding"])) for item in _in_order(items)],
    ),
    "rerank": PoolingApi(
        "/rerank",
        lambda texts, _: {"query": _QUERY, "texts": texts, "truncate": True, "raw_scores": True},
        lambda items: [(float(item["score"]),) for item in _in_order(items)],
    ),
    "predict": PoolingApi(
        "/predict",
        lambda texts, _: {"inputs": [[text] for text in texts], "truncate": True, "raw_scores": True},
        lambda items: [tuple(float(each["score"]) for each in _in_order(item, "label")) for item in items],
    ),
}
