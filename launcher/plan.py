"""The memory plan of a launch, from its configs alone: for `lockstep plan`, and before weights are downloaded."""

import logging
import os
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

from lockstep.launcher import settings
from lockstep.launcher.cli import checks
from lockstep.launcher.cli.flags import Flags
from lockstep.launcher.host import machine, placement
from lockstep.launcher.host.placement import Layout, Seat
from lockstep.launcher.hub import models
from lockstep.launcher.hub.companions import find_companions
from lockstep.launcher.hub.contents import Need
from lockstep.launcher.supervise.child import Child
from lockstep.launcher.supervise.process import Process
from lockstep.proto.runtime import logs
from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.settings import ShardSettings
from lockstep.proto.source import open_source
from lockstep.proto.source.task import read_task

log = logging.getLogger(__name__)


async def plan(flags: Flags, output: int, *, as_json: bool) -> None:
    if flags.device_memory and flags.device_memory % 10**9 == 0 and flags.device != "cpu":
        log.warning("GB means 10^9 bytes, but a GPU sold as 80GB has about 80GiB; write GiB, or give the GPU's name")
    if flags.device_memory:  # the device in question is not at hand
        gpus, device = machine.Gpus(), "cpu" if flags.device == "cpu" else "cuda"
    else:
        gpus = machine.Gpus() if flags.device == "cpu" else machine.find_gpus(os.environ)
        device = "cuda" if gpus.sizes or flags.device == "cuda" else "cpu"
    device_bytes = flags.device_memory or min(gpus.sizes, default=None)
    if device == "cuda" and not device_bytes:
        raise StartupError("there is no GPU to read the size of; give one, such as --device-memory H100 or 80GiB")
    layout = placement.lay_out(flags, device, machine.find_cpus(), gpus)
    await run_planner(flags, layout, device_bytes, output, as_json=as_json)


async def run_planner(
    flags: Flags,
    layout: Layout,
    device_bytes: int | None,
    output: int = subprocess.DEVNULL,
    *,
    as_json: bool = False,
    run_directory: Path | None = None,
) -> None:
    """Raises what a shard would, for a config that cannot be served or limits that cannot fit.

    A launch gives its run directory for a GGUF's header, since it may have no other place to write.
    """
    with tempfile.TemporaryDirectory(prefix="lockstep-plan-", dir=run_directory) as scratch:
        try:
            shard = await _first_shard(flags, layout, scratch)
            logs.flush()  # warnings come before the plan
            planner = Child(Process("lockstep.shard.planning", *["--json"] * as_json, stdout=output))
            planner.send(replace(shard, memory=replace(shard.memory, device_bytes=device_bytes)))
            await planner.result("the planner", flags.startup_timeout)
        except StartupError as error:
            raise StartupError(str(error).replace(f"{scratch}/", "")) from None


async def _first_shard(flags: Flags, layout: Layout, scratch: str) -> ShardSettings:
    found = models.find(flags, Need.CONFIG) or await models.fetch(flags, Need.CONFIG, None, scratch=scratch)
    config = open_source(found.path).config()
    checks.check_config(flags, config, layout.shards)
    places = layout.ranks_on(flags.node_rank)
    threads = flags.threads or placement.default_threads(len(places), machine.find_cpus())
    seat = Seat("cuda:0") if layout.device == "cuda" else Seat(threads=threads)
    model = settings.model_settings(flags, found)
    checks.check_task(flags, read_task(model))
    companions = await find_companions(flags, model, Need.CONFIG, scratch)
    return settings.shard_settings(flags, model, companions, layout, seat, places[0])
