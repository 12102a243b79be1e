"""Runs steps: packs the inputs, replays or calls the model, and takes the vocabulary a bounded pass at a time."""

import math
import queue
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from time import perf_counter_ns
from typing import TypeVar

import torch
from torch import Tensor

from lockstep.kernels.layouts import Batch
from lockstep.proto.shard_pb2 import Capacity, Step, StepResult
from lockstep.shard.devices.device import Device
from lockstep.shard.execution.confidence import draft_while_sure
from lockstep.shard.execution.graphs import captured_passes, step_sizes
from lockstep.shard.execution.inputs import Inputs, MalformedStep, Packed, Packer, StepShape
from lockstep.shard.execution.kv_pool import KvPool
from lockstep.shard.execution.outputs import HostOutputs, Outputs, Readable, Written, output_words
from lockstep.shard.execution.synthetic import SyntheticChunk, build_step
from lockstep.shard.execution.tower import TowerRunner
from lockstep.shard.model.model import Model
from lockstep.shard.model.step import Extras

Outcome = TypeVar("Outcome")

# One step runs, one is queued behind it, and one is being read.
STEPS_IN_FLIGHT = 3
# A larger step is load, and counts as such for this long after it ends.
LIGHT_SEQUENCES, LIGHT_TOKENS, LOAD_LASTS_NS = 2, 16, 50_000_000


def buffer_bytes(shape: StepShape) -> int:
    """What a runner allocates on its device."""
    return 4 * (shape.input_words + output_words(shape) + shape.known_tokens)


@dataclass(frozen=True)
class _Staging:
    """Pinned memory that one step holds from its packing until its result is read."""

    words: Tensor
    packer: Packer
    outputs: Readable


@dataclass(frozen=True)
class _Programs:
    """What runs the steps with adapters, or those without."""

    steps: list[Callable[[], None]]  # one for each of the runner's sizes
    passes: dict[int, Callable[[], None]]  # the head's further ones, by their first row


