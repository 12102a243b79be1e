"""Every HTTP route, by the kind of model that has it."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import NoReturn

from lockstep.proto.source.task import Task
from lockstep.router.api import cohere, loads, tokenize, wrappers
from lockstep.router.api.anthropic import messages
from lockstep.router.api.errors import TGI_ERRORS
from lockstep.router.api.kinds import Kind, Served, kind_of
from lockstep.router.api.openai import chat, completions, embeddings, models
from lockstep.router.api.openapi import docs_routes
from lockstep.router.api.responses import route as responses
from lockstep.router.api.sealed import Unsealer
from lockstep.router.api.tei import embed, score
from lockstep.router.api.tgi import generate, status
from lockstep.router.api.training import generate as tokens
from lockstep.router.api.training import updates
from lockstep.router.chat.reply import Chats
from lockstep.router.http.dispatch import Dispatcher
from lockstep.router.http.routes import Exchange, Route
from lockstep.router.observability.metrics import Metrics
from lockstep.router.requests.parts import Parts

ROUTES = (
    *generate.ROUTES,
    *wrappers.ROUTES,
    chat.ROUTE,
    completions.ROUTE,
    responses.ROUTE,
    tokens.ROUTE,
    *models.ROUTES,
    *messages.ROUTES,
    *tokenize.ROUTES,
    *status.ROUTES,
    *loads.ROUTES,
)
_BESIDE_POOLING = (*tokenize.POOLING_ROUTES, *models.ROUTES, *status.ROUTES, *loads.ROUTES)
ROUTES_BY_KIND: dict[Kind, tuple[Route, ...]] = {
    "generation": ROUTES,
    "embedding": (*embeddings.ROUTES, *embed.ROUTES, *_BESIDE_POOLING),
    "reranker": (*cohere.ROUTES, *score.RERANKER_ROUTES, *_BESIDE_POOLING),
    "classifier": (*score.CLASSIFIER_ROUTES, *_BESIDE_POOLING),
}


def build_validators(task: Task) -> None:
    """They are built on first use, which would otherwise fall to each route's first request."""
    for route in ROUTES_BY_KIND[kind_of(task)]:
        if route.body is not None:
            route.body.model_rebuild()


def main_port(parts: Parts, chats: Chats, metrics: Metrics) -> Dispatcher:
    kind, changes = kind_of(parts.info.task), updates.ROUTES if parts.settings.adapters.update_dir else ()
    routes = [*ROUTES_BY_KIND[kind], *changes, status.metrics_route(metrics)]
    served = Served(kind, [route.path for route in ROUTES_BY_KIND[kind] if route.method == "POST"])
    offered = (parts.admission, parts.catalog, parts.prompts, parts.starter, parts.pooler, chats, served, metrics)
    wired = [replace(route, handler=route.handed(*offered)) for route in routes]
    docs = docs_routes(routes, bool(parts.settings.api_keys))
    carrier = Unsealer(wired, served, parts, chats).route()  # it comes last, so it replaces the route of its path
    return Dispatcher([*wired, *_refusals(served), *docs, carrier], TGI_ERRORS, parts, metrics)


def metrics_port(parts: Parts, metrics: Metrics) -> Dispatcher:
    routes = [status.metrics_route(metrics, path) for path in ("/", "/metrics")]
    return Dispatcher(
        [*routes, replace(loads.GAUGES, handler=loads.GAUGES.handed(metrics))], TGI_ERRORS, parts, metrics
    )


def _refusals(served: Served) -> Iterator[Route]:
    """The other kinds' routes. Each answers in its own API's shape, whatever the body."""

    async def refuse(exchange: Exchange) -> NoReturn:
        raise served.refusal(exchange.request.path)

    for route in chain.from_iterable(ROUTES_BY_KIND.values()):
        if route.method == "POST" and route.path not in served.routes:
            yield replace(route, handler=refuse, body=None, generates=False)
