"""The sampling parameters, each declared once with its range.

The checks of a request, the record that travels to the kernels, and that record's NumPy and C++ types follow from it.
"""

import math
import operator
import struct
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Annotated

BLOCK_TOKENS = 16
MAX_TOP_N = 20
MAX_LOGIT_BIASES = 300


@dataclass(frozen=True)
class Range:
    """What a client may ask for: a finite number above `gt` or from `ge` on, up to `le`."""

    gt: float | None = None
    ge: float | None = None
    le: float | None = None
    # The kernels compute in float32, where a smaller value could round to 0. This one already does all that it can.
    least: float = 0.0
    message: str | None = None  # TGI's own, where the bounds would not give it

    @property
    def bounds(self) -> dict[str, float]:
        """As keywords of pydantic's `Field`."""
        return {name: bound for name in ("gt", "ge", "le") if (bound := getattr(self, name)) is not None}

    def problem(self, name: str, value: float) -> str | None:
        checks = {"gt": (">", operator.gt), "ge": (">=", operator.ge), "le": ("<=", operator.le)}
        if value < math.inf and all(checks[kind][1](value, bound) for kind, bound in self.bounds.items()):
            return None
        rule = " and ".join(f"{checks[kind][0]} {bound}" for kind, bound in self.bounds.items())
        return self.message or f"`{name}` must be {rule}"

    def fitted(self, value: float) -> float:
        """A value in the range, moved to where 32 bits hold it."""
        return min(max(value, self.least), 1e30) if value > 0 and self.least else value


def _positive(name: str) -> str:
    return f"`{name}` must be strictly positive"


Biases = tuple[tuple[int, float], ...]
_BESIDE = {"in_record": False}
_MASS = Range(gt=0.0, le=1.0, least=1e-9)
_PENALTY = Range(ge=-2.0, le=2.0)


@dataclass(frozen=True)
class Sampling:
    """The defaults are greedy and neutral. `kernels/sampling.py` says what each parameter does."""

    seed: int = 0
    temperature: Annotated[float, Range(ge=0.0, least=1e-6, message=_positive("temperature"))] = 0.0  # 0 is greedy
    min_p: Annotated[float, Range(ge=0.0, le=1.0, least=1e-30)] = 0.0
    top_k: Annotated[int, Range(ge=0, message=_positive("top_k"))] = 0  # 0 is off
    top_p: Annotated[float, _MASS] = 1.0
    typical_p: Annotated[float, _MASS] = 1.0
    repetition_penalty: Annotated[float, Range(gt=0.0, least=1e-30, message=_positive("repetition_penalty"))] = 1.0
    frequency_penalty: Annotated[float, _PENALTY] = 0.0  # TGI's: times count / length, over prompt and output
    # OpenAI's frequency penalty: times count, over the output.
    count_penalty: Annotated[float, replace(_PENALTY, message="`frequency_penalty` must be >= -2.0 and <= 2.0")] = 0.0
    presence_penalty: Annotated[float, _PENALTY] = 0.0  # OpenAI's: once, over the output
    watermark_gamma: float = 0.0
    watermark_delta: float = 0.0  # 0 is off
    top_n: int = 0
    raw_logprobs: bool = False  # report logprobs from before the logits processors
    prompt_length: int = 0  # where the output starts

    # These reach the kernels as logit biases, beside the record.
    logit_bias: Biases = field(default=(), metadata=_BESIDE)
    min_tokens: Annotated[int, Range(ge=0)] = field(default=0, metadata=_BESIDE)
    end_ids: tuple[int, ...] = field(default=(), metadata=_BESIDE)  # banned until there are `min_tokens`

    @property
    def min_length(self) -> int:
        return self.prompt_length + self.min_tokens

    def biases_after(self, length: int) -> Biases:
        """For the token that follows `length` others."""
        if length >= self.min_length:
            return self.logit_bias
        return tuple((dict(self.logit_bias) | dict.fromkeys(self.end_ids, -math.inf)).items())

    @cached_property
    def record(self) -> bytes:
        return RECORD.pack(*(getattr(self, name) for name in RECORD_FIELDS))


RANGES: dict[str, Range] = {
    item.name: limits for item in fields(Sampling) for limits in getattr(item.type, "__metadata__", ())
}
# Each field's code for `struct`, in order: the 64-bit seed, then one 32-bit word each.
RECORD_FIELDS = {
    item.name: "Q" if item.name == "seed" else "f" if isinstance(item.default, float) else "i"
    for item in fields(Sampling)
    if item.metadata != _BESIDE
}
RECORD = struct.Struct("<" + "".join(RECORD_FIELDS.values()))


def blocks_for(num_tokens: int) -> int:
    return -(-num_tokens // BLOCK_TOKENS)


def window_blocks_for(window: int) -> int:
    """The most that a sequence holds between steps for layers with that window."""
    return blocks_for(window) + 2
