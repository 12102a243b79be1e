"""Every HTTP route."""

from dataclasses import replace

from lockstep.router.api import tokenize, wrappers
from lockstep.router.api.anthropic import messages
from lockstep.router.api.errors import TGI_ERRORS
from lockstep.router.api.openai import chat, completions, models
from lockstep.router.api.openapi import docs_routes
from lockstep.router.api.responses import route as responses
from lockstep.router.api.tgi import generate, status
from lockstep.router.api.training import generate as tokens
from lockstep.router.api.training import updates
from lockstep.router.chat.reply import Chats
from lockstep.router.http.dispatch import Dispatcher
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
)


def build_validators() -> None:
    """They are built on first use, which would otherwise fall to each route's first request."""
    for route in ROUTES:
        if route.body is not None:
            route.body.model_rebuild()


def main_port(parts: Parts, chats: Chats, metrics: Metrics) -> Dispatcher:
    routes = [*ROUTES, *(updates.ROUTES if parts.settings.adapters.update_dir else ()), status.metrics_route(metrics)]
    offered = (parts.admission, parts.catalog, parts.prompts, parts.starter, chats)
    wired = [replace(route, handler=route.handed(*offered)) for route in routes]
    return Dispatcher([*wired, *docs_routes(routes, bool(parts.settings.api_keys))], TGI_ERRORS, parts, metrics)


def metrics_port(parts: Parts, metrics: Metrics) -> Dispatcher:
    return Dispatcher([status.metrics_route(metrics, path) for path in ("/", "/metrics")], TGI_ERRORS, parts, metrics)
