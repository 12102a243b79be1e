"""What TEI's routes have in common, and the two paths that take the body of any of them."""

from dataclasses import replace
from functools import partial, reduce
from operator import or_
from typing import Any

from aiohttp import web
from pydantic import BaseModel, RootModel

from lockstep.router.api.errors import POOLING_ERRORS
from lockstep.router.api.kinds import Served
from lockstep.router.http.routes import Exchange, Route
from lockstep.router.requests.pooler import Pooler

pooling_route = partial(Route, "POST", error_shape=POOLING_ERRORS, generates=True)


def with_roots(*routes: Route, either: type[BaseModel] | None = None) -> tuple[Route, ...]:
    """These routes, and those that InferenceClient and SageMaker call. `either` tells their bodies apart."""

    async def choose(exchange: Exchange, body: RootModel[Any], pooler: Pooler, served: Served) -> web.StreamResponse:
        route = next(route for route in routes if route.body is type(body.root))
        return await route.handed(pooler, served)(exchange, body.root)

    root = routes[0]
    if either:
        summary = f"A body of {' or '.join(each.path for each in routes)}: what InferenceClient and SageMaker call"
        response = reduce(or_, (each.response for each in routes))
        root = replace(root, handler=choose, summary=summary, body=either, response=response)
    return (*routes, replace(root, path="/"), replace(root, path="/invocations"))
