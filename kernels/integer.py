"""Integer arithmetic: its definition, which the CPU kernels match bit for bit on every instruction set.

1. Each input channel has an equalizer, a power of two near the size of its weights. Weights are divided by it and
   activations multiplied, so that a huge activation that meets tiny weights does not drown its neighbours.
2. The inputs are cut into spans. In each, a row of activations gets a scale and integer codes. Up to four activations
   that dominate an int16 span are taken out of it first, as outliers.
3. A row of weights gets codes too, and a scale for each block, which is one span of int8 or two of int16. The scale of
   int16 weights is a power of two, so that most bfloat16 ones are exact.
4. A span's dot product is exact in int32, so the order of its terms cannot matter.
5. Spans are added up in order: sum = fma(float(dot), activation scale * weight scale, sum).
6. The outliers follow, in the order in which they were taken: sum = fma(activation, weight code * weight scale, sum).

4-bit weights bring their own codes and scales. They have no equalizers, and meet int8 activations that are not rotated.

So do GGML's blocks. There a row of activations has one scale, which brings its peak to 127 and multiplies the last sum,
and each group of it another. A group adds its dot product times the product of its scale and its weights', and then the
total of its activations times their offset, each in one fma.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from lockstep.kernels.blocks import split_blocks
from lockstep.kernels.layouts import FP4_VALUES, Matrix

LENGTH = 46320  # of an int16 span. Rounding adds 6 at most, so by Cauchy-Schwarz a dot product is under 2**31.
MOST_DOUBLINGS = 40  # between an equalizer and 1
LEAST_PEAK = 2.0**-100
LEAST_GROUP_PEAK = 2.0**-40  # in a row whose peak is 127
DOMINANCE = 5  # a span's peak is an outlier if its magnitudes add up to less than this many peaks


class Scheme(NamedTuple):
    block: int  # the weights that share a scale; the last block may be shorter
    span: int  # the activations that do
    step: int  # rows are padded with zeros to a multiple of this, and int8 is rotated in groups of it
    most_outliers: int = 0  # of a span


SCHEMES: dict[torch.dtype | None, Scheme] = {torch.int16: Scheme(256, 128, 16, 4), torch.int8: Scheme(128, 128, 64)}


def relative_sizes(sizes: Tensor) -> Tensor:
    """As multiples of the median one. Pruned channels say nothing about the size of the others."""
    return (sizes / sizes[sizes > 0].median()).nan_to_num(0)


def equalizers_of(sizes: Tensor) -> Tensor:
    """From the size of each channel's weights. A channel within 2x of the median one gets 1."""
    ratios = relative_sizes(sizes).clamp(2.0**-MOST_DOUBLINGS, 2.0**MOST_DOUBLINGS)
    exponents = (ratios.view(torch.int32) >> 23) + (ratios < 1)
    return (exponents << 23).view(torch.float32)


def quantize(
    rows: Tensor, codes: torch.dtype, scheme: Scheme | None = None, weights: bool = False
) -> list[tuple[Tensor, Tensor]]:
    """The codes, as int64, and the scales of each span of float32 rows."""
    block, span, step, _ = scheme or SCHEMES[codes]
    spans = []
    for whole in pad(rows, (0, -rows.shape[1] % step)).split(block, dim=1):
        parts = [_rotate(part, step) if codes == torch.int8 else part for part in whole.split(span, dim=1)]
        scaled = [_scale_finely(part, codes) for part in parts]
        if weights and codes == torch.int16:
            coarsest = torch.stack([scales for _, scales in scaled]).amax(0)
            powers = (coarsest.view(torch.int32) + 0x7FFFFF & 0x7F800000).view(torch.float32)  # rounded up
            scaled = [(part / powers, powers) for part in parts]
        spans += [(steps.round().long(), scales) for steps, scales in scaled]
    return spans


def take_outliers(x: Tensor, scheme: Scheme) -> tuple[Tensor, list[tuple[int, int]]]:
    """The activations with zeros for their outliers, and the row and column of each of those, in order."""
    rest, places = pad(x, (0, -x.shape[1] % scheme.step)).clone(), []
    for index, values in enumerate(rest.split(scheme.span, dim=1)):
        for _ in range(scheme.most_outliers):
            peaks, columns = values.abs().max(dim=1)  # the first of equal ones
            dominated = (peaks > LEAST_PEAK) & (_sum_in_lanes(values.abs())[:, 0] < DOMINANCE * peaks)
            for row in dominated.nonzero().flatten().tolist():
                values[row, columns[row]] = 0
                places.append((row, index * scheme.span + int(columns[row])))
    return rest, places


