"""GET /v1/models."""

from aiohttp import web

from lockstep.router.api.errors import OPENAI_ERRORS
from lockstep.router.api.openai.replies import Model, ModelList
from lockstep.router.errors import HttpError
from lockstep.router.http.routes import Exchange, Route
from lockstep.router.requests.catalog import Catalog


async def list_models(exchange: Exchange, catalog: Catalog) -> web.StreamResponse:
    return await exchange.answer(ModelList(object="list", data=list(_served(exchange, catalog).values())))


async def get_model(exchange: Exchange, id: str, catalog: Catalog) -> web.StreamResponse:
    if id not in (served := _served(exchange, catalog)):
        raise HttpError(404, f"There is no such model: this server has {', '.join(served)}", "not_found")
    return await exchange.answer(served[id])


def _served(exchange: Exchange, catalog: Catalog) -> dict[str, Model]:
    base, length = exchange.settings.model_name, exchange.info.max_total_tokens
    served = {}
    for name, slot in (dict.fromkeys(exchange.settings.model_names, 0) | catalog.adapters).items():
        fingerprint = catalog.weights(slot).fingerprint
        served[name] = Model(
            id=name, object="model", created=0, owned_by=base, max_model_len=length, system_fingerprint=fingerprint
        )
        if slot:
            served[name]["parent"] = base
    return served


ROUTES = (
    Route(
        "GET",
        "/v1/models",
        list_models,
        "List the served model, its aliases and its adapters",
        response=ModelList,
        auth=(),
        error_shape=OPENAI_ERRORS,
    ),
    Route(
        "GET",
        "/v1/models/{id}",
        get_model,
        "Describe the served model or an adapter",
        response=Model,
        errors={404: "The server has another model"},
        auth=(),
        error_shape=OPENAI_ERRORS,
    ),
)
