"""Runs the steps of a model that embeds or classifies. One pass of its head gives a row for each pooled chunk."""

from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from lockstep.kernels.layouts import Batch
from lockstep.proto.shard_pb2 import Capacity, Step, StepResult
from lockstep.shard.execution.inputs import MalformedStep, Packed, Packer, StepShape, as_words, largest
from lockstep.shard.execution.runner import Runner
from lockstep.shard.model.step import Extras


class Vectors:
    """A step's outputs, on the device or on the host."""

    def __init__(self, shape: StepShape, words: Tensor) -> None:
        self._words, self._width = words, shape.vector_width

    def written_by(self, step: Packed) -> list[Tensor]:
        return [self._words[: step.rows * self._width]]


class HostVectors(Vectors):
    def __init__(self, shape: StepShape, words: Tensor) -> None:
        super().__init__(shape, words)
        self._view = words.numpy().data

    def read(self, step: Packed, number: int, forward_ns: int) -> StepResult:
        return StepResult(number=number, vectors=self._view[: step.rows * self._width].tobytes(), forward_ns=forward_ns)


class EncoderPacker(Packer):
    """Each chunk is a whole input. A short one is packed without a NumPy call."""

    def __init__(self, shape: StepShape, capacity: Capacity, words: Tensor) -> None:
        super().__init__(shape, capacity, words)
        first = 0 if shape.pad_id is None else shape.pad_id + 1
        self._positions = np.arange(first, first + shape.positions, dtype=np.int32).data
        self._pad = None if shape.pad_id is None else np.int32(shape.pad_id).tobytes()
        self._whole = [slice(0, len(words))]

    def pack(self, step: Step) -> Packed:
        shape, views, token_ids, lengths = self._shape, self._views, step.token_ids, as_words(step.lengths)
        tokens, sequences = len(as_words(token_ids)), len(lengths)
        self._check_size(tokens, sequences)
        if min(lengths) < 1 or max(lengths) > shape.positions or sum(lengths) != tokens:
            raise MalformedStep(f"lengths must be from 1 to {shape.positions}, and add up to the token ids")
        if largest(token_ids) >= shape.vocab_size:
            raise MalformedStep(f"a token id is outside the vocabulary of {shape.vocab_size}")
        self._copy_inputs(step, shape.words(tokens, sequences, 0, 0, 0))
        if shape.token_types and not step.token_types:
            views["token_types"][:tokens] = self._zeros[:tokens]
        if not step.skipped_rows:
            views["skipped_rows"][:sequences] = self._zeros[:sequences]

        starts, positions = views["query_starts"], views["positions"]
        for index, (length, end) in enumerate(zip(lengths, accumulate(lengths), strict=True), start=1):
            starts[index] = end
            positions[end - length : end] = self._positions[:length]
        if self._pad and self._pad in token_ids:  # which bytes of two neighbours may also spell
            self._skip_padding(tokens, sequences)
        views["row_tokens"][:sequences] = starts[:sequences]
        views["num_tokens"][0], views["num_sequences"][0], views["pass_rows"][0] = tokens, sequences, sequences
        return Packed(tokens, sequences, sequences, 0, False, self._whole)

    def _skip_padding(self, tokens: int, sequences: int) -> None:
        """See `SegmentsSpec.pad_id`."""
        arrays, pad_id = self._arrays, self._shape.pad_id
        counted, starts = arrays["token_ids"][:tokens] != pad_id, arrays["query_starts"][: sequences + 1]
        counts = np.concatenate([[0], counted.cumsum()])
        arrays["positions"][:tokens] = (counts[1:] - counts[starts[:-1]].repeat(np.diff(starts))) * counted + pad_id


class PoolingRunner(Runner):
    """For a decoder, which fills its cache as one that generates does."""

    device_outputs, host_outputs = Vectors, HostVectors

    def _output_words(self) -> Tensor:
        return self.model.blueprint.head.out.tensor.view(-1).view(torch.int32)

    def _choose(self, batch: Batch, extras: Extras, first: int, stop: int) -> None:
        rows = slice(first, min(self.shape.logit_rows, stop))
        self.model.logits(batch, extras, *self._inputs.picked_rows(rows))


class EncoderRunner(PoolingRunner):
    packer = EncoderPacker

    def _load_tokens(self, batch: Batch) -> None:
        """It has no placeholders, and keeps no history."""


def runner_for(shape: StepShape) -> type[Runner]:
    return EncoderRunner if shape.encoder else PoolingRunner if shape.vector_width else Runner
