"""GET /v1/models."""

from aiohttp import web

from lockstep.router.api.errors import OPENAI_ERRORS
from lockstep.router.api.openai.replies import Model, ModelList
from lockstep.router.errors import HttpError
from lockstep.router.http.routes import Exchange, Route
from lockstep.router.requests.service import Service


async def list_models(exchange: Exchange) -> web.StreamResponse:
    return await exchange.answer(ModelList(object="list", data=[_served(exchange.service)]))


async def get_model(exchange: Exchange, id: str) -> web.StreamResponse:
    model = _served(exchange.service)
    if id != model["id"]:
        raise HttpError(404, f"There is no such model: this server has {model['id']}", "not_found")
    return await exchange.answer(model)


def _served(service: Service) -> Model:
    name = service.settings.model.model_id
    return Model(id=name, object="model", created=0, owned_by=name, max_model_len=service.info.max_total_tokens)


ROUTES = (
    Route(
        "GET",
        "/v1/models",
        list_models,
        "List the served model",
        response=ModelList,
        auth=(),
        error_shape=OPENAI_ERRORS,
    ),
    Route(
        "GET",
        "/v1/models/{id}",
        get_model,
        "Describe the served model",
        response=Model,
        errors={404: "The server has another model"},
        auth=(),
        error_shape=OPENAI_ERRORS,
    ),
)
