"""What a case runs on, and how its results are judged."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lockstep.kernels.ops import Ops
from lockstep.kernels.reference import ReferenceOps
from lockstep.kernels.testing.checked import CheckedOps

# A result may be off by this much of its largest magnitude: a few roundings to the activation type.
TOLERANCES = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}
MARGIN = 16
FENCE = 113.0

Results = dict[str, Tensor]


class Mismatch(Exception):
    """A backend gave a wrong answer, or two different ones."""


class Rig:
    """Seeded inputs on a backend's device, rounded to `precision` so that the reference can be given the same."""

    def __init__(self, ops: Ops, precision: torch.dtype) -> None:
        self.ops = CheckedOps(ops)
        self.precision = precision
        self.generator = torch.Generator().manual_seed(0)
        self._fences: list[Tensor] = []

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator).to(self.precision).float()

    def integers(self, limit: int, *shape: int) -> Tensor:
        return torch.randint(limit, shape, generator=self.generator, dtype=torch.int32)

    def shuffled(self, count: int) -> Tensor:
        return torch.randperm(count, generator=self.generator, dtype=torch.int32)

    def put(self, values: Tensor) -> Tensor:
        return values.to(self.ops.device, copy=True)

    def indices(self, values: Tensor | Sequence[int], padding: int = 0) -> Tensor:
        """Padding holds an index far outside any buffer."""
        tensor = torch.as_tensor(values, dtype=torch.int32)
        return self.put(torch.cat([tensor, tensor.new_full((padding, *tensor.shape[1:]), 2**30)]))

    def live(self, rows: int) -> Tensor:
        return self.indices([rows])

    def blank(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """NaNs, as a column slice of a wider buffer whose other elements must stay as they are."""
        rows, start, stop = shape[0], MARGIN, MARGIN + shape[-1]
        whole = (rows + 1, *shape[1:-1], stop + MARGIN)
        buffer = torch.full(whole, FENCE, dtype=dtype or self.ops.activation_dtype, device=self.ops.device)
        self._fences += [buffer[..., :start], buffer[..., stop:], buffer[rows:]]
        return buffer[:rows, ..., start:stop].fill_(torch.nan)

    def matrix(self, values: Tensor, padding: int = 0, dtype: torch.dtype | None = None) -> Tensor:
        """Like `blank`, but only the padding rows are NaN."""
        view = self.blank(len(values) + padding, *values.shape[1:], dtype=dtype)
        view[: len(values)] = values
        return view

    def check_fences(self) -> None:
        if not all(bool((fence == FENCE).all()) for fence in self._fences):
            raise Mismatch("an op wrote outside its output")


@dataclass(frozen=True)
class Case:
    name: str
    body: Callable[[Rig], Results]
    against_reference: bool = True  # otherwise the body compares the backend with itself
    tolerance: float = 0.0  # where the case rounds more coarsely than the activations do

    def run(self, ops: Ops, precision: torch.dtype | None = None) -> Results:
        rig = Rig(ops, precision or ops.activation_dtype)
        results = {name: result.cpu() for name, result in self.body(rig).items()}
        rig.check_fences()
        return results

    def check(self, ops: Ops) -> Results:
        """Raises Mismatch, or returns what the backend gave."""
        results = self.run(ops)
        if self.against_reference:
            tolerance = max(self.tolerance, TOLERANCES[ops.activation_dtype])
            for name, expected in self.run(ReferenceOps(), ops.activation_dtype).items():
                require_close(name, results[name], expected, tolerance)
        return results


def require_close(name: str, actual: Tensor, expected: Tensor, tolerance: float) -> None:
    wrong = actual != expected
    if expected.is_floating_point():
        allowed = tolerance * expected.nan_to_num(0, 0, 0).abs().max()
        wrong &= ~((actual.float() - expected).abs() <= allowed)
    _refuse(f"{name} differs from the reference", wrong, actual, expected)


def require_same_bits(what: str, actual: Tensor, expected: Tensor) -> None:
    actual, expected = actual.cpu(), expected.cpu()
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        raise Mismatch(f"{what} changed the result's shape or type")
    bits = {2: torch.int16, 4: torch.int32}[actual.element_size()]
    wrong = (actual.view(bits) != expected.view(bits)) | actual.isnan()
    _refuse(f"{what} changed the result", wrong, actual, expected)


def _refuse(problem: str, wrong: Tensor, actual: Tensor, expected: Tensor) -> None:
    if wrong.any():
        at = tuple(wrong.nonzero()[0].tolist())
        count = f"{int(wrong.sum())} of {wrong.numel()}"
        raise Mismatch(f"{problem} in {count} places, first at {at}: {actual[at].item()}, not {expected[at].item()}")
