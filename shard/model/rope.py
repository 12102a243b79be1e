"""Rotary position embeddings: the scalings that configs name, and a table that is the same on every machine.

libm's sines and logarithms differ in their last bit from one platform to the next, so none is used. Frequencies come
from `decimal`, which is software, and sines from a polynomial in float64 sums and products, which IEEE 754 fixes.
"""

import decimal
import math
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal

import numpy as np
import torch
from torch import Tensor

from lockstep.proto.runtime.errors import StartupError
from lockstep.shard.config_fields import Fields

TABLE_CHUNK = 1 << 14  # values computed at once: few enough to stay in the cache


@dataclass(frozen=True)
class Rope:
    """Unscaled. With `dynamic` scaling too, which changes nothing within the original length."""

    kind: str
    base: float

    def frequencies(self, dim: int) -> np.ndarray:
        """Radians a position, for each pair of a head's dimensions."""
        with decimal.localcontext(prec=34):
            ratio = (Decimal(self.base).ln() * -2 / dim).exp()
            return np.array([float(ratio**pair) for pair in range(dim // 2)])

    def amplitude(self) -> float:
        return 1.0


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


def read_rope(config: Fields) -> tuple[Rope, int]:
    """A config's rope, and how many positions the model has with it."""
    scaling = config.child("rope_scaling")
    kind = scaling.text("rope_type", scaling.text("type", "default"))
    if kind not in _READERS:
        raise StartupError(
            f"the rope scaling {kind!r} is not supported; choose a model with {', '.join(_READERS)}, "
            "or replace it with --config-override rope_scaling=JSON"
        )
    for fields in (config, scaling):
        if fields.number("partial_rotary_factor", 1.0) != 1.0:
            raise fields.invalid("partial_rotary_factor", "1")
    base = config.number("rope_theta", 10_000.0)
    if base <= 1:
        raise config.invalid("rope_theta", "above 1")
    if kind == "default" and scaling.number("factor", 1.0) != 1.0:
        raise scaling.invalid("rope_type", "a kind of scaling, since a factor is given")
    return _READERS[kind](base, scaling, config.integer("max_position_embeddings"))


def _read_default(base: float, scaling: Fields, positions: int) -> tuple[Rope, int]:
    return Rope("default", base), positions


def _read_dynamic(base: float, scaling: Fields, positions: int) -> tuple[Rope, int]:
    return Rope("dynamic", base), positions


def _read_linear(base: float, scaling: Fields, positions: int) -> tuple[Rope, int]:
    # Some configs count the scaled positions and some the original ones. Assume the latter, so as to refuse neither.
    factor = scaling.number("factor")
    return LinearRope("linear", base, factor), _extended(positions, positions, factor)


def _read_llama3(base: float, scaling: Fields, positions: int) -> tuple[Rope, int]:
    original = scaling.integer("original_max_position_embeddings", positions)
    low, high = scaling.number("low_freq_factor"), scaling.number("high_freq_factor")
    return Llama3Rope("llama3", base, scaling.number("factor"), original, low, high), positions


def _read_yarn(base: float, scaling: Fields, positions: int) -> tuple[Rope, int]:
    original = scaling.integer("original_max_position_embeddings", positions)
    factor = scaling.number("factor", positions / original)

    def amplitude(weight: float) -> float:
        return 1 + 0.1 * weight * _log(max(factor, 1))

    suggested = amplitude(1)
    if scaling.values.get("mscale") and scaling.values.get("mscale_all_dim"):
        suggested = amplitude(scaling.number("mscale")) / amplitude(scaling.number("mscale_all_dim"))
    slow, fast = scaling.number("beta_slow", 1), scaling.number("beta_fast", 32)
    truncate, attention_factor = scaling.flag("truncate", True), scaling.number("attention_factor", suggested)
    rope = YarnRope("yarn", base, factor, original, slow, fast, truncate, attention_factor)
    return rope, _extended(positions, original, factor)


def _extended(positions: int, original: int, factor: float) -> int:
    return max(positions, int(min(original * factor, 2**31 - 1)))


_READERS: dict[str, Callable[[float, Fields, int], tuple[Rope, int]]] = {
    "default": _read_default,
    "linear": _read_linear,
    "dynamic": _read_dynamic,
    "llama3": _read_llama3,
    "yarn": _read_yarn,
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
