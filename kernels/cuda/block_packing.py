"""How GGML's blocks lie on the GPU: in three tensors, whose rows are those of `packing.py`.

- `data` is [rows, words]. A 32-bit word has the low 4 bits of eight codes, or four codes of 8 bits.
- `groups` is [spans, rows, words], with the other bits of each such word's 5-bit or 6-bit codes.
- `scales` is [words, rows]. A WORD_SPAN's word holds its two groups' scales, and the next word any offsets. With two
  levels it holds their factors plus 128 instead, and after a block's spans comes a word of its own scale and offset.

Within a span, consecutive codes go to consecutive words, so that a thread finds all that it multiplies in a few.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from lockstep.kernels.blocks import BlockFields, BlockType, split_blocks
from lockstep.kernels.cuda import sizes
from lockstep.kernels.cuda.sizes import WORD_SPAN, BlockLayout
from lockstep.kernels.layouts import Activation, Matrix, Weight


def blank(device: torch.device, matrix: Matrix, activation: Activation, type: BlockType) -> Weight:
    height, width = sizes.stored_shape(matrix.rows, matrix.in_features)
    tensors = BlockLayout.of(type).tensors((matrix.num_experts or 1) * height, matrix.in_features, width)
    data, groups, scales = (torch.zeros(shape, dtype=dtype, device=device) for shape, dtype in tensors)
    order = None if matrix.order is None else torch.empty_like(matrix.order, device=device)
    return Weight.holding(matrix, activation, data, order=order, scales=scales, groups=groups)


def store(weight: Weight, places: Tensor, blocks: Tensor) -> None:
    """Some rows of blocks, on the weight's device."""
    assert weight.block_type and weight.groups is not None and weight.scales is not None
    layout, fields = BlockLayout.of(weight.block_type), split_blocks(blocks, weight.block_type)
    codes = _spans(fields.codes, WORD_SPAN)
    low = _words(codes & (1 << layout.bits) - 1, layout.bits, weight.data.dtype).flatten(1)
    weight.data[places, : low.shape[1]] = low
    if layout.high_bits:
        weight.groups[:, places] = _words(codes >> layout.bits, layout.high_bits, weight.groups.dtype).transpose(0, 1)
    weight.scales[:, places] = _scale_words(fields, layout).T


def _scale_words(fields: BlockFields, layout: BlockLayout) -> Tensor:
    scales = fields.group_scales().bfloat16() if layout.bfloat16 else fields.scales
    halves = [each for each in (scales, fields.offsets) if each is not None]
    if fields.scale_factors is None:
        return torch.cat([_spans(each, 2) for each in halves], dim=2).flatten(1).view(torch.int32)
    factors = [
        each.view(torch.uint8) ^ 128 for each in (fields.scale_factors, fields.offset_factors) if each is not None
    ]
    of_spans = _spans(torch.cat([_spans(each, WORD_SPAN // layout.group) for each in factors], dim=2), 4)
    of_blocks = _spans(torch.stack(halves, dim=2), 2).view(torch.int32).flatten(2)
    return torch.cat([_spans(of_spans.view(torch.int32).flatten(1), layout.spans), of_blocks], dim=2).flatten(1)


def _spans(values: Tensor, size: int) -> Tensor:
    return pad(values, (0, -values.shape[-1] % size)).unflatten(-1, (-1, size))


def _words(codes: Tensor, bits: int, dtype: torch.dtype) -> Tensor:
    shifts = torch.arange(0, 8 * dtype.itemsize, bits, dtype=dtype, device=codes.device)[:, None]
    return (codes.unflatten(-1, (len(shifts), -1)) << shifts).sum(-2, dtype=dtype)
