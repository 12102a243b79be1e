"""A step's outputs: the buffer that the sampler writes, and the reading of it into a `StepResult`."""

from typing import Protocol

import torch
from torch import Tensor

from lockstep.kernels.layouts import Choices
from lockstep.proto.sampling import MAX_TOP_N
from lockstep.proto.shard_pb2 import StepResult
from lockstep.shard.execution.inputs import ALIGN_WORDS, Packed, StepShape


class Written(Protocol):
    def written_by(self, step: Packed) -> list[Tensor]: ...


class Readable(Written, Protocol):
    def read(self, step: Packed, number: int, forward_ns: int) -> StepResult: ...


def output_words(shape: StepShape) -> int:
    """The sampler's. A head that pools has its own buffer."""
    return 0 if shape.vector_width else _rows(shape) * 2 * (1 + MAX_TOP_N)


def _rows(shape: StepShape) -> int:
    return -(-shape.tokens // ALIGN_WORDS) * ALIGN_WORDS


class Outputs:
    """Views of a buffer of `output_words(shape)` int32 words, with a row for every token of the largest step."""

    def __init__(self, shape: StepShape, words: Tensor) -> None:
        rows = _rows(shape)
        token_ids, logprobs, top_ids, top_logprobs = words.split([rows, rows, rows * MAX_TOP_N, rows * MAX_TOP_N])
        self._tensors = (
            token_ids,
            logprobs.view(torch.float32),
            top_ids.view(rows, MAX_TOP_N),
            top_logprobs.view(torch.float32).view(rows, MAX_TOP_N),
        )

    def choices(self, rows: slice) -> Choices:
        return Choices(*(tensor[rows] for tensor in self._tensors))

    def written_by(self, step: Packed) -> list[Tensor]:
        return [tensor[: step.rows] for tensor in self._tensors[: 4 if step.top_width else 2]]


class HostOutputs(Outputs):
    def __init__(self, shape: StepShape, words: Tensor) -> None:
        super().__init__(shape, words)
        token_ids, logprobs, self._top_ids, self._top_logprobs = (tensor.numpy() for tensor in self._tensors)
        self._token_ids, self._logprobs = token_ids.data, logprobs.data

    def read(self, step: Packed, number: int, forward_ns: int) -> StepResult:
        result = StepResult(
            number=number,
            token_ids=self._token_ids[: step.rows].tobytes(),
            logprobs=self._logprobs[: step.rows].tobytes(),
            forward_ns=forward_ns,
        )
        if step.top_width:
            result.top_width = step.top_width
            result.top_ids = self._top_ids[: step.rows, : step.top_width].tobytes()
            result.top_logprobs = self._top_logprobs[: step.rows, : step.top_width].tobytes()
        return result
