"""The launch's load, in the shapes that routers poll. Like /metrics, which has the same numbers, it needs no key."""

from aiohttp import web
from typing_extensions import TypedDict

from lockstep.proto.sampling import BLOCK_TOKENS
from lockstep.router.http.routes import Exchange, Route
from lockstep.router.observability.metrics import CONTENT_TYPE, Metrics


class SequenceCount(TypedDict):
    load: int


class LoadSnapshot(TypedDict):
    dp_rank: int
    num_running_reqs: int
    num_waiting_reqs: int
    num_total_reqs: int
    max_running_requests: int
    num_used_tokens: int
    max_total_num_tokens: int
    token_usage: float


class Loads(TypedDict):
    dp_rank_count: int
    loads: list[LoadSnapshot]


async def get_load(exchange: Exchange, metrics: Metrics) -> web.StreamResponse:
    load = metrics.load()
    return await exchange.answer(SequenceCount(load=load.running + load.waiting))


async def loads(exchange: Exchange, metrics: Metrics) -> web.StreamResponse:
    """A launch chooses among its own replicas, so to a router it is one rank."""
    load = metrics.load()
    snapshot = LoadSnapshot(
        dp_rank=0,
        num_running_reqs=load.running,
        num_waiting_reqs=load.waiting,
        num_total_reqs=load.running + load.waiting,
        max_running_requests=load.total("alive") * exchange.info.max_batch_size,
        num_used_tokens=load.total("used_blocks") * BLOCK_TOKENS,
        max_total_num_tokens=load.total("total_blocks") * BLOCK_TOKENS,
        token_usage=load.kv_usage,
    )
    return await exchange.answer(Loads(dp_rank_count=1, loads=[snapshot]))


async def gauges(exchange: Exchange, metrics: Metrics) -> web.Response:
    return exchange.respond(metrics.render_load(), CONTENT_TYPE)


GAUGES = Route(
    "GET",
    "/metrics/load",
    gauges,
    "Only the gauges that an inference gateway reads",
    content_type="text/plain",
    auth=(),
)
ROUTES = (
    Route(
        "GET", "/get_load", get_load, "Sequences running or waiting, for vllm-router", response=SequenceCount, auth=()
    ),
    Route("GET", "/v1/loads", loads, "The queue and the KV cache's usage, for smg", response=Loads, auth=()),
    GAUGES,
)
