"""Positions: the rope scalings that configs name, ALiBi, and tables that are the same on every machine.

libm's sines and logarithms differ in their last bit from one platform to the next, so none is used. Frequencies come
from `decimal`, which is software, and sines from a polynomial in float64 sums and products, which IEEE 754 fixes.
"""

import decimal
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from decimal import Decimal

import numpy as np
import torch
from torch import Tensor

from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.source.fields import Fields

TABLE_CHUNK = 1 << 14  # values computed at once: few enough to stay in the cache
ORIGINAL = "original_max_position_embeddings"


@dataclass(frozen=True)
class Rope:
    """Unscaled. With `dynamic` scaling too, which changes nothing within the original length."""

    kind: str
    base: float
    dim: int | None = field(default=None, kw_only=True)  # the dimensions that it turns, if not the model's `head_dim`
    # Where an image's rows have a position on several axes, the axis that each pair turns by. Text is the same on all.
    axes: tuple[int, ...] = field(default=(), kw_only=True, compare=False)

    def frequencies(self, dim: int) -> np.ndarray:
        """Radians a position, for each pair of a head's dimensions."""
        with decimal.localcontext(prec=34):
            ratio = (Decimal(self.base).ln() * -2 / dim).exp()
            return np.array([float(ratio**pair) for pair in range(dim // 2)])

    def amplitude(self) -> float:
        return 1.0

    def check(self, dim: int, scaling: Fields) -> None:
        """Raises if the config's values do not suit heads that turn `dim` dimensions."""


@dataclass(frozen=True)
class LinearRope(Rope):
    factor: float

    def frequencies(self, dim: int) -> np.ndarray:
        return super().frequencies(dim) / self.factor


@dataclass(frozen=True)
class Llama3Rope(Rope):
    """Slows the pairs that turn fewer than `low` times in the original length, keeps those above `high`, and blends."""

    factor: float
    original_positions: int
    low: float
    high: float

    def frequencies(self, dim: int) -> np.ndarray:
        plain = super().frequencies(dim)
        turns = plain * self.original_positions / math.tau
        kept = np.clip((turns - self.low) / max(self.high - self.low, 1e-30), 0, 1)
        return plain * kept + plain / self.factor * (1 - kept)


@dataclass(frozen=True)
class YarnRope(Rope):
    """As Llama 3's, but the blend runs over the pairs' indices, and queries and keys are amplified."""

    factor: float
    original_positions: int
    slow_turns: float
    fast_turns: float
    truncate: bool
    attention_factor: float

    def frequencies(self, dim: int) -> np.ndarray:
        first, last = (
            dim * _log(self.original_positions / (turns * math.tau)) / (2 * _log(self.base))
            for turns in (self.fast_turns, self.slow_turns)
        )
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, dim - 1)
        slowed = np.clip((np.arange(dim // 2) - first) / ((last - first) or 0.001), 0, 1)
        plain = super().frequencies(dim)
        return plain * (1 - slowed) + plain / self.factor * slowed

    def amplitude(self) -> float:
        return self.attention_factor


@dataclass(frozen=True)
class ProportionalRope(Rope):
    """Turns only the fastest `share` of the pairs."""

    factor: float
    share: float

    def frequencies(self, dim: int) -> np.ndarray:
        return np.where(np.arange(dim // 2) < self.share * dim // 2, super().frequencies(dim) / self.factor, 0)


@dataclass(frozen=True)
class LongRope(Rope):
    """Slows each pair by a factor of its own."""

    factors: tuple[float, ...]
    attention_factor: float

    def frequencies(self, dim: int) -> np.ndarray:
        return super().frequencies(dim) / np.array(self.factors)

    def amplitude(self) -> float:
        return self.attention_factor

    def check(self, dim: int, scaling: Fields) -> None:
        for key in ("short_factor", "long_factor"):
            if len(scaling.numbers(key)) != dim // 2:
                raise scaling.invalid(key, f"a list of {dim // 2} numbers")


def read_axes(scaling: Fields, dim: int, usual: tuple[int, int, int], interleaved: bool) -> tuple[int, ...]:
    """Deals the pairs to time, height and width: a stretch to each, or in turn while the last two have any left."""
    sections, pairs = scaling.items("mrope_section", int) or usual, range(dim // 2)
    if len(sections) != len(usual) or min(sections) < 0 or not (interleaved or sum(sections) == len(pairs)):
        raise scaling.invalid("mrope_section", f"three whole numbers that add up to {len(pairs)}")
    if interleaved:
        return tuple(pair % 3 if pair // 3 < sections[pair % 3] else 0 for pair in pairs)
    return tuple(axis for axis, count in enumerate(sections) for _ in range(count))


def read_rope(scaling: Fields, positions: int, max_total_tokens: int | None) -> tuple[Rope, int]:
    """The rope of a config's `rope_parameters`, and how many positions a model of `positions` has with it."""
    kind = scaling.text("rope_type", scaling.text("type", "default"))
    if kind not in _READERS:
        raise StartupError(
            f"the rope scaling {kind!r} is not supported; choose a model with {', '.join(_READERS)}, "
            "or replace it with --config-override rope_scaling=JSON"
        )
    base = scaling.number("rope_theta")
    if base <= 1:
        raise scaling.invalid("rope_theta", "above 1")
    if kind == "default" and scaling.number("factor", 1.0) != 1.0:
        raise scaling.invalid("rope_type", "a kind of scaling, since a factor is given")
    rope, positions = _READERS[kind](base, scaling, positions)
    # transformers chooses by the batch's longest sequence. Here the launch's limit chooses, once.
    if isinstance(rope, LongRope) and (max_total_tokens or positions) <= scaling.integer(ORIGINAL, positions):
        rope = replace(rope, factors=scaling.numbers("short_factor"))
    return rope, positions


def score_factor(scaling: Fields, rope: Rope) -> float:
    """DeepSeek's YaRN also amplifies the dimensions that it does not turn, through the scale of the scores."""
    if rope.kind == "default" or not scaling.values.get("mscale_all_dim"):
        return 1.0
    factor = rope.factor if isinstance(rope, YarnRope) else scaling.number("factor")
    amplitude = _mscale(factor, scaling.number("mscale_all_dim"))
    return amplitude * amplitude


def _read_default(base: float, scaling: Fields, positions: int) -> tuple[Rope, int]:
    return Rope("default", base), positions


def _read_dynamic(base: float, scaling: Fields, positions: int) -> tuple[Rope, int]:
    return Rope("dynamic", base), positions


def _read_linear(base: float, scaling: Fields, positions: int) -> tuple[Rope, int]:
    factor = scaling.number("factor")
    return LinearRope("linear", base, factor), _extended(positions, scaling.integer(ORIGINAL, positions), factor)


def _read_llama3(base: float, scaling: Fields, positions: int) -> tuple[Rope, int]:
    original = scaling.integer(ORIGINAL, positions)
    low, high = scaling.number("low_freq_factor"), scaling.number("high_freq_factor")
    return Llama3Rope("llama3", base, scaling.number("factor"), original, low, high), positions


def _read_yarn(base: float, scaling: Fields, positions: int) -> tuple[Rope, int]:
    original = scaling.integer(ORIGINAL, positions)
    factor = scaling.number("factor", positions / original)
    suggested = _mscale(factor, 1)
    if scaling.values.get("mscale") and scaling.values.get("mscale_all_dim"):
        suggested = _mscale(factor, scaling.number("mscale")) / _mscale(factor, scaling.number("mscale_all_dim"))
    slow, fast = scaling.number("beta_slow", 1), scaling.number("beta_fast", 32)
    truncate, attention_factor = scaling.flag("truncate", True), scaling.number("attention_factor", suggested)
    rope = YarnRope("yarn", base, factor, original, slow, fast, truncate, attention_factor)
    return rope, _extended(positions, original, factor)


def _read_proportional(base: float, scaling: Fields, positions: int) -> tuple[Rope, int]:
    factor, share = scaling.number("factor", 1.0), scaling.number("partial_rotary_factor", 1.0)
    return ProportionalRope("proportional", base, factor, share), positions


def _read_longrope(base: float, scaling: Fields, positions: int) -> tuple[Rope, int]:
    original = scaling.integer(ORIGINAL, positions, minimum=2)
    suggested = math.sqrt(1 + _log(max(scaling.number("factor", positions / original), 1)) / _log(original))
    attention_factor = scaling.number("attention_factor", suggested)
    return LongRope("longrope", base, scaling.numbers("long_factor"), attention_factor), positions


def _mscale(factor: float, weight: float) -> float:
    return 1 + 0.1 * weight * _log(max(factor, 1))


def _extended(positions: int, original: int, factor: float) -> int:
    return max(positions, int(min(original * factor, 2**31 - 1)))


_READERS: dict[str, Callable[[float, Fields, int], tuple[Rope, int]]] = {
    "default": _read_default,
    "linear": _read_linear,
    "dynamic": _read_dynamic,
    "llama3": _read_llama3,
    "yarn": _read_yarn,
    "longrope": _read_longrope,
    "proportional": _read_proportional,
}


def fill_rotary_table(rope: Rope, table: Tensor) -> None:
    """Fill [positions, dim] with cosines, then sines. A row depends on its position alone, not on the table's size."""
    positions, dim = table.shape
    turns_per_position = rope.frequencies(dim) / math.tau
    rows = TABLE_CHUNK // dim * 2
    # Angles add, so one chunk's worth of polynomials serves every chunk: the rest is a rotation of it.
    cos, sin = _cos_sin(np.arange(rows)[:, None] * turns_per_position)
    cos, sin = cos * rope.amplitude(), sin * rope.amplitude()
    starts = np.arange(0, positions, rows)
    for start, start_cos, start_sin in zip(starts, *_cos_sin(starts[:, None] * turns_per_position), strict=True):
        chunk = np.hstack([cos * start_cos - sin * start_sin, sin * start_cos + cos * start_sin]).astype(np.float32)
        table[start : start + rows] = torch.from_numpy(chunk[: positions - start])


def fill_axes(axes: tuple[int, ...], table: Tensor) -> None:
    """As int32, which is how the table must be viewed."""
    table.view(torch.int32).copy_(torch.tensor(axes))


def fill_query_scales(beta: float, period: int, table: Tensor) -> None:
    for count, rows in enumerate(table.split(period), start=1):
        rows.fill_(1 + beta * _log(count))


def alibi_slopes(heads: int, steepness: int = 8, scale: float = 1.0) -> tuple[float, ...]:
    """A geometric series down to 2 ** -steepness. Heads beyond a power of two take the values in between."""
    whole = 1 << heads.bit_length() - 1
    steps = [*range(2, 2 * whole + 1, 2), *range(1, 2 * (heads - whole), 2)]
    with decimal.localcontext(prec=34):
        return tuple(scale * float(2 ** (Decimal(-steepness * step) / (2 * whole))) for step in steps)


def _cos_sin(turns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Taylor series within half a turn of zero, where 15 terms reach float64's precision."""
    angle = (turns - np.rint(turns)) * math.tau
    square = angle * angle
    cos, sin = np.ones_like(angle), np.ones_like(angle)
    for n in range(30, 0, -2):
        cos = 1 - cos * square / (n * (n - 1))
        sin = 1 - sin * square / (n * (n + 1))
    return cos, sin * angle


def _log(value: float) -> float:
    with decimal.localcontext(prec=34):
        return float(Decimal(value).ln())