class Runner:
    """One thread at a time may launch. Steps run in the order of their launches."""

    packer = Packer
    device_outputs: Callable[[StepShape, Tensor], Written] = Outputs
    host_outputs: Callable[[StepShape, Tensor], Readable] = HostOutputs

    def __init__(
        self,
        model: Model,
        device: Device,
        cache: KvPool,
        shape: StepShape,
        capacity: Capacity,
        target: "Runner | None" = None,
        tower: TowerRunner | None = None,
    ) -> None:
        """With a `target`, this one runs its drafts."""
        self.capacity = capacity
        self.vocab_size = shape.vocab_size
        self.shape = shape
        self.drafter: Runner | None = None
        self.chores: list[Callable[[], None]] = []  # any thread may add one, and `run` does it before its next step
        self.model, self._device, self.cache, self.tower = model, device, cache, tower
        self._ops = ops = device.ops
        self._inputs = Inputs(shape, ops.empty((shape.input_words,), torch.int32).zero_())
        own = ops.empty((shape.known_tokens,), torch.int32).zero_()
        self._last_sampled: Tensor = own[: shape.sequences]
        self._known_tokens: Tensor = target._known_tokens if target else own
        self._sizes: list[int] = []  # a step is padded to the next of these
        self._programs = {
            adapted: _Programs([], self._head_passes(adapted)) for adapted in {False, bool(shape.adapter_slots)}
        }
        written = self._output_words()
        self._outputs = self.device_outputs(shape, written)
        # Where ops read host memory, steps are packed straight into their inputs.
        self._direct = self._stage(self._inputs.words, written) if device.synchronous else None
        self._free: queue.SimpleQueue[_Staging] = queue.SimpleQueue()
        self._idle_since_ns = 0
        self._loaded_until_ns = 0.0
        if not device.synchronous:
            for _ in range(STEPS_IN_FLIGHT * (shape.draft_passes if target else 1)):
                pinned = (device.pinned(words.nbytes).view(torch.int32) for words in (self._inputs.words, written))
                self._free.put(self._stage(*(words.zero_() for words in pinned)))
        if target:
            target.drafter = self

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

        captured = captured_passes(graphs, self.shape)
        for adapted in self._programs:
            steps = [
                ready(partial(self._forward, size, min(size, self.shape.sequences), size, adapted), size in graphs)
                for size in self._sizes
            ]
            passes = {first: ready(calls, first in captured) for first, calls in self._head_passes(adapted).items()}
            self._programs[adapted] = _Programs(steps, passes)

    def run(self, step: Step, replay: bool = True) -> StepResult:
        if self._direct is None:
            return self.launch(step, replay)()
        while self.chores:
            self.chores.pop()()
        if not step.encodes:
            return self._run_chunks(step, replay)
        started_ns = perf_counter_ns()
        self._loaded_until_ns = math.inf
        self._encode(step)
        tower_ns = perf_counter_ns() - started_ns
        self._loaded_until_ns = started_ns + tower_ns + LOAD_LASTS_NS
        result = self._run_chunks(step, replay) if step.token_ids else self._no_rows(step)
        result.forward_ns += tower_ns
        return result

    def _run_chunks(self, step: Step, replay: bool) -> StepResult:
        assert self._direct
        if step.draft_passes and not step.token_ids:
            return draft_while_sure(step, self._draft(step, Runner.run), self.shape.sequences)
        started_ns = perf_counter_ns()
        packed = self._direct.packer.pack(step)
        if is_load := packed.sequences > LIGHT_SEQUENCES or packed.tokens > LIGHT_TOKENS:
            self._loaded_until_ns = math.inf
        drafts = [each.token_ids for each in self._draft(step, Runner.run)]
        self._compute(packed, replay)
        self.model.weights.check_unchanged()
        ended_ns = perf_counter_ns()
        if is_load:
            self._loaded_until_ns = ended_ns + LOAD_LASTS_NS
        result = self._direct.outputs.read(packed, step.number, ended_ns - started_ns)
        result.drafts.extend(drafts)
        result.can_draft = self.drafter is not None
        return result

    def is_under_load(self) -> bool:
        """On a synchronous device. Any thread may ask."""
        return perf_counter_ns() < self._loaded_until_ns

    def launch(self, step: Step, replay: bool = True) -> Callable[[], StepResult]:
        """Queue a step on a device that is not synchronous. The result must be asked for exactly once."""
        if not step.encodes:
            return self._launch_chunks(step, replay)
        started_ns = perf_counter_ns()
        self._encode(step)
        wait = self._device.fence()
        chunks = self._launch_chunks(step, replay) if step.token_ids else partial(self._no_rows, step)

        def result() -> StepResult:
            wait()
            tower_ns, answer = self._busy_ns(started_ns), chunks()
            answer.forward_ns += tower_ns
            return answer

        return result

    def _launch_chunks(self, step: Step, replay: bool) -> Callable[[], StepResult]:
        staging = self._free.get()
        started_ns = perf_counter_ns()
        try:
            packed = staging.packer.pack(step)
            drafts = list(self._draft(step, Runner.launch))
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
            self.model.weights.check_unchanged()
            answer = staging.outputs.read(packed, step.number, self._busy_ns(started_ns))
            answer.drafts.extend(each().token_ids for each in drafts)
            self._free.put(staging)
            return answer

        return result

    def _busy_ns(self, started_ns: int) -> int:
        """Of work that has just ended. Time spent behind earlier work is not its own."""
        begun_ns = max(started_ns, self._idle_since_ns)
        self._idle_since_ns = perf_counter_ns()
        return self._idle_since_ns - begun_ns

    def _encode(self, step: Step) -> None:
        if self.tower is None:
            raise MalformedStep("this model has no tower")
        self.tower.run(step.encodes)

    def _no_rows(self, step: Step) -> StepResult:
        return StepResult(number=step.number, can_draft=self.drafter is not None)

    def _output_words(self) -> Tensor:
        words = self._ops.empty((output_words(self.shape),), torch.int32).zero_()
        self._choices = Outputs(self.shape, words).choices
        return words

    def _stage(self, inputs: Tensor, outputs: Tensor) -> _Staging:
        return _Staging(inputs, self.packer(self.shape, self.capacity, inputs), self.host_outputs(self.shape, outputs))

    def _draft(self, step: Step, start: Callable[["Runner", Step], Outcome]) -> Iterator[Outcome]:
        """Starts the draft model's passes. Each one's samples stay on the device, for the placeholders after it."""
        count = self.shape.sequences
        for index, each in enumerate(step.draft_passes, start=1):
            if self.drafter is None or index > self.shape.draft_passes:
                raise MalformedStep(f"a step has at most {self.shape.draft_passes} passes of a draft model")
            outcome = start(self.drafter, each)
            self._device.copy(self.drafter._last_sampled, self._known_tokens[index * count :][:count])
            yield outcome

    def _compute(self, packed: Packed, replay: bool) -> None:
        self.model.weights.check_unchanged()  # before too: reading a file that has shrunk would kill without a word
        programs = self._programs[packed.adapted]
        if replay and (index := bisect_left(self._sizes, packed.tokens)) < len(self._sizes):
            programs.steps[index]()
        else:
            self._forward(packed.tokens, packed.sequences, packed.rows, packed.adapted)
        for first in range(self.shape.logit_rows, packed.rows, self.shape.logit_rows):
            programs.passes[first]()

    def _head_passes(self, adapted: bool) -> dict[int, Callable[[], None]]:
        shape = self.shape
        largest = self._views(shape.tokens, shape.sequences, adapted)
        firsts = range(shape.logit_rows, shape.rows, shape.logit_rows)
        return {first: partial(self._choose, *largest, first, shape.tokens) for first in firsts}

    def _views(self, tokens: int, sequences: int, adapted: bool) -> tuple[Batch, Extras]:
        store = self.tower.store if self.tower else None
        return self._inputs.batch(tokens, sequences), self._inputs.extras(tokens, sequences, adapted, store)

    def _forward(self, tokens: int, sequences: int, rows: int, adapted: bool) -> None:
        """The trunk and the first pass of the head, which is the only one unless many tokens are scored."""
        batch, extras = self._views(tokens, sequences, adapted)
        self._load_tokens(batch)
        self.model.forward(batch, extras)
        if rows:
            self._choose(batch, extras, 0, rows)

    def _load_tokens(self, batch: Batch) -> None:
        self._ops.load_tokens(batch, self._known_tokens, self.cache.slot_tokens)

    def _choose(self, batch: Batch, extras: Extras, first: int, stop: int) -> None:
        rows = slice(first, min(first + self.shape.logit_rows, stop))
        wanted = self._inputs.logit_rows(rows, len(batch.table_starts))
        logits = self.model.logits(batch, extras, wanted.tokens, wanted.count)
        choices = self._choices(rows)
        self._ops.sample(logits, wanted, batch, self.cache.slot_tokens, self._last_sampled, choices)
