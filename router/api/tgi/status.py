"""The routes that describe the server. None needs the API key, since probes and scrapers have none."""

from typing import Any, NotRequired

from aiohttp import web
from typing_extensions import TypedDict

from lockstep.proto.release import VERSION, commit
from lockstep.router.api.kinds import Kind, dimensions, kind_of
from lockstep.router.engine.replica import FleetInfo
from lockstep.router.errors import Unavailable
from lockstep.router.http.routes import Exchange, Route
from lockstep.router.limits import MAX_POOL_INPUTS
from lockstep.router.observability.metrics import CONTENT_TYPE, Metrics
from lockstep.router.requests.admission import Admission
from lockstep.router.requests.catalog import Catalog


class ImageInfo(TypedDict):
    max_images: int  # of one request
    max_pixels: int  # of one image
    payload_limit: int


class Info(TypedDict):
    model_id: str
    model_sha: str | None
    model_pipeline_tag: str | None
    max_concurrent_requests: int
    max_best_of: NotRequired[int]
    max_stop_sequences: NotRequired[int]
    max_input_tokens: int
    max_total_tokens: int
    validation_workers: int
    max_client_batch_size: int
    router: str
    version: str
    sha: str | None
    docker_label: str | None
    # The rest is not in TGI.
    system_fingerprint: str
    identity: dict[str, str]  # what the fingerprint is the hash of
    model_dtype: str
    model_device_type: str
    model_device_name: str
    num_shards: int
    num_replicas: int
    max_top_n_tokens: NotRequired[int]
    max_batch_prefill_tokens: int
    max_batch_total_tokens: int
    max_batch_size: int
    images: NotRequired[ImageInfo]  # only where the model reads them
    # As in TEI. The last two are only for a model that does not generate.
    model_type: dict[Kind, dict[str, Any]]
    max_input_length: NotRequired[int]
    auto_truncate: NotRequired[bool]


async def health(exchange: Exchange, admission: Admission, catalog: Catalog) -> web.Response:
    paused = catalog.paused
    if paused.abandoned:
        raise Unavailable("paused, and no trainer is calling; POST /resume")
    if not admission.healthy:
        raise Unavailable("unhealthy")
    return exchange.respond(b"paused" if paused.active else b"", "text/plain")


async def info(exchange: Exchange, catalog: Catalog) -> web.StreamResponse:
    settings, shards = exchange.settings, exchange.info
    found = Info(
        model_id=settings.model_name,
        model_sha=settings.model.sha,
        model_pipeline_tag=settings.model.pipeline_tag,
        max_concurrent_requests=settings.limits.max_concurrent_requests,
        max_input_tokens=shards.max_input_tokens,
        max_total_tokens=shards.max_total_tokens,
        validation_workers=settings.validation_workers,
        max_client_batch_size=settings.max_client_batch_size,
        router="text-generation-router",
        version=VERSION,
        sha=commit(),
        docker_label=settings.docker_label,
        system_fingerprint=catalog.fingerprint,
        identity=catalog.weights().identity.parts(),
        model_dtype=shards.dtype,
        model_device_type=shards.device_type,
        model_device_name=shards.device_name,
        num_shards=settings.num_shards,
        num_replicas=settings.num_replicas,
        max_batch_prefill_tokens=shards.max_batch_prefill_tokens,
        max_batch_total_tokens=shards.max_batch_total_tokens,
        max_batch_size=shards.max_batch_size,
        model_type={kind_of(shards.task): _task_details(shards)},
    )
    if shards.task.kind == "generate":
        found["max_best_of"], found["max_stop_sequences"] = settings.max_best_of, settings.max_stop_sequences
        found["max_top_n_tokens"] = settings.max_top_n_tokens
    else:
        found["max_input_length"], found["auto_truncate"] = shards.max_input_tokens, False
        found["max_client_batch_size"] = MAX_POOL_INPUTS
    if images := exchange.settings.images:
        found["images"] = ImageInfo(
            max_images=images.max_images, max_pixels=images.max_pixels, payload_limit=settings.payload_limit
        )
    return await exchange.answer(found)


def _task_details(shards: FleetInfo) -> dict[str, Any]:
    task = shards.task
    prompts = {"prompts": dict(task.prompts), "default_prompt_name": task.default_prompt}
    match task.kind:
        case "embed":
            pooling = "+".join(task.pooling).replace("lasttoken", "last_token")
            width = dimensions(task, shards.vector_width)
            return {"pooling": pooling, "dimensions": width, "normalize": task.normalize, **prompts}
        case "classify":
            ids = {label: index for index, label in enumerate(task.labels)}
            return {
                "id2label": {str(index): label for index, label in enumerate(task.labels)},
                "label2id": ids,
                **prompts,
            }
    return {}


def metrics_route(metrics: Metrics, path: str = "/metrics") -> Route:
    async def scrape(exchange: Exchange) -> web.Response:
        return exchange.respond(metrics.render(), CONTENT_TYPE)

    return Route("GET", path, scrape, "Prometheus metrics", content_type="text/plain", auth=())


ROUTES = (
    *(
        Route(
            "GET",
            path,
            health,
            "A 200 while a replica can serve: empty, or `paused`",
            errors={503: "The server is draining, has no live replica, or was paused by a trainer that has gone"},
            auth=(),
        )
        for path in ("/", "/health", "/ping")
    ),
    Route("GET", "/info", info, "The model and the limits", response=Info, auth=()),
)
