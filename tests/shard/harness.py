"""Shards without a launcher or a router: in this process with ops of a test's choosing, or as real processes."""

import shutil
import tempfile
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import grpc
import numpy as np

from lockstep.kernels.cpu.ops import CpuOps
from lockstep.launcher.supervise.process import Process
from lockstep.proto import shard_pb2 as pb
from lockstep.proto.control import Channel
from lockstep.proto.settings import BatchLimits, ModelSettings, ShardSettings
from lockstep.proto.shard_pb2_grpc import ShardStub
from lockstep.shard.devices.cpu import HostDevice
from lockstep.shard.planning.planner import Planner, make_planner
from lockstep.shard.server import ShardService, serve
from lockstep.shard.startup import describe, load_models
from lockstep.shard.updates import Updater
from lockstep.shard.warmup import warm_up

INSTANCE = "test-launch"
CREDENTIALS = (("lockstep-instance", INSTANCE),)
TIMEOUT_S = 180
LIMITS = BatchLimits(max_total_tokens=256, max_batch_total_tokens=1024, max_batch_prefill_tokens=200, max_batch_size=8)


def settings_for(model, run_dir="", limits=LIMITS, **changes):
    model = model if isinstance(model, ModelSettings) else ModelSettings(model_id="tiny", path=str(model))
    return ShardSettings(instance_id=INSTANCE, run_dir=str(run_dir), model=model, limits=limits, **changes)


@contextmanager
def short_folder():
    """pytest's own folders can be too long for a socket's path."""
    folder = tempfile.mkdtemp(prefix="shard-")
    try:
        yield folder
    finally:
        shutil.rmtree(folder)


class Loaded:
    """A rank in this process, up to where a real one listens."""

    def __init__(self, settings, device=None):
        self.settings = settings
        self.device = device or HostDevice(CpuOps(), "cpu")
        planner = make_planner(settings)
        footprint = replace(planner.footprint, device_type="cpu" if self.device.synchronous else "cuda")
        self.planner = Planner(settings, planner.config, footprint, planner.draft)
        self.capacity = self.planner.plan().capacity
        self.weights, draft = load_models(self.planner, self.device)
        self.warm_up = partial(warm_up, self.planner, self.device, self.weights, draft)
        self.failures = []

    def runner(self):
        return self.warm_up(self.capacity)[0]

    @contextmanager
    def serving(self):
        info = describe(self.planner, self.device, self.weights, self.capacity)
        service = ShardService(
            self.settings,
            self.device,
            info,
            self.warm_up,
            Updater(self.planner),
            lambda *why: self.failures.append(why),
        )
        server, self.address = serve(service, self.settings, self.device)
        try:
            with dial(self.address) as stub:
                yield stub
        finally:
            server.stop(grace=None).wait()


@contextmanager
def dial(address):
    with grpc.insecure_channel(address, options=[("grpc.enable_http_proxy", 0)]) as channel:
        yield ShardStub(channel)


def call(method, request, metadata=CREDENTIALS):
    return method(request, metadata=metadata, timeout=TIMEOUT_S)


def warm(stubs, metadata=CREDENTIALS):
    request = pb.WarmupRequest(capacity=call(stubs[0].Info, pb.InfoRequest(), metadata).capacity)
    calls = [stub.Warmup.future(request, metadata=metadata, timeout=TIMEOUT_S) for stub in stubs]
    return [each.result() for each in calls]


def numbered(steps):
    for number, step in enumerate(steps):
        step.number = number
    return steps


def bits(result):
    return result.token_ids, result.logprobs, result.top_ids, result.top_logprobs


def ids(result):
    return np.frombuffer(result.token_ids, np.int32).tolist()


@contextmanager
def processes(settings, module="lockstep.shard", changes=None):
    """One process a rank, each with its control channel. `changes` maps a rank to its own settings."""
    started = []
    try:
        for rank in range(settings.world_size):
            own = replace(settings, rank=rank, **(changes or {}).get(rank, {}))
            inherited = [own.rendezvous.store_fd] if own.rendezvous and own.rendezvous.store_fd else []
            process = Process(module, pass_fds=inherited)
            process.connection.settimeout(TIMEOUT_S)
            process.channel = Channel(process.connection)
            started.append(process)
            process.channel.send(own)
        yield started
    finally:
        for process in started:
            process.kill()
            process.popen.wait()
            process.connection.close()
