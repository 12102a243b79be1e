"""Runs steps: packs the inputs, replays or calls the model, and takes the vocabulary a bounded pass at a time."""

import queue
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from time import perf_counter_ns

import numpy as np
import torch
from torch import Tensor

from lockstep.kernels.layouts import Batch
from lockstep.proto.shard_pb2 import Capacity, Step, StepResult
from lockstep.shard.devices.device import Device
from lockstep.shard.execution.graphs import Graphs
from lockstep.shard.execution.inputs import Inputs, MalformedStep, Packed, Packer, StepShape
from lockstep.shard.execution.kv_pool import KvPool
from lockstep.shard.execution.outputs import HostOutputs, Outputs, output_words
from lockstep.shard.execution.synthetic import SyntheticChunk, build_step
from lockstep.shard.model.decoder import Decoder

# One step runs, one is queued behind it, and one is being read.
STEPS_IN_FLIGHT = 3


def buffer_bytes(shape: StepShape) -> int:
    """What a runner allocates on its device."""
    return Inputs.num_bytes(shape) + 4 * (output_words(shape) + shape.sequences)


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
        self._inputs = Inputs(shape, ops.empty)
        self._last_sampled = ops.empty((shape.sequences,), torch.int32).zero_()
        self._graphs = Graphs({})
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

    @property
    def graph_sizes(self) -> tuple[int, ...]:
        return self._graphs.sizes

    def capture(self, sizes: Iterable[int]) -> None:
        """Capture a step of each number of tokens. The largest goes first, so that the others fit in its memory."""
        replays = {}
        for tokens in sorted(sizes, reverse=True):
            step = partial(self._forward, tokens, min(tokens, self.shape.sequences), min(tokens, self.shape.logit_rows))
            if not self._ops.skips_padding:
                # Nothing may compile or connect during a capture, so the same calls run first, on inputs that fit.
                self.run(build_step([SyntheticChunk([0], blocks=[0])]), replay=False)
                step()
            replays[tokens] = self._ops.capture(step)
        self._graphs = Graphs(replays)

    def run(self, step: Step, replay: bool = True) -> StepResult:
        if self._direct is None:
            return self.launch(step, replay)()
        started_ns = perf_counter_ns()
        packed = self._direct.packer.pack(step)
        self._compute(step, packed, self._direct.packer, replay)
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
        self._device.copy(staging.words[: packed.words], self._inputs.words[: packed.words])
        self._compute(step, packed, staging.packer, replay)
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
        return _Staging(inputs, Packer(self.shape, self.capacity.num_blocks, inputs), HostOutputs(self.shape, outputs))

    def _compute(self, step: Step, packed: Packed, packer: Packer, replay: bool) -> None:
        pass_rows = self.shape.logit_rows
        if step.bias_ids:
            self._load_biases(step)
        if step.masks:
            self._load_masks(packer.masks(step, slice(0, min(packed.rows, pass_rows))))
        if replay and (graph := self._graphs.find(packed.tokens)):
            graph()
        else:
            self._forward(packed.tokens, packed.sequences, min(packed.rows, pass_rows))
        for start in range(pass_rows, packed.rows, pass_rows):
            rows = slice(start, min(start + pass_rows, packed.rows))
            if step.masks:
                self._load_masks(packer.masks(step, rows))
            self._choose(self._inputs.batch(packed.tokens, packed.sequences), rows)

    def _forward(self, tokens: int, sequences: int, rows: int) -> None:
        """The trunk and the first pass of the head, which is the only one unless many tokens are scored."""
        batch = self._inputs.batch(tokens, sequences)
        self._ops.load_tokens(batch, self._last_sampled, self.cache.slot_tokens)
        self._model.forward(batch, self.cache.layers)
        if rows:
            self._choose(batch, slice(0, rows))

    def _choose(self, batch: Batch, rows: slice) -> None:
        wanted = self._inputs.logit_rows(rows, len(batch.block_tables))
        logits = self._model.logits(wanted.tokens, wanted.count)
        choices = self._outputs.choices(rows)
        self._ops.sample(logits, wanted, batch, self.cache.slot_tokens, self._last_sampled, choices)

    def _load_masks(self, masks: Tensor | None) -> None:
        if masks is not None:
            self._device.copy(masks, self._inputs.masks[: len(masks)])

    def _load_biases(self, step: Step) -> None:
        ids, values = np.frombuffer(step.bias_ids, np.int32), np.frombuffer(step.bias_values, np.float32)
        self._device.copy(torch.from_numpy(ids.copy()), self._inputs.bias_ids[: len(ids)])
        self._device.copy(torch.from_numpy(values.copy()), self._inputs.bias_values[: len(values)])
