"""How a weight lies on the GPU: row-major, one expert after another, and padded with zeros.

A gated weight has GATE_ROWS rows of the gate, then those of up, and so on. A quantized row loads as 16-bit words: in
each WORD_SPAN, a word holds a code from each half of the span or, with 4 bits, from each quarter.
Scales are [blocks, rows]. So are the groups of 4-bit codes, each in one 32-bit word that a matmul need not convert.
GGML's blocks have the same rows, and the words of `block_packing.py`.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from lockstep.kernels.cuda import block_packing, sizes
from lockstep.kernels.layouts import Activation, Matrix, Weight

UPLOAD_BYTES = 16 * 2**20


def pack(
    device: torch.device, dtype: torch.dtype, matrix: Matrix, activation: Activation, into: Weight | None
) -> Weight:
    if blocks := matrix.format.blocks:
        weight = into or block_packing.blank(device, matrix, activation, blocks.type)
        _store_blocks(weight, matrix)
    else:
        weight = into or _blank(device, matrix, activation)
        _store(weight, matrix, dtype)
    if weight.order is not None and matrix.order is not None:
        weight.order.copy_(matrix.order)
    return weight


def _store_blocks(weight: Weight, matrix: Matrix) -> None:
    device, height = weight.data.device, len(weight.data) // (matrix.num_experts or 1)
    starts = torch.arange(matrix.num_experts or 1, device=device)[:, None] * height
    places = (starts + _places(matrix.rows, weight.gated, device)).flatten()
    rows, step = matrix.values.flatten(end_dim=-2), max(1, UPLOAD_BYTES // (4 * matrix.in_features))
    for start in range(0, len(rows), step):
        block_packing.store(weight, places[start : start + step], rows[start : start + step].to(device))


def _store(weight: Weight, matrix: Matrix, dtype: torch.dtype) -> None:
    device = weight.data.device
    experts, rows, format = matrix.num_experts or 1, matrix.rows, matrix.format
    bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32}[format.dtype.itemsize]
    sources = matrix.values.view(bits).reshape(experts, rows, matrix.values.shape[-1])
    places, length = _places(rows, weight.gated, device), weight.data.shape[1]
    # A few rows at a time, so that the GPU never holds a second copy of a matrix.
    step = max(1, UPLOAD_BYTES // (length * format.dtype.itemsize))
    for source, target in zip(
        sources, weight.data.view(bits).view(experts, len(weight.data) // experts, length), strict=True
    ):
        for start in range(0, rows, step):
            part = pad(source[start : start + step].to(device), (0, length - source.shape[1]))
            if format.groups:
                part = _spread(torch.stack([part & 15, part >> 4], dim=2).flatten(1), 4)
                part = part[:, ::2] | part[:, 1::2] << 4
            elif format.scaled:
                part = _spread(part, 2)
            target[places[start : start + step]] = part
    for given, stored in ((matrix.scales, weight.scales), (_group_words(matrix, dtype), weight.groups)):
        if given is not None and stored is not None:
            for source, target in zip(given.reshape(experts, rows, given.shape[-1]), stored.unbind(1), strict=True):
                target.index_copy_(1, places, source.to(device).T)


def _blank(device: torch.device, matrix: Matrix, activation: Activation) -> Weight:
    experts, (height, width) = matrix.num_experts or 1, sizes.stored_shape(matrix.rows, matrix.in_features)
    data = torch.zeros((experts * height, matrix.format.row_length(width)), dtype=matrix.format.dtype, device=device)
    scales, groups = (
        None if given is None else torch.zeros((given.shape[-1], experts, height), dtype=dtype, device=device)
        for given, dtype in ((matrix.scales, torch.float32), (matrix.group_scales, torch.int32))
    )
    order = None if matrix.order is None else torch.empty_like(matrix.order, device=device)
    return Weight.holding(matrix, activation, data, order=order, scales=scales, groups=groups)


def _group_words(matrix: Matrix, dtype: torch.dtype) -> Tensor | None:
    """A group's scale, then what takes a code from the range where the type counts in ones to its level."""
    if matrix.group_scales is None:
        return None
    half, start = (dtype, 128) if dtype == torch.bfloat16 else (torch.float16, 1024)
    scales = matrix.group_scales.to(half)
    offsets = torch.zeros_like(scales) if matrix.zeros is None else -start - matrix.zeros.to(half)
    return torch.stack([scales, offsets], dim=-1).view(torch.int32).squeeze(-1)


def _spread(codes: Tensor, parts: int) -> Tensor:
    return codes.unflatten(1, (-1, parts, sizes.WORD_SPAN // parts)).transpose(2, 3).flatten(1)


def _places(rows: int, gated: bool, device: torch.device) -> Tensor:
    """Where each row of the given matrix is stored."""
    if not gated:
        return torch.arange(rows, device=device)
    outputs = torch.arange(rows // 2, device=device)
    gates = outputs + outputs // sizes.GATE_ROWS * sizes.GATE_ROWS
    return torch.cat([gates, gates + sizes.GATE_ROWS])
