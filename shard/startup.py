"""From settings to a listening shard: plan, claim the device, load the weights, serve."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial

import grpc
import torch

from lockstep.proto.identity import Identity, short_hash
from lockstep.proto.revisions import REVISIONS
from lockstep.proto.runtime.pretrained import Helper
from lockstep.proto.settings import ShardSettings
from lockstep.proto.shard_pb2 import Capacity, InfoResponse
from lockstep.shard.devices.device import Device, find_backend
from lockstep.shard.model.weights import ModelWeights, load_draft_weights, load_weights
from lockstep.shard.planning.planner import Planner, make_planner
from lockstep.shard.planning.report import render
from lockstep.shard.planning.sharing import claim_plan
from lockstep.shard.server import ShardService, serve
from lockstep.shard.updates import Updater
from lockstep.shard.warmup import warm_up

log = logging.getLogger(__name__)


def start(
    settings: ShardSettings, fail: Callable[[str, Exception], None], held: ExitStack, transformers: Helper
) -> tuple[grpc.Server, str]:
    """`held` gets what must last as long as the process."""
    # The kernels have threads of their own, which torch's would only spin against.
    torch.set_num_threads(1)
    with transformers:
        planner = make_planner(settings, transformers.resolve_config)
    planner, plan = claim_plan(planner, held)
    if settings.replica == settings.rank == 0:
        log.info("%s", render(planner, plan))
    device = find_backend(settings.device).open_device(settings, planner.config.dtype, plan.rank_bytes)
    weights, draft = load_models(planner, device)
    info = describe(planner, device, weights, plan.capacity)
    service = ShardService(
        settings, device, info, partial(warm_up, planner, device, weights, draft), Updater(planner), fail
    )
    return serve(service, settings, device)


def load_models(planner: Planner, device: Device) -> tuple[ModelWeights, ModelWeights | None]:
    """The model's weights, and the draft model's."""
    settings, (model, *drafts) = planner.settings, planner.ranks[planner.settings.rank]
    tower = planner.towers[settings.rank].sources if planner.towers else []
    weights = load_weights(model.sources, model.config.formats, settings.model.path, device.ops, tower)
    if not drafts or planner.self_drafts:
        return weights, None
    path = (settings.draft_model or settings.model).path
    return weights, load_draft_weights(drafts[0].sources, drafts[0].config.formats, path, device.ops, weights)


def describe(planner: Planner, device: Device, weights: ModelWeights, capacity: Capacity) -> InfoResponse:
    config, shape = planner.config, planner.step_shape(capacity)
    # The length decides where a long input is cut.
    pooling = [asdict(config.task), planner.settings.limits.max_total_tokens]
    identity = Identity(
        weights=weights.digest,
        config=config.digest,
        pooling="" if planner.generates else short_hash(pooling),
        tower=config.tower_digest,
        dtype=config.dtype_name,
        quantization=config.formats.quantization or "",
        arithmetic="integer" if config.formats.integer else "float",
        kv_cache_dtype=planner.kv_dtype_name,
        backend=device.backend,
        kernel_revision=str(REVISIONS[planner.footprint.device_type]),
    )
    return InfoResponse(
        rank=planner.settings.rank,
        world_size=planner.settings.world_size,
        device_type=planner.footprint.device_type,
        device_name=device.name,
        dtype=config.dtype_name,
        identity=identity.parts(),
        vocab_size=config.vocab_size,
        sliding_window=next((cache.window for cache in planner.ranks[0][0].needs.caches if cache.window), None),
        capacity=capacity,
        vector_width=shape.vector_width,
        token_types=shape.token_types if shape.token_types > 1 else 0,
    )
