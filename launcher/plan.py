"""`lockstep plan`: the memory plan of a launch, from config.json alone."""

import os
from dataclasses import replace
from pathlib import Path

from lockstep.launcher import checks, machine, models, placement, settings
from lockstep.launcher.child import Child
from lockstep.launcher.flags import Flags
from lockstep.launcher.hub_cache import CONFIG, Need
from lockstep.launcher.placement import Seat
from lockstep.launcher.process import Process
from lockstep.proto.errors import StartupError
from lockstep.proto.files import read_json


async def plan(flags: Flags) -> None:
    cpus = machine.find_cpus()
    if flags.device_memory:  # the device in question is not at hand
        gpus, device = machine.Gpus(), "cpu" if flags.device == "cpu" else "cuda"
    else:
        gpus = machine.Gpus() if flags.device == "cpu" else machine.find_gpus(os.environ)
        device = "cuda" if gpus.sizes or flags.device == "cuda" else "cpu"
    device_bytes = flags.device_memory or min(gpus.sizes, default=None)
    if device == "cuda" and not device_bytes:
        raise StartupError("there is no GPU to read the size of; give one card's size, such as --device-memory 80GB")
    layout = placement.lay_out(flags, device, cpus, gpus)
    model = settings.model_settings(flags, await models.resolve(flags, Need.CONFIG))
    checks.check_config(flags, read_json(Path(model.path, CONFIG)), layout.shards)
    places = layout.ranks_on(flags.node_rank)
    seat = (
        Seat("cuda:0")
        if device == "cuda"
        else Seat(threads=flags.threads or placement.default_threads(len(places), cpus))
    )
    shard = settings.shard_settings(flags, model, layout, seat, places[0])
    planner = Child(Process("lockstep.shard.plan"))
    planner.send(replace(shard, memory=replace(shard.memory, device_bytes=device_bytes)))
    await planner.result("the planner")
