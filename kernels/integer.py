"""Integer arithmetic: its definition, which the CPU kernels match bit for bit on every instruction set.

1. Each input channel has an equalizer, a power of two near the size of its weights. Weights are divided by it and
   activations multiplied, so that a huge activation that meets tiny weights does not drown its neighbours.
2. The inputs are cut into blocks. In each, a row of weights and a row of activations get a scale and integer codes.
3. A block's dot product is exact in int32, so the order of its terms cannot matter.
4. Blocks are added up in order: sum = fma(float(dot), activation scale * weight scale, sum).

4-bit weights bring their own codes and scales. They have no equalizers, and meet int8 activations that are not rotated.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from lockstep.kernels.layouts import FP4_VALUES, Matrix

LENGTH = 46320  # of an int16 block. Rounding adds 8 at most, so by Cauchy-Schwarz a dot product is under 2**31.
MOST_DOUBLINGS = 6  # between an equalizer and 1


class Scheme(NamedTuple):
    block: int  # the inputs that share a scale; the last block may be shorter
    step: int  # rows are padded with zeros to a multiple of this, and int8 is rotated in groups of it


SCHEMES: dict[torch.dtype | None, Scheme] = {torch.int16: Scheme(256, 16), torch.int8: Scheme(128, 64)}


def equalizers_of(sizes: Tensor) -> Tensor:
    """From the size of each channel's weights. A channel within 2x of the median one gets 1."""
    ratios = (sizes / sizes.median()).nan_to_num(1).clamp(2.0**-MOST_DOUBLINGS, 2.0**MOST_DOUBLINGS)
    exponents = (ratios.view(torch.int32) >> 23) + (ratios < 1)
    return (exponents << 23).view(torch.float32)


def quantize(rows: Tensor, codes: torch.dtype, scheme: Scheme | None = None) -> list[tuple[Tensor, Tensor]]:
    """The codes, as int64, and the scales of each block of float32 rows."""
    block, step = scheme or SCHEMES[codes]
    blocks = []
    for values in pad(rows, (0, -rows.shape[1] % step)).split(block, dim=1):
        if codes == torch.int8:
            values = _rotate(values, step)
        peak = values.abs().amax(dim=1, keepdim=True).clamp(min=2.0**-100)
        unit, largest = values * peak.reciprocal(), torch.full_like(peak, torch.iinfo(codes).max)
        if codes == torch.int16:
            length = _sum_in_lanes(unit * unit).double().sqrt().float()
            largest = largest.minimum(torch.full_like(peak, LENGTH) / length)
        blocks.append(((unit * largest).round().long(), peak / largest))
    return blocks


def multiply(x: Tensor, matrix: Tensor, codes: torch.dtype, equalizers: Tensor) -> Tensor:
    """x @ matrix.T. Raises OverflowError if a dot product does not fit int32, which no input may bring about."""
    total = torch.zeros(len(x), len(matrix))
    unit = 1 / SCHEMES[codes].step if codes == torch.int8 else 1  # undoes the two rotations' gain
    blocks = zip(quantize(x * equalizers, codes), quantize(matrix.float() / equalizers, codes), strict=True)
    for (x_codes, x_scales), (w_codes, w_scales) in blocks:
        dots = x_codes @ w_codes.T
        if dots.abs().max() >= 2**31:
            raise OverflowError(f"a block's dot product is {dots.abs().max()}")
        total = (dots.float().double() * (x_scales * (w_scales.T * unit)).double() + total).float()
    return total


def multiply_groups(x: Tensor, matrix: Matrix) -> Tensor:
    """x @ matrix.T, for 4-bit weights."""
    assert matrix.format.groups and matrix.group_scales is not None and matrix.scales is not None
    size, codes = matrix.format.groups.size, matrix.nibbles().long()
    block = 16 if (size | matrix.in_features) % 32 else 32
    blocks = quantize(x if matrix.order is None else x[:, matrix.order], torch.int8, Scheme(block, step=1))
    total = torch.zeros(len(x), matrix.rows)
    for index, ((x_codes, x_scales), w_codes) in enumerate(zip(blocks, codes.split(block, dim=1), strict=True)):
        group = index * block // size
        levels = torch.tensor(FP4_VALUES)[w_codes] if matrix.zeros is None else w_codes - matrix.zeros[:, group, None]
        scales = x_scales * matrix.group_scales[:, group].float()
        total = ((x_codes @ levels.T).double() * scales.double() + total).float()
    return total * matrix.scales.T


def _rotate(values: Tensor, size: int) -> Tensor:
    """The Walsh-Hadamard transform of each group, which spreads an outlier over it."""
    for gap in (1 << stage for stage in range(size.bit_length() - 1)):
        low, high = values.unflatten(1, (-1, 2, gap)).unbind(2)
        values = torch.stack([low + high, low - high], dim=2).flatten(1)
    return values


def _sum_in_lanes(terms: Tensor) -> Tensor:
    """In the order of every sum along a row on the CPU: 16 running sums, which are then halved."""
    lanes, *rest = terms.split(16, dim=1)
    lanes = sum(rest, lanes)
    while lanes.shape[1] > 1:
        lanes = torch.add(*lanes.chunk(2, dim=1))
    return lanes
