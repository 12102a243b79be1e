"""Runs steps: packs the inputs, replays or calls the model, and takes the vocabulary a bounded pass at a time."""

import queue
from bisect import bisect_left
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from time import perf_counter_ns

import torch
from torch import Tensor

from lockstep.kernels.layouts import Batch
from lockstep.proto.shard_pb2 import Capacity, Step, StepResult
from lockstep.shard.devices.device import Device
from lockstep.shard.execution.graphs import captured_passes, step_sizes
from lockstep.shard.execution.inputs import Inputs, MalformedStep, Packed, Packer, StepShape
from lockstep.shard.execution.kv_pool import KvPool
from lockstep.shard.execution.outputs import HostOutputs, Outputs, output_words
from lockstep.shard.execution.synthetic import SyntheticChunk, build_step
from lockstep.shard.model.decoder import Decoder

# One step runs, one is queued behind it, and one is being read.
STEPS_IN_FLIGHT = 3


def buffer_bytes(shape: StepShape) -> int:
    """What a runner allocates on its device."""
    return 4 * (shape.input_words + output_words(shape) + shape.sequences)


@dataclass(frozen=True)
class _Staging:
    """Pinned memory that one step holds from its packing until its result is read."""

    words: Tensor
    packer: Packer
    outputs: HostOutputs


class Runner:
    """One thread at a time may launch. Steps run in the order of their launches."""

    def __init__(self, model: Decoder, device: Device, cache: KvPool, shape: StepShape, capacity: Capacity) -> None:
        self.capacity = capacity
        self.vocab_size = shape.vocab_size
        self.shape = shape
        self._model, self._device, self.cache = model, device, cache
        self._ops = ops = device.ops
        self._inputs = Inputs(shape, ops.empty((shape.input_words,), torch.int32).zero_())
        self._last_sampled = ops.empty((shape.sequences,), torch.int32).zero_()
        self._sizes: list[int] = []  # a step is padded to the next of these, and runs as that one of `_steps`
        self._steps: list[Callable[[], None]] = []
        largest = self._inputs.batch(shape.tokens, shape.sequences)
        self._passes: dict[int, Callable[[], None]] = {
            first: partial(self._choose, largest, first, shape.tokens)
            for first in range(shape.logit_rows, shape.tokens, shape.logit_rows)
        }
        written = ops.empty((output_words(shape),), torch.int32).zero_()
        self._outputs = Outputs(shape, written)
        # Where ops read host memory, steps are packed straight into their inputs.
        self._direct = self._stage(self._inputs.words, written) if device.synchronous else None
        self._free: queue.SimpleQueue[_Staging] = queue.SimpleQueue()
        self._idle_since_ns = 0
        if not device.synchronous:
            for _ in range(STEPS_IN_FLIGHT):
                pinned = (device.pinned(words.nbytes).view(torch.int32) for words in (self._inputs.words, written))
                self._free.put(self._stage(*(words.zero_() for words in pinned)))

    def prepare(self, graphs: Collection[int]) -> None:
        """Capture a step of each number of tokens, and the head's further passes.

        Where padding is not free, larger steps are padded to a few sizes too. Each runs here, so none compiles later.
        """
        uncaptured = set() if self._ops.skips_padding else step_sizes(self.shape)
        self._sizes = sorted({*graphs, *(size for size in uncaptured if size > max(graphs, default=0))})
        if not self._ops.skips_padding:
            self.run(build_step([SyntheticChunk([0], blocks=[0])]), replay=False)  # leaves inputs that fit every size

        def ready(calls: Callable[[], None], capture: bool) -> Callable[[], None]:
            if not self._ops.skips_padding:
                calls()  # nothing may compile or connect during a capture
            return self._ops.capture(calls) if capture else calls

        self._steps = [
            ready(partial(self._forward, size, min(size, self.shape.sequences), size), size in graphs)
            for size in self._sizes
        ]
        captured = captured_passes(graphs, self.shape)
        self._passes = {first: ready(calls, first in captured) for first, calls in self._passes.items()}

    def run(self, step: Step, replay: bool = True) -> StepResult:
        if self._direct is None:
            return self.launch(step, replay)()
        started_ns = perf_counter_ns()
        packed = self._direct.packer.pack(step)
        self._compute(packed, replay)
        return self._direct.outputs.read(packed, step.number, perf_counter_ns() - started_ns)

    def launch(self, step: Step, replay: bool = True) -> Callable[[], StepResult]:
        """Queue a step on a device that is not synchronous. The result must be asked for exactly once."""
        staging = self._free.get()
        started_ns = perf_counter_ns()
        try:
            packed = staging.packer.pack(step)
        except MalformedStep:
            self._free.put(staging)
            raise
        for part in packed.parts:
            self._device.copy(staging.words[part], self._inputs.words[part])
        self._compute(packed, replay)
        for source, target in zip(self._outputs.written_by(packed), staging.outputs.written_by(packed), strict=True):
            self._device.copy(source, target)
        wait = self._device.fence()

        def result() -> StepResult:
            wait()
            # Time spent behind the step before is not this step's.
            begun_ns = max(started_ns, self._idle_since_ns)
            self._idle_since_ns = now_ns = perf_counter_ns()
            answer = staging.outputs.read(packed, step.number, now_ns - begun_ns)
            self._free.put(staging)
            return answer

        return result

    def _stage(self, inputs: Tensor, outputs: Tensor) -> _Staging:
        return _Staging(inputs, Packer(self.shape, self.capacity, inputs), HostOutputs(self.shape, outputs))

    def _compute(self, packed: Packed, replay: bool) -> None:
        if replay and (index := bisect_left(self._sizes, packed.tokens)) < len(self._sizes):
            self._steps[index]()
        else:
            self._forward(packed.tokens, packed.sequences, packed.rows)
        for first in range(self.shape.logit_rows, packed.rows, self.shape.logit_rows):
            self._passes[first]()

    def _forward(self, tokens: int, sequences: int, rows: int) -> None:
        """The trunk and the first pass of the head, which is the only one unless many tokens are scored."""
        batch = self._inputs.batch(tokens, sequences)
        self._ops.load_tokens(batch, self._last_sampled, self.cache.slot_tokens)
        self._model.forward(batch, self.cache.layers, self._inputs.window_tables)
        if rows:
            self._choose(batch, 0, rows)

    def _choose(self, batch: Batch, first: int, stop: int) -> None:
        rows = slice(first, min(first + self.shape.logit_rows, stop))
        wanted = self._inputs.logit_rows(rows, len(batch.table_starts))
        logits = self._model.logits(wanted.tokens, wanted.count)
        choices = self._outputs.choices(rows)
        self._ops.sample(logits, wanted, batch, self.cache.slot_tokens, self._last_sampled, choices)