def multiply(x: Tensor, matrix: Tensor, codes: torch.dtype, equalizers: Tensor) -> Tensor:
    """x @ matrix.T. Raises OverflowError if a dot product does not fit int32, which no input may bring about."""
    total = torch.zeros(len(x), len(matrix))
    unit = 1 / SCHEMES[codes].step if codes == torch.int8 else 1  # undoes the two rotations' gain
    x, weights = x * equalizers, quantize(matrix.float() / equalizers, codes, weights=True)
    rest, outliers = take_outliers(x, SCHEMES[codes])
    for (x_codes, x_scales), (w_codes, w_scales) in zip(quantize(rest, codes), weights, strict=True):
        dots = x_codes @ w_codes.T
        if dots.abs().max() >= 2**31:
            raise OverflowError(f"a span's dot product is {dots.abs().max()}")
        total = (dots.float().double() * (x_scales * (w_scales.T * unit)).double() + total).float()
    rounded = torch.cat([w_codes * w_scales for w_codes, w_scales in weights], dim=1)
    for row, column in outliers:
        total[row] = x[row, column].double() * rounded[:, column].double() + total[row]
    return total


def multiply_groups(x: Tensor, matrix: Matrix) -> Tensor:
    """x @ matrix.T, for 4-bit weights."""
    assert matrix.format.groups and matrix.group_scales is not None and matrix.scales is not None
    size, codes = matrix.format.groups.size, matrix.nibbles().long()
    block = 16 if (size | matrix.in_features) % 32 else 32
    blocks = quantize(x if matrix.order is None else x[:, matrix.order], torch.int8, Scheme(block, block, step=1))
    total = torch.zeros(len(x), matrix.rows)
    for index, ((x_codes, x_scales), w_codes) in enumerate(zip(blocks, codes.split(block, dim=1), strict=True)):
        group = index * block // size
        levels = torch.tensor(FP4_VALUES)[w_codes] if matrix.zeros is None else w_codes - matrix.zeros[:, group, None]
        scales = x_scales * matrix.group_scales[:, group].float()
        total = ((x_codes @ levels.T).double() * scales.double() + total).float()
    return total * matrix.scales.T


def multiply_blocks(x: Tensor, matrix: Matrix) -> Tensor:
    """x @ matrix.T, for GGML's blocks."""
    assert matrix.format.blocks
    fields = split_blocks(matrix.values, matrix.format.blocks.type)
    scales, offsets, size = fields.group_scales(), fields.group_offsets(), fields.form.group
    peak = x.abs().amax(dim=1, keepdim=True).clamp(min=LEAST_PEAK)
    largest = torch.full_like(peak, 127)
    x = (x if matrix.order is None else x[:, matrix.order]) * (largest / peak)
    total = torch.zeros(len(x), matrix.rows)
    for group, (values, levels) in enumerate(zip(x.split(size, 1), fields.levels().split(size, 1), strict=True)):
        peaks = values.abs().amax(dim=1, keepdim=True).clamp(min=LEAST_GROUP_PEAK)
        codes, scale = (values.double() * (largest / peaks).double()).round(), peaks / largest
        total = (codes @ levels.double().T * (scale * scales[:, group]).double() + total).float()
        if offsets is not None:
            summed = codes.sum(dim=1, keepdim=True).float() * scale
            total = (summed.double() * offsets[:, group].double() + total).float()
    return total * (peak / largest)


def _scale_finely(values: Tensor, codes: torch.dtype) -> tuple[Tensor, Tensor]:
    """One span's codes before rounding, and the least scales that they allow."""
    peak = values.abs().amax(dim=1, keepdim=True).clamp(min=LEAST_PEAK)
    unit, largest = values * peak.reciprocal(), torch.full_like(peak, torch.iinfo(codes).max)
    if codes == torch.int16:
        length = _sum_in_lanes(unit * unit).double().sqrt().float()
        largest = largest.minimum(torch.full_like(peak, LENGTH) / length)
    return unit * largest, peak / largest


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
