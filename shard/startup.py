"""From settings to a listening shard: plan, claim the device, load the weights, serve."""

import logging
from collections.abc import Callable
from functools import partial

import grpc
import torch

from lockstep.proto.settings import ShardSettings
from lockstep.proto.shard_pb2 import Capacity, InfoResponse
from lockstep.shard.devices.device import Device, find_backend
from lockstep.shard.model.weights import ModelWeights, load_weights
from lockstep.shard.planning.planner import Planner, make_planner
from lockstep.shard.planning.report import render
from lockstep.shard.server import ShardService, serve
from lockstep.shard.warmup import warm_up

log = logging.getLogger(__name__)


def start(settings: ShardSettings, fail: Callable[[str, Exception], None]) -> tuple[grpc.Server, str]:
    # The kernels have threads of their own, which torch's would only spin against.
    torch.set_num_threads(1)
    planner = make_planner(settings)
    plan = planner.plan()
    if settings.replica == settings.rank == 0:
        log.info("%s", render(planner, plan))
    device = find_backend(settings.device).open_device(settings, planner.config.dtype, plan.rank_bytes)
    weights = load_weights(planner.partitions[settings.rank], settings.model.path, device.ops)
    info = describe(planner, device, weights, plan.capacity)
    service = ShardService(settings, device, info, partial(warm_up, planner, device, weights), fail)
    return serve(service, settings, device)


def describe(planner: Planner, device: Device, weights: ModelWeights, capacity: Capacity) -> InfoResponse:
    config = planner.config
    return InfoResponse(
        rank=planner.settings.rank,
        world_size=planner.settings.world_size,
        device_type=planner.footprint.device_type,
        device_name=device.name,
        dtype=config.dtype_name,
        numerics=f"{device.backend} config={config.digest} weights={weights.digest} kv={planner.kv_dtype}",
        vocab_size=config.vocab_size,
        sliding_window=config.sliding_window,
        capacity=capacity,
    )
