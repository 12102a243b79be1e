"""How a weight lies on the GPU: row-major, one expert after another, and padded with zeros.

A gated weight has GATE_ROWS rows of the gate, then those of up, and so on. In each group of a quantized row's inputs,
the first half's codes alternate with the second half's, so that a tile loads as 16-bit words.
Scales are [blocks, rows].
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from lockstep.kernels.cuda import sizes
from lockstep.kernels.layouts import Activation, Weight

UPLOAD_BYTES = 32 * 2**20


def pack(
    device: torch.device, matrix: Tensor, scales: Tensor | None, scale_block: int | None, activation: Activation
) -> Weight:
    *stack, rows, inputs = matrix.shape
    experts = stack[0] if stack else None
    height, width = sizes.stored_shape(rows, inputs)
    data = torch.zeros((experts or 1, height, width), dtype=matrix.dtype, device=device)
    bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32}[matrix.element_size()]
    places = _places(rows, activation.gated, device)
    # A few rows at a time, so that the GPU never holds a second copy of a matrix.
    step = max(1, UPLOAD_BYTES // (width * matrix.element_size()))
    for source, target in zip(matrix.view(bits).reshape(len(data), rows, inputs), data.view(bits), strict=True):
        for start in range(0, rows, step):
            part = pad(source[start : start + step].to(device), (0, width - inputs))
            if scales is not None:
                part = part.unflatten(1, (-1, 2, sizes.INPUT_GROUP // 2)).transpose(2, 3).flatten(1)
            target[places[start : start + step]] = part
    if scales is not None:
        by_block = scales.reshape(len(data), rows, scales.shape[-1]).permute(2, 0, 1).to(device)
        scales = by_block.new_zeros((len(by_block), len(data), height)).index_copy_(2, places, by_block)
    return Weight(data.flatten(0, 1), scales, rows // (1 + activation.gated), inputs, scale_block, experts, activation)


def _places(rows: int, gated: bool, device: torch.device) -> Tensor:
    """Where each row of the given matrix is stored."""
    if not gated:
        return torch.arange(rows, device=device)
    outputs = torch.arange(rows // 2, device=device)
    gates = outputs + outputs // sizes.GATE_ROWS * sizes.GATE_ROWS
    return torch.cat([gates, gates + sizes.GATE_ROWS])
