"""The routes that change adapters and weights. They exist only with --update-dir."""

from typing import Annotated, Literal

from aiohttp import web
from pydantic import Field
from typing_extensions import TypedDict

from lockstep.router.api.errors import OPENAI_ERRORS
from lockstep.router.http.bodies import Body
from lockstep.router.http.routes import Exchange, Route
from lockstep.router.requests.catalog import Catalog

Folder = Annotated[
    str,
    Field(min_length=1, max_length=4096, pattern=r"^[^\x00]*$", description="Inside --update-dir, or relative to it."),
]


class NamedAdapter(Body):
    lora_name: str = Field(min_length=1, max_length=256, description="What requests call the adapter.")


class NewAdapter(NamedAdapter):
    lora_path: Folder


class NewWeights(Body):
    weight_dir: Folder


class Done(TypedDict):
    status: Literal["ok"]
    system_fingerprint: str  # of the adapter that was loaded, or else of the model


async def load_adapter(exchange: Exchange, body: NewAdapter, catalog: Catalog) -> web.StreamResponse:
    await catalog.load_adapter(body.lora_name, body.lora_path)
    return await _done(exchange, catalog, catalog.adapters.get(body.lora_name, 0))


async def unload_adapter(exchange: Exchange, body: NamedAdapter, catalog: Catalog) -> web.StreamResponse:
    await catalog.unload_adapter(body.lora_name)
    return await _done(exchange, catalog)


async def update_weights(exchange: Exchange, body: NewWeights, catalog: Catalog) -> web.StreamResponse:
    await catalog.update_weights(body.weight_dir)
    return await _done(exchange, catalog)


async def pause(exchange: Exchange, catalog: Catalog) -> web.StreamResponse:
    await catalog.pause()
    return await _done(exchange, catalog)


async def resume(exchange: Exchange, catalog: Catalog) -> web.StreamResponse:
    catalog.resume()
    return await _done(exchange, catalog)


async def _done(exchange: Exchange, catalog: Catalog, slot: int = 0) -> web.StreamResponse:
    return await exchange.answer(Done(status="ok", system_fingerprint=catalog.weights(slot).fingerprint))


ROUTES = tuple(
    Route("POST", path, handler, summary, body=body, response=Done, error_shape=OPENAI_ERRORS)
    for path, handler, summary, body in (
        ("/v1/load_lora_adapter", load_adapter, "Load an adapter, or replace the one of that name", NewAdapter),
        ("/load_lora_adapter", load_adapter, "Load an adapter, at prime-rl's and SGLang's path", NewAdapter),
        ("/unload_lora_adapter", unload_adapter, "Unload an adapter, at SGLang's path", NamedAdapter),
        ("/v1/unload_lora_adapter", unload_adapter, "Unload an adapter, once its requests have finished", NamedAdapter),
        (
            "/update_weights",
            update_weights,
            "Replace the model's weights, once running requests have finished",
            NewWeights,
        ),
        ("/pause", pause, "Hold new requests back, and wait for the running ones", None),
        ("/resume", resume, "Let the requests that were held back start", None),
    )
)
