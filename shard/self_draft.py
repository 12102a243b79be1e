"""Builds the model's 4-bit copy while the model already serves, and again from each update of its weights."""

import logging
import queue
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from lockstep.kernels.cpu.ops import CpuOps
from lockstep.shard.execution.runner import Runner
from lockstep.shard.model.model import Blueprint
from lockstep.shard.model.rounded import rounded_copy
from lockstep.shard.model.weights import ModelWeights
from lockstep.shard.planning.planner import Planner
from lockstep.shard.weights.checkpoint import Checkpoint
from lockstep.shard.weights.loader import Loader
from lockstep.shard.weights.rounding import ROUNDING_THREADS
from lockstep.shard.weights.sources import Source

log = logging.getLogger(__name__)

POLL_S = 0.05


class CopyBuilder:
    """It rests while the server is under load, which would pay for the copy and gain nothing by it."""

    def __init__(self, planner: Planner, runner: Runner, attach: Callable[[Blueprint, ModelWeights], None]) -> None:
        """`attach` is called between two steps, once the weights are there."""
        self._planner, self._runner, self._attach = planner, runner, attach
        self._updates = queue.SimpleQueue[Checkpoint]()
        self._built: dict[Source, Any] = {}
        self._attached = False

    def start(self) -> None:
        self._runner.model.on_update = self._updates.put
        threading.Thread(target=self._follow, name="4-bit copy", daemon=True).start()

    def _follow(self) -> None:
        planner, model = self._planner, self._runner.model
        assert isinstance(model.ops, CpuOps)
        copy = rounded_copy(model.blueprint, planner.footprint.activation_dtype, planner.kv_dtype)
        ops = CpuOps(min(model.ops.threads, ROUNDING_THREADS), isa=model.ops.isa)  # the model's own run steps
        next_files: Callable[[], Checkpoint] = partial(Checkpoint, Path(planner.settings.model.path))
        while True:
            try:
                with next_files() as files:
                    self._build(copy, files, ops)
            except Exception as error:  # the files may be gone by now, and no answer depends on them
                log.warning("Drafting will gain less, since the model's 4-bit copy could not be built: %s", error)
            next_files = self._updates.get

    def _build(self, copy: Blueprint, files: Checkpoint, ops: CpuOps) -> None:
        """In place, under any steps that draft: a mixture of old and new weights only guesses worse."""
        model, settings = self._runner.model, self._planner.settings
        loader = Loader(files, copy.sources, model.config.formats.published)
        for source in copy.sources:
            while self._runner.is_under_load() and self._updates.empty():
                time.sleep(POLL_S)
            if not self._updates.empty():
                return
            self._built[source] = loader.load(source, ops, self._built.get(source))
        if not self._attached:
            self._attached = True
            self._runner.chores.append(
                partial(self._attach, copy, ModelWeights({**model.weights.by_source, **self._built}))
            )
        if settings.replica == settings.rank == 0:
            log.info("The model's 4-bit copy is ready to draft")
