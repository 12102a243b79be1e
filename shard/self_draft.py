"""Builds the model's 4-bit copy while the model already serves."""

import logging
import os
import threading
from collections.abc import Callable
from functools import partial

from lockstep.kernels.cpu.ops import CpuOps
from lockstep.shard.execution.runner import Runner
from lockstep.shard.model.model import Blueprint
from lockstep.shard.model.rounded import rounded_copy
from lockstep.shard.model.weights import ModelWeights, load_draft_weights
from lockstep.shard.planning.planner import Planner

log = logging.getLogger(__name__)

NICENESS = 10  # at the very lowest priority, a busy server would not get its copy for many minutes


def start_building(planner: Planner, runner: Runner, attach: Callable[[Blueprint, ModelWeights], None]) -> None:
    """`attach` is called between two steps, once the weights are there."""
    threading.Thread(target=_build, args=(planner, runner, attach), name="4-bit copy", daemon=True).start()


def _build(planner: Planner, runner: Runner, attach: Callable[[Blueprint, ModelWeights], None]) -> None:
    model, settings = runner.model, planner.settings
    assert isinstance(model.ops, CpuOps)
    try:
        os.nice(NICENESS)  # on Linux, of this thread and those that it starts
        copy = rounded_copy(model.blueprint, planner.footprint.activation_dtype, planner.kv_dtype)
        ops = CpuOps(isa=model.ops.isa)  # the model's own are busy with steps
        weights = load_draft_weights(copy.sources, model.config.formats, settings.model.path, ops, model.weights)
    except Exception as error:  # its files may be gone by now, and no answer depends on it
        log.warning("Only n-grams will draft, since the model's 4-bit copy could not be built: %s", error)
        return
    runner.chores.append(partial(attach, copy, weights))
    if settings.replica == settings.rank == 0:
        log.info("The model's 4-bit copy is ready to draft")
