"""Every HTTP route."""

from lockstep.router.api import wrappers
from lockstep.router.api.anthropic import messages
from lockstep.router.api.errors import TGI_ERRORS
from lockstep.router.api.openai import chat, completions, models
from lockstep.router.api.openapi import docs_routes
from lockstep.router.api.responses import route as responses
from lockstep.router.api.tgi import generate, status, tokenize
from lockstep.router.api.training import generate as tokens
from lockstep.router.api.training import updates
from lockstep.router.http.dispatch import Dispatcher
from lockstep.router.observability.metrics import Metrics
from lockstep.router.requests.service import Service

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


def main_port(service: Service, metrics: Metrics) -> Dispatcher:
    routes = [*ROUTES, *(updates.ROUTES if service.settings.adapters.update_dir else ()), status.metrics_route(metrics)]
    return Dispatcher([*routes, *docs_routes(routes, bool(service.settings.api_keys))], TGI_ERRORS, service, metrics)


def metrics_port(service: Service, metrics: Metrics) -> Dispatcher:
    return Dispatcher([status.metrics_route(metrics, path) for path in ("/", "/metrics")], TGI_ERRORS, service, metrics)
